"""Rewards of any kind and scale as Poisson counts, over a few dozen periods.

With the dispersion φ = variance / mean of one impression's reward, reward / φ has the mean and the variance
of a Poisson count with exposure impressions / φ and the same rate (quasi-likelihood: Wedderburn, 1974).
"""

import math
from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.models.adaptive.timing import initial_levels, timing_of
from bandit_worker.bandits.models.conjugate import VARIANCE_PSEUDO_CLICKS, PooledMoments, pooled_moments
from bandit_worker.bandits.models.observations import Observations
from bandit_worker.columns.kernel import Floats, Ints, kernel

_PERIODS_PER_OCTAVE, _EVEN_PERIODS = 2, 16
_CLICKS_IN_SHORTEST_PERIOD = 20
_CLICKS_BEFORE_CHANGE = 100
_DEVIATIONS_ABOVE_ORIGIN = 10
_MOST_CLICKS_MISSED = 3  # before an experiment with no reward yet gives up its siblings' scale


class Counts(NamedTuple):
    counts: Floats
    exposure: Floats
    """[period, arm]"""
    levels: Floats
    """[period] A first guess at the factor that all arms share."""
    dispersion: Floats
    """[arm] What the rewards and exposure of closed windows were divided by."""
    pending: Floats
    """[arm] The impressions that open windows have yet to add to its exposure."""
    origin: float
    """Rates are measured from here, so that they are positive."""
    mean: float
    """Of all served arms, from the origin."""
    cv: float
    """A reward's coefficient of variation, up to 1. It scales every prior on a relative difference."""
    periods: Ints
    """[epoch] The period that it is in."""
    shares: Floats
    """[period] Of all traffic."""
    arrived: Floats
    """[period] The share of its clicks that has arrived."""


def as_counts(seen: Observations, may_change: bool = True) -> Counts:
    """Unless rewards `may_change`, the whole history is one period."""
    pooled = _pooled(seen)
    origin = _origin(seen, pooled)
    traffic, exposed = seen.impressions @ seen.served, seen.exposure @ seen.served
    periods = (
        _periods(exposed / pooled.impressions_per_click) if may_change else np.zeros(len(exposed), np.int64)
    )
    members = (periods == np.arange(periods.max(initial=0) + 1)[:, None]).astype(float)
    traffic, exposed = members @ traffic, members @ exposed
    arrived = np.minimum((exposed + 1e-300) / (traffic + 1e-300), 1)

    exposure, reward = members @ seen.exposure, members @ seen.reward
    means, variances = _moments(seen, pooled)
    above_origin = np.maximum(means - origin, 1e-3 * (pooled.mean - origin))
    # While a window is open, it is also chance whether its click has come yet.
    dispersion = (variances + means**2 * (1 - arrived[:, None])) / above_origin
    # Without a click to tell by, nothing is supposed to have changed.
    shares = traffic / (traffic.sum() + _CLICKS_BEFORE_CHANGE * pooled.impressions_per_click)
    shown = exposure * seen.served
    counts, exposure = (reward - origin * exposure) * (exposure > 0) / dispersion, exposure / dispersion
    levels = initial_levels(counts[:, seen.served], exposure[:, seen.served], pooled.mean - origin)
    offsets, errors = timing_of(shown, levels)
    # An error in the exposure is overdispersion: a count c has variance c + (c × error)².
    weights = 1 / (1 + errors**2 * np.abs(counts))
    return Counts(
        counts=counts * weights,
        exposure=exposure * weights * np.exp(offsets),
        levels=levels,
        dispersion=variances / above_origin,
        pending=(seen.impressions - seen.exposure).sum(axis=0),
        origin=origin,
        mean=pooled.mean - origin,
        cv=min(pooled.variance**0.5 / (pooled.mean - origin), 1),
        periods=periods,
        shares=shares,
        arrived=arrived,
    )


def _pooled(seen: Observations) -> PooledMoments:
    served = seen.of_served_arms()
    exposure, reward = float(served.exposure.sum()), float(served.reward.sum())
    if (usual := seen.usual) and not served.squares.any():
        impressions_per_click = 1 + usual.reward_variance / max(usual.mean**2, 1e-9 * usual.reward_variance)
        if exposure < _MOST_CLICKS_MISSED * impressions_per_click:
            return PooledMoments(usual.mean, usual.reward_variance, impressions_per_click)
    if seen.settings.reward == "gaussian" or (seen.settings.reward == "poisson" and reward and exposure):
        return pooled_moments(served)
    if seen.settings.reward == "poisson":
        mean = 1 / (1 / pooled_moments(served).mean + exposure)
        return PooledMoments(mean, mean, max(1 / mean, 1))
    exposure += float(served.prior_impressions.sum())
    reward += float(served.prior_impressions @ served.prior_means)
    mean = (reward + 0.5) / (max(exposure, reward) + 1)
    return PooledMoments(mean, max(mean * (1 - mean), 1e-16 * mean), 1 / mean)


def _origin(seen: Observations, pooled: PooledMoments) -> float:
    """Zero, so that common changes multiply; or, for amounts that zero does not bound, far below them."""
    if seen.settings.reward != "gaussian":
        return 0.0
    lowest_prior = seen.prior_means[seen.prior_impressions > 0].min(initial=np.inf)
    far_below = float(min(pooled.mean, lowest_prior) - _DEVIATIONS_ABOVE_ORIGIN * pooled.variance**0.5)
    is_positive = min(pooled.mean, lowest_prior) > 0 and seen.reward[:, seen.served].min(initial=0) >= 0
    return max(far_below, 0.0) if is_positive else far_below


def _moments(seen: Observations, pooled: PooledMoments) -> tuple[Floats, Floats]:
    """Each arm's mean and variance for one impression, shrunk towards those of all arms."""
    strength = VARIANCE_PSEUDO_CLICKS * pooled.impressions_per_click
    exposure = seen.exposure.sum(axis=0) + strength
    means = (seen.reward.sum(axis=0) + strength * pooled.mean) / exposure
    squares = (seen.squares.sum(axis=0) + strength * (pooled.variance + pooled.mean**2)) / exposure
    return means, np.maximum(squares - means**2, pooled.variance * strength / exposure)


def _periods(clicks: Floats) -> Ints:
    """Joins epochs that have few clicks. The newest periods are short, so that a change shows at once."""
    periods = np.empty(len(clicks), np.int64)
    _number_periods(clicks, periods)
    return periods


@kernel
def _number_periods(clicks: Floats, periods: Ints) -> None:
    total, later = clicks.sum() + _CLICKS_IN_SHORTEST_PERIOD * _EVEN_PERIODS, 0.0
    for epoch in range(len(clicks) - 1, -1, -1):
        later += clicks[epoch]
        newer = later - clicks[epoch] / 2 + _CLICKS_IN_SHORTEST_PERIOD
        octaves = math.log2(newer / _CLICKS_IN_SHORTEST_PERIOD)
        periods[epoch] = int(_PERIODS_PER_OCTAVE * octaves + _EVEN_PERIODS * newer / total)
    period, before = -1, 0
    for epoch, place in enumerate(periods):
        period, before = period + (epoch == 0 or place != before), place
        periods[epoch] = period
