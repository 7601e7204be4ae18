"""Filters the common level and every arm's rate through the periods, under one model of how they change.

Each has a track: a mixture of a few Gamma(shape k, mean m) hypotheses, which differ in when it last jumped
(Adams and MacKay, 2007). Over a share s of the traffic, and then a count c with exposure e:

    drift   1/k ← 1/k + drift × s                 (as in Harvey and Fernandes, 1989, the mean stays)
    jump    the prior becomes a new hypothesis, with weight 1 - exp(-jumps × s)
    update  m ← (k + c) / (k/m + e), k ← k + c, and weight ← weight × NegativeBinomial(c | k, m e)
"""

import math
from typing import NamedTuple, Self

import numpy as np

from bandit_worker.bandits.models.adaptive.prior import GammaPrior
from bandit_worker.columns.kernel import Bools, Floats, Ints, inlined, kernel

_WEIGHT, _SHAPE, _MEAN, _LOG_MEAN, _LOG_FIT = range(5)
_SLOPE, _SLOPE_VARIANCE, _COVARIANCE = range(3)
_NO_RECORD = np.empty((0, 0, 0, 0))
_NEGLIGIBLE = 1e-7
_MOST_HYPOTHESES = 4
_LEAST_SHAPE = 0.05
_STEEPEST_SLOPE = 10.0


class Dynamics(NamedTuple):
    """How much changes over all the traffic so far. A drift is a variance, as a share of the squared mean."""

    level_drift: float = 0.0
    level_jumps: float = 0.0
    arm_drift: float = 0.0
    arm_jumps: float = 0.0
    level_trend: float = 0.0
    arm_trend: float = 0.0
    """A trend is the variance of a steady slope in the logarithm."""

    @property
    def changes_arms(self) -> bool:
        return bool(self.arm_drift or self.arm_jumps or self.arm_trend)

    def scaled(self, cv: float) -> Self:
        level_drift, level_jumps, arm_drift, arm_jumps, level_trend, arm_trend = self
        unit = cv**2
        return type(self)(
            level_drift * unit, level_jumps, arm_drift * unit, arm_jumps, level_trend * unit, arm_trend * unit
        )


class FilterInput(NamedTuple):
    counts: Floats
    exposure: Floats
    """[period, arm]"""
    steps: Floats
    """[period + 1] The share of all traffic that leads up to each period, and then to now."""
    delay_variances: Floats
    """[period] The variance of the factor by which the delay curve misjudges all its exposures."""
    served: Bools
    """[arm] Whether it moves the level and counts towards the log evidence."""


class Filtered(NamedTuple):
    """[period + 1, arm + 1] After each period, and then now. The last column is the level's."""

    means: Floats
    variances: Floats
    log_evidence: float
    trends: Floats
    """[arm, (slope, its variance, its covariance with the log rate)] After the last period."""
    latest: Floats
    """[(mean, variance), arm + 1] Their last rows."""


def run_filter(
    inputs: FilterInput, prior: GammaPrior, dynamics: Dynamics, record: Floats = _NO_RECORD
) -> Filtered:
    """`record`, if given, is filled with the arms' tracks after each period."""
    periods, arms = inputs.counts.shape
    tracks, sizes = np.empty((arms + 1, _MOST_HYPOTHESES, _LOG_FIT + 1)), np.zeros(arms + 1, np.int64)
    moments, trends = np.empty((2, periods + 1, arms + 1)), np.zeros((arms + 1, _COVARIANCE + 1))
    log_evidence = _filter(inputs, prior, dynamics, tracks, sizes, trends, moments, record)
    return Filtered(moments[0], moments[1], log_evidence, trends, moments[:, -1])


def room_for_tracks(inputs: FilterInput) -> Floats:
    """[period, arm, hypothesis, (weight, shape, mean)] A hypothesis that is not in use has weight 0."""
    return np.empty((*inputs.counts.shape, _MOST_HYPOTHESES, _MEAN + 1))


