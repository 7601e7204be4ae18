"""The prior that the arms share, learned from the arms themselves (empirical Bayes)."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.adaptive.counts import Counts
from bandit_worker.models.adaptive.tracking import Starts
from bandit_worker.models.observations import Observations

# Before any data, arms are taken to differ by about 25%, give or take a factor of two.
_SPREADS = np.geomspace(0.02, 20, 21)
_LOG_CHANCES = -3 * np.log1p(np.log(_SPREADS / 0.23) ** 2 / 2)
_WIDEST = 1.5
_OUTLIERS = 0.05
_EXTRA_SPREAD_OF_JUMP, _SPREAD_OF_LEVEL_JUMP = 0.15, 0.85
_LEVEL_ROUNDS, _COUNTS_BEHIND_LEVEL = 4, 10


class Priors(NamedTuple):
    still: Starts
    """For accounts in which the level never moves."""
    moving: Starts
    doubts: Floats
    """[arm] The variance of its prior's mean, as a share of the squared mean."""


def learn_priors(seen: Observations, data: Counts) -> Priors:
    """An arm's prior is the config's if there is one, and otherwise is learned from the served arms."""
    counts, exposure = data.counts[:, seen.served], data.exposure[:, seen.served]
    levels, is_given = _rough_levels(counts, exposure, data.mean), seen.prior_impressions > 0
    given_means, given_exposure = seen.prior_means - data.origin, seen.prior_impressions / data.dispersion
    given_counts = given_means * given_exposure
    totals = counts.sum(axis=0).clip(0) + given_counts[seen.served]
    mean, variance = _population(
        totals, levels @ exposure + given_exposure[seen.served], data.mean, data.unit
    )
    variance *= 1 + 1 / len(totals)

    def starts_at(mean: float) -> Starts:
        return Starts(
            shapes=np.where(is_given, given_counts, 1 / variance),
            means=np.where(is_given, given_means, mean),
            outliers=np.where(is_given, 0, _OUTLIERS),
            jump_shape=1 / (variance + (_EXTRA_SPREAD_OF_JUMP * data.unit) ** 2),
            jump_mean=mean,
            level_jump_shape=1 / (_SPREAD_OF_LEVEL_JUMP * data.unit) ** 2,
        )

    doubt = 1 / (totals.sum() + 0.5 / data.unit**2)
    return Priors(starts_at(mean), starts_at(mean * float(levels[0])), np.where(is_given, 0, doubt))


def _rough_levels(counts: Floats, exposure: Floats, mean: float) -> Floats:
    """[period] The common factor if no arm ever changed, so that a sale does not pass for a good arm."""
    levels, by_period, by_arm = np.ones(len(counts)), counts.sum(axis=1).clip(0), counts.sum(axis=0).clip(0)
    for _ in range(_LEVEL_ROUNDS):
        rates = (by_arm + 1) / (levels @ exposure + 1 / mean)
        levels = (by_period + _COUNTS_BEHIND_LEVEL) / (exposure @ rates + _COUNTS_BEHIND_LEVEL)
    return levels


def _population(counts: Floats, exposure: Floats, mean: float, unit: float) -> tuple[float, float]:
    """The mean of the arms' rates, and their variance as a share of its square.

    Every spread on a grid is weighed by how well it explains the arms' totals.
    """
    variances = np.minimum(_SPREADS * unit, _WIDEST)[:, None] ** 2
    # A much shown arm is still only one arm, and is likely to be a good one.
    trust = 1 / (1 + variances * exposure * mean)
    means = (trust @ counts + 0.5) / (trust @ exposure + 0.5 / mean)
    shapes, expected = 1 / variances, means[:, None] * exposure
    fits = (
        gammaln(shapes + counts)
        - gammaln(shapes)
        + counts * np.log(means[:, None] * variances)
        - (shapes + counts) * np.log1p(expected * variances)
    )
    # The last term allows for the mean having been fitted too.
    scores = _LOG_CHANCES + fits.sum(axis=1) - 0.5 * np.log1p((trust * expected).sum(axis=1))
    chances = np.exp(scores - scores.max())
    chances /= chances.sum()
    return float(chances @ means), float(np.exp(chances @ np.log(variances[:, 0])))
