"""The prior that the arms share, learned from the arms themselves (empirical Bayes)."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from bandit_worker.columns.kernel import Floats

# Before any data, arms are taken to differ by about 30%, give or take a factor of two.
_SPREADS = np.geomspace(0.02, 20, 21)
_LOG_CHANCES = -3 * np.log1p(np.log(_SPREADS / 0.3) ** 2 / 2)
_WIDEST = 1.5
_LEVEL_ROUNDS, _COUNTS_BEHIND_LEVEL = 4, 10


class SharedPrior(NamedTuple):
    mean: float
    variance: float
    """Between arms, as a share of the squared mean."""


def rough_levels(counts: Floats, exposure: Floats, mean: float) -> Floats:
    """[period] The common factor if no arm ever changed, so that a sale does not pass for a good arm."""
    levels, by_period, by_arm = np.ones(len(counts)), counts.sum(axis=1).clip(0), counts.sum(axis=0).clip(0)
    for _ in range(_LEVEL_ROUNDS):
        rates = (by_arm + 1) / (levels @ exposure + 1 / mean)
        levels = (by_period + _COUNTS_BEHIND_LEVEL) / (exposure @ rates + _COUNTS_BEHIND_LEVEL)
    return levels


def shared_prior(counts: Floats, exposure: Floats, mean: float, unit: float) -> SharedPrior:
    """From each arm's totals. Every spread on a grid is weighed by how well it explains them."""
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
    return SharedPrior(float(chances @ means), float(np.exp(chances @ np.log(variances[:, 0]))))