@kernel
def _filter(
    inputs: FilterInput,
    prior: GammaPrior,
    dynamics: Dynamics,
    tracks: Floats,
    sizes: Ints,
    trends: Floats,
    moments: Floats,
    record: Floats,
) -> float:
    counts, exposure, steps, delay_variances, served = inputs
    periods, arms = len(counts), len(served)
    for arm in range(arms):
        sizes[arm] = _branch(tracks[arm], sizes[arm], 1.0, prior.shapes[arm], prior.means[arm])
    sizes[arms] = _branch(tracks[arms], sizes[arms], 1.0, 1e15, 1.0)
    trends[:arms, _SLOPE_VARIANCE], trends[arms, _SLOPE_VARIANCE] = dynamics.arm_trend, dynamics.level_trend
    log_evidence, level = 0.0, 1.0

    for period in range(periods + 1):
        step, means, variances = steps[period], moments[0, period], moments[1, period]
        jump = -math.expm1(-dynamics.arm_jumps * step)
        for arm in range(arms):
            _drift(tracks[arm], sizes[arm], dynamics.arm_drift * step)
            if dynamics.arm_trend:
                _extrapolate(tracks[arm], sizes[arm], trends[arm], step)
            sizes[arm] = _branch(tracks[arm], sizes[arm], jump, prior.jump_shape, prior.jump_mean)
            means[arm], variances[arm] = _moments(tracks[arm], sizes[arm])
        _drift(tracks[arms], sizes[arms], dynamics.level_drift * step)
        if dynamics.level_trend:
            _extrapolate(tracks[arms], sizes[arms], trends[arms], step)
        means[arms], variances[arms] = _moments(tracks[arms], sizes[arms])
        if period == periods:
            break
        jump = -math.expm1(-dynamics.level_jumps * step)
        sizes[arms] = _branch(tracks[arms], sizes[arms], jump, prior.level_jump_shape, 1.0)

        # An arm tells of the level only as far as its own rate is known.
        observed = expected = 0.0
        for arm in range(arms):
            weight = served[arm] / (1 + exposure[period, arm] * level * variances[arm] / means[arm])
            observed += weight * counts[period, arm]
            expected += weight * exposure[period, arm] * means[arm]
        observed, error = max(observed, 0.0), delay_variances[period]
        weight = 1 / (1 + error * expected * level)
        fit, sizes[arms] = _update(tracks[arms], sizes[arms], weight * observed, weight * expected)
        _update_trend(tracks[arms], sizes[arms], trends[arms], means, variances, arms)
        level = means[arms]
        # An error in the delay curve scales this period alone. The evidence is penalised for fitting both.
        delay_factor = (1 + error * observed) / (1 + error * expected * level)
        log_evidence += fit - weight * (observed * math.log(level) - expected * level)
        log_evidence -= (delay_factor - 1 - math.log(delay_factor)) / error

        factor = level * delay_factor
        log_factor, information = math.log(factor), 0.0
        for arm in range(arms):
            if exposure[period, arm] > 0:
                count = counts[period, arm]
                fit, sizes[arm] = _update(tracks[arm], sizes[arm], count, exposure[period, arm] * factor)
                log_evidence += served[arm] * (fit + count * log_factor)
                _update_trend(tracks[arm], sizes[arm], trends[arm], means, variances, arm)
                information += served[arm] * _information(tracks[arm], sizes[arm], max(count, 0.0))
            if len(record):
                _copy(tracks[arm], sizes[arm], record[period, arm])
        # An arm that might have jumped, but did not, pins the level more tightly than its weight said.
        # Without that Occam factor, models with jumps would win wherever the level moves.
        excess = max(information / (1 + error * information) - observed / (1 + error * observed), 0.0)
        log_evidence -= 0.5 * math.log1p(excess * variances[arms] / level**2)
    return log_evidence


@inlined
def _copy(track: Floats, size: int, copy: Floats) -> None:
    for index in range(_MOST_HYPOTHESES):
        for field in range(_MEAN + 1):
            copy[index, field] = track[index, field] if index < size else 0.0


@inlined
def _branch(track: Floats, size: int, probability: float, shape: float, mean: float) -> int:
    """Add the hypothesis of a fresh start, and return the new size."""
    if probability < _NEGLIGIBLE**2:
        return size
    for index in range(size):
        track[index, _WEIGHT] *= 1 - probability
    if size and track[size - 1, _SHAPE] == shape and track[size - 1, _MEAN] == mean:
        track[size - 1, _WEIGHT] += probability
        return size
    if size == _MOST_HYPOTHESES:
        _merge_lightest(track)
        size -= 1
    track[size, _WEIGHT], track[size, _SHAPE] = probability, shape
    track[size, _MEAN], track[size, _LOG_MEAN] = mean, math.log(mean)
    return size + 1


@inlined
def _merge_lightest(track: Floats) -> None:
    """Free the last place of a full track. Two neighbours become one with the same mean and variance."""
    at = 0
    for index in range(1, _MOST_HYPOTHESES - 1):
        if track[index, _WEIGHT] + track[index + 1, _WEIGHT] < track[at, _WEIGHT] + track[at + 1, _WEIGHT]:
            at = index
    weight = track[at, _WEIGHT] + track[at + 1, _WEIGHT]
    part, older, newer = track[at, _WEIGHT] / weight, track[at, _MEAN], track[at + 1, _MEAN]
    mean = part * older + (1 - part) * newer
    variance = part * older**2 / track[at, _SHAPE] + (1 - part) * newer**2 / track[at + 1, _SHAPE]
    variance += part * (1 - part) * (older - newer) ** 2
    track[at, _WEIGHT], track[at, _SHAPE] = weight, mean**2 / variance
    track[at, _MEAN], track[at, _LOG_MEAN] = mean, math.log(mean)
    for index in range(at + 1, _MOST_HYPOTHESES - 1):
        for field in range(_LOG_FIT):
            track[index, field] = track[index + 1, field]


