"""The Gamma prior that the arms share, from their totals (empirical Bayes: Clayton and Kaldor, 1987).

For a coefficient of variation v on a grid, an arm's total is NegativeBinomial(shape 1/v², mean μ × exposure).
μ is fitted for each v, and the grid is weighted by that likelihood times a Student prior on ln v.
Similar experiments, if there are any, give the prior of v, and a Gamma prior for μ.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from bandit_worker.bandits.models.adaptive.counts import Counts
from bandit_worker.bandits.models.observations import Observations, Usual
from bandit_worker.columns.kernel import Floats

# Before any data, arms are taken to differ by about 25%, give or take a factor of two.
VARIATIONS = np.geomspace(0.02, 20, 21)
_LOG_PRIOR = -3 * np.log1p(np.log(VARIATIONS / 0.23) ** 2 / 2)
DEFAULT_VARIATION_WEIGHTS = np.exp(_LOG_PRIOR)
_LEAST_USUAL_VARIATION, _ODDS_OF_UNUSUAL = 0.2, 0.02
# Real arms have heavier tails than a Gamma, and a policy that knows its horizon looks less at the poor ones.
_WIDENING = 1.4
_MOST_VARIATION = 1.5
_EXTRA_JUMP_VARIATION, _LEVEL_JUMP_VARIATION = 0.15, 0.85


class GammaPrior(NamedTuple):
    """Before any data, and after a jump."""

    shapes: Floats
    means: Floats
    """[arm]"""
    jump_shape: float
    jump_mean: float
    level_jump_shape: float


class Hyperposterior(NamedTuple):
    """[grid point] Gamma distributions that the arms' rates may come from."""

    weights: Floats
    means: Floats
    variances: Floats
    """As a share of the squared mean."""
    mean_errors: Floats
    """The standard deviation of the mean's logarithm."""


class Priors(NamedTuple):
    fixed_level: GammaPrior
    """For models in which the level never moves."""
    moving_level: GammaPrior
    mean_variances: Floats
    """[arm] The variance of its prior's mean, as a share of the squared mean."""
    hyperposterior: Hyperposterior
    log_likelihoods: Floats
    """[grid point]"""


class MeanPrior(NamedTuple):
    """A Gamma distribution, as pseudo-counts."""

    counts: float = 0.0
    exposure: float = 0.0


def learn_priors(seen: Observations, data: Counts) -> Priors:
    """An arm's prior is the config's if there is one, and otherwise is learned from the served arms."""
    counts, exposure = data.counts[:, seen.served], data.exposure[:, seen.served]
    levels, is_given = data.levels, seen.prior_impressions > 0
    given_means, given_exposure = seen.prior_means - data.origin, seen.prior_impressions / data.dispersion
    given_counts = given_means * given_exposure
    totals = counts.sum(axis=0).clip(0) + given_counts[seen.served]
    exposed = levels @ exposure + given_exposure[seen.served]
    usual = _mean_prior(seen.usual, data, totals.sum(), exposed.sum()) if seen.usual else MeanPrior()
    log_prior = np.log(seen.usual.variations) if seen.usual else _LOG_PRIOR
    grid, log_weights = _hyperposterior(totals, exposed, data, usual, log_prior)
    mean = float(grid.weights @ grid.means)
    # The second factor adds the error of a mean that is estimated from few arms.
    variance = math.exp(grid.weights @ np.log(grid.variances)) * (1 + 1 / len(totals))
    variance *= _WIDENING if seen.usual else 1

    def prior_at(mean: float) -> GammaPrior:
        return GammaPrior(
            shapes=np.where(is_given, given_counts, 1 / variance),
            means=np.where(is_given, given_means, mean),
            jump_shape=1 / (variance + (_EXTRA_JUMP_VARIATION * data.cv) ** 2),
            jump_mean=mean,
            level_jump_shape=1 / (_LEVEL_JUMP_VARIATION * data.cv) ** 2,
        )

    mean_variances = np.where(is_given, 0, 1 / (totals.sum() + 0.5 / data.cv**2 + usual.counts))
    first_mean = mean * float(levels[0])
    return Priors(prior_at(mean), prior_at(first_mean), mean_variances, grid, log_weights - log_prior)


def _mean_prior(usual: Usual, data: Counts, counts: float, exposure: float) -> MeanPrior:
    """Weakened by the probability that this experiment is not like the others, which gives it heavy tails."""
    if (mean := usual.mean - data.origin) <= 0:
        return MeanPrior()
    variance = max(usual.deviation / mean, _LEAST_USUAL_VARIATION * data.cv) ** 2
    found, expected = counts + 0.5, mean * exposure + 0.5
    surprise = math.log(found / expected) ** 2 / (variance + 1 / max(found, expected))
    shape = 1 / variance / (1 + _ODDS_OF_UNUSUAL * math.exp(min(surprise / 2, 500)))
    return MeanPrior(shape, shape / mean)


def _hyperposterior(
    counts: Floats, exposure: Floats, data: Counts, usual: MeanPrior, log_prior: Floats
) -> tuple[Hyperposterior, Floats]:
    """Also gives the logarithms of its weights, up to a constant."""
    mean, cv = data.mean, data.cv
    variances = np.minimum(VARIATIONS * cv, _MOST_VARIATION)[:, None] ** 2
    # The pooled mean is mostly the leader's, but a much shown arm is still only one arm.
    precisions = 1 / (1 + variances * mean * exposure)
    means = (precisions @ counts + 0.5 + usual.counts) / (precisions @ exposure + 0.5 / mean + usual.exposure)
    shapes, expected = 1 / variances, means[:, None] * exposure
    log_likelihoods = (
        gammaln(shapes + counts)
        - gammaln(shapes)
        + counts * np.log(means[:, None] * variances)
        - (shapes + counts) * np.log1p(expected * variances)
    )
    # The last term integrates the mean out, by Laplace's approximation.
    information = (precisions * expected).sum(axis=1) + usual.counts
    log_weights = log_prior + log_likelihoods.sum(axis=1) - 0.5 * np.log1p(information)
    if usual.counts:
        log_weights += usual.counts * np.log(means) - usual.exposure * means
    weights = np.exp(log_weights - log_weights.max())
    errors = (information + 1 / cv**2) ** -0.5
    return Hyperposterior(weights / weights.sum(), means, variances[:, 0], errors), log_weights
