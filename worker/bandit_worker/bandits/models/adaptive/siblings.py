"""What is usual among similar experiments, from each one's finding (empirical Bayes: Robbins, 1956).

Their means are pooled as random effects (DerSimonian and Laird, 1986), after winsorising. The priors of the
arms' variation and of the candidate models are mixing weights, fitted by EM (Laird, 1978).
"""

import math

import numpy as np

from bandit_worker.bandits.models.adaptive.candidates import prior_model_weights
from bandit_worker.bandits.models.adaptive.prior import DEFAULT_VARIATION_WEIGHTS, VARIATIONS
from bandit_worker.bandits.models.observations import Findings, Usual
from bandit_worker.columns.kernel import Floats

_FENCE_IN_DEVIATIONS, _MAD_TO_DEVIATION = 4, 1.48
_PSEUDO_EXPERIMENTS, _ROUNDS = 4, 30
# However alike its siblings are, an experiment may be the exception.
_DEFAULT_SHARE = 0.1


def usual_of(findings: Findings) -> Usual | None:
    """None while nearly all have earned nothing, since there is then no scale."""
    exposure, means, variances, units = findings.moments.T
    if not (variance := _winsorised_mean(variances)):
        return None
    mean, between = _random_effects(means, variance / exposure)
    variations = _mixing_weights(findings.variations, DEFAULT_VARIATION_WEIGHTS)
    return Usual(
        mean=mean,
        deviation=math.sqrt(between),
        reward_variance=variance,
        arm_deviation=math.exp(variations @ np.log(VARIATIONS)) * _winsorised_mean(units),
        variations=variations,
        models=_mixing_weights(findings.models, prior_model_weights()),
    )


def _winsorised_mean(values: Floats) -> float:
    return float(np.minimum(values, 2 * np.sort(values)[(len(values) - 1) * 4 // 5]).mean())


def _random_effects(means: Floats, errors: Floats) -> tuple[float, float]:
    """The mean and the variance of a new experiment's mean. `errors` are the variances of the given ones."""
    median = np.median(means)
    variances = (_MAD_TO_DEVIATION * np.median(np.abs(means - median))) ** 2 + errors
    fences = _FENCE_IN_DEVIATIONS * np.sqrt(variances)
    means = means.clip(median - fences, median + fences)
    # A huge experiment is still only one.
    precisions = 1 / np.maximum(variances, np.median(variances))
    weights = precisions / precisions.sum()
    mean = weights @ means
    between = max(weights @ ((means - mean) ** 2 - errors), 0) * (1 + _PSEUDO_EXPERIMENTS / len(means))
    return float(mean), float(between + 1 / precisions.sum())


def _mixing_weights(likelihoods: Floats, default: Floats) -> Floats:
    """From [experiment, component] likelihoods. Each experiment has one vote, however sure it is."""
    weights = default = default / default.sum()
    for _ in range(_ROUNDS):
        votes = weights * ((1 / (likelihoods @ weights)) @ likelihoods)
        weights = (votes + _PSEUDO_EXPERIMENTS * default) / (len(likelihoods) + _PSEUDO_EXPERIMENTS)
    return np.asarray((1 - _DEFAULT_SHARE) * weights + _DEFAULT_SHARE * default)