@inlined
def _drift(track: Floats, size: int, variance: float) -> None:
    if variance > 0:
        for index in range(size):
            track[index, _SHAPE] /= 1 + variance * track[index, _SHAPE]


@inlined
def _extrapolate(track: Floats, size: int, trend: Floats, step: float) -> None:
    """The prediction of a Kalman filter for the logarithm and its slope (a linear trend)."""
    _drift(track, size, step * (2 * trend[_COVARIANCE] + step * trend[_SLOPE_VARIANCE]))
    trend[_COVARIANCE] += step * trend[_SLOPE_VARIANCE]
    growth = math.exp(step * trend[_SLOPE])
    for index in range(size):
        track[index, _MEAN] *= growth
        track[index, _LOG_MEAN] += step * trend[_SLOPE]


@inlined
def _update_trend(track: Floats, size: int, trend: Floats, means: Floats, variances: Floats, at: int) -> None:
    """Stores the moments of a track that was just updated, and makes the Kalman update of its slope."""
    mean, variance = _moments(track, size)
    if trend[_SLOPE_VARIANCE] > 0:
        before = variances[at] / means[at] ** 2
        gain, kept = trend[_COVARIANCE] / before, min(variance / mean**2 / before, 1.0)
        slope = trend[_SLOPE] + gain * math.log(mean / means[at])
        trend[_SLOPE] = min(max(slope, -_STEEPEST_SLOPE), _STEEPEST_SLOPE)
        trend[_SLOPE_VARIANCE] -= min(gain * trend[_COVARIANCE], trend[_SLOPE_VARIANCE]) * (1 - kept)
        trend[_COVARIANCE] *= kept
    means[at], variances[at] = mean, variance


@inlined
def _moments(track: Floats, size: int) -> tuple[float, float]:
    mean = variance = 0.0
    for index in range(size):
        mean += track[index, _WEIGHT] * track[index, _MEAN]
    for index in range(size):
        own = track[index, _MEAN]
        variance += track[index, _WEIGHT] * (own * own / track[index, _SHAPE] + (own - mean) ** 2)
    return mean, variance


@inlined
def _information(track: Floats, size: int, count: float) -> float:
    """The Fisher information about the log level in the count that the track was just updated with."""
    unexplained = 0.0
    for index in range(size):
        unexplained += track[index, _WEIGHT] * max(1 - count / track[index, _SHAPE], 0.0)
    return count * unexplained


@inlined
def _update(track: Floats, size: int, count: float, exposure: float) -> tuple[float, int]:
    """Bayes' rule. Returns the log likelihood, less the terms that all models share, and the new size."""
    best = -math.inf
    for index in range(size):
        shape, mean, log_mean = track[index, _SHAPE], track[index, _MEAN], track[index, _LOG_MEAN]
        new_shape = max(shape + count, min(shape, _LEAST_SHAPE))  # only an amount can be negative
        gained = max(count, min(_LEAST_SHAPE - shape, 0.0))
        new_mean = new_shape / (shape / mean + exposure)
        change = (gained - exposure * mean) / (shape + exposure * mean)
        growth = math.log1p(change) if change > -0.5 else math.log(new_mean / mean)
        # The negative binomial, by Stirling's formula.
        track[index, _LOG_FIT] = new_shape * growth + count * (log_mean - 1)
        track[index, _WEIGHT] *= math.sqrt(shape / new_shape)
        track[index, _SHAPE], track[index, _MEAN] = new_shape, new_mean
        track[index, _LOG_MEAN] += growth
        best = max(best, track[index, _LOG_FIT])
    total = 0.0
    for index in range(size):
        track[index, _WEIGHT] *= math.exp(track[index, _LOG_FIT] - best)
        total += track[index, _WEIGHT]
    kept, kept_weight = 0, 0.0
    for index in range(size):
        if track[index, _WEIGHT] > _NEGLIGIBLE * total:
            kept_weight += track[index, _WEIGHT]
            for field in range(_LOG_FIT):
                track[kept, field] = track[index, field]
            kept += 1
    for index in range(kept):
        track[index, _WEIGHT] /= kept_weight
    return best + math.log(total), kept
