"""Bayesian model averaging over a few models of how rewards change (Hoeting et al., 1999).

P(model | history) ∝ P(model) Π p(a period's counts | earlier counts, model). The filter gives the product.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from bandit_worker.bandits.models.adaptive.counts import Counts
from bandit_worker.bandits.models.adaptive.filtering import Dynamics, Filtered, FilterInput, run_filter
from bandit_worker.bandits.models.adaptive.prior import GammaPrior, Priors, learn_priors
from bandit_worker.bandits.models.observations import Observations, Usual
from bandit_worker.columns.kernel import Bools, Floats, kernel

# The level has a fine grid, since what it fails to explain is blamed on the arms, which costs exploration.
_PRIOR_WEIGHTS = {
    Dynamics(): 1.0,
    Dynamics(level_drift=0.005, level_jumps=0.5): 0.13,
    Dynamics(level_drift=0.05, level_jumps=0.5): 0.1,
    Dynamics(level_drift=0.3, level_jumps=1.0): 0.25,
    Dynamics(level_drift=2.0, level_jumps=3.0): 0.12,
    Dynamics(arm_jumps=0.7): 0.015,
    Dynamics(arm_drift=0.045): 0.07,
    Dynamics(level_drift=0.02, level_jumps=0.1, arm_drift=0.02): 0.06,
    Dynamics(level_drift=0.2, level_jumps=0.5, arm_drift=0.1, arm_jumps=0.1): 0.07,
    # A level this restless hides any change in the leader, so only showing the others can reveal one.
    Dynamics(level_drift=2.0, level_jumps=3.0, arm_drift=0.2, arm_jumps=1.0): 0.01,
    # A random walk takes a steady decline for small steps, and so expects too little change in unseen arms.
    Dynamics(level_trend=2.0, arm_trend=0.3): 0.1,
}
_DELAY_CURVE_ERROR = 0.1


class CandidateModel(NamedTuple):
    prior: GammaPrior
    dynamics: Dynamics
    filtered: Filtered
    log_weight: float
    """The logarithm of its prior weight times its marginal likelihood."""


class Mixture(NamedTuple):
    inputs: FilterInput
    priors: Priors
    models: list[CandidateModel]
    weights: Floats
    """[model] Posterior probabilities."""

    def without_trends(self) -> Self:
        kept = [each for each in self.models if not each.dynamics.arm_trend]
        return self._replace(models=kept, weights=_weights(kept))


def prior_model_weights(usual: Usual | None = None) -> Floats:
    return usual.models if usual else np.array(list(_PRIOR_WEIGHTS.values()))


def fit_candidates(seen: Observations, data: Counts, may_change: bool = True) -> Mixture:
    """Unless rewards `may_change`, there is only the model in which nothing does."""
    delay_variances = (_DELAY_CURVE_ERROR * (1 - data.arrived)) ** 2 / np.maximum(data.arrived, 0.01) + 1e-14
    steps = np.convolve(data.shares, [0.5, 0.5])
    inputs = FilterInput(data.counts, data.exposure, steps, delay_variances, seen.served)
    priors, models = learn_priors(seen, data), []
    weighted = zip(_PRIOR_WEIGHTS, prior_model_weights(seen.usual).tolist(), strict=True)
    for unscaled, weight in weighted if may_change else [(Dynamics(), 1.0)]:
        dynamics = unscaled.scaled(data.cv)
        prior = priors.moving_level if unscaled.level_drift or unscaled.level_trend else priors.fixed_level
        filtered = run_filter(inputs, prior, dynamics)
        models.append(CandidateModel(prior, dynamics, filtered, math.log(weight) + filtered.log_evidence))
    return Mixture(inputs, priors, models, _weights(models))


def _weights(models: list[CandidateModel]) -> Floats:
    best = max(each.log_weight for each in models)
    odds = np.array([math.exp(each.log_weight - best) for each in models])
    return np.asarray(odds / odds.sum())


class Moments(NamedTuple):
    """Of each arm's mean reward now, measured from the origin of the counts."""

    means: Floats
    own_variances: Floats
    shared_variances: Floats
    """The part that moves all arms together, and so cancels when they are compared."""


class FilteredMeans(NamedTuple):
    """The posterior means at the end of each period."""

    means: Floats
    """[period, arm]"""
    levels: Floats
    """[period] Relative to the level now."""


def posterior_moments(mixture: Mixture) -> Moments:
    """The mean and variance of level × rate over the models, by the law of total variance.

    With weights w and each model's mean m and variance v: mean = Σ w m, and variance = Σ w (v + (m - mean)²).
    """
    priors, found = mixture.priors, np.zeros((3, len(mixture.inputs.served)))
    latest = np.array([each.filtered.latest for each in mixture.models])
    _average(
        mixture.weights,
        latest,
        mixture.inputs.served,
        priors.fixed_level.shapes,
        priors.mean_variances,
        found,
    )
    return Moments(found[0], found[1], found[2])


@kernel
def _average(
    weights: Floats, latest: Floats, served: Bools, shapes: Floats, mean_variances: Floats, found: Floats
) -> None:
    """`latest` is [model, (mean, variance), arm + 1]. `found` gets the rows of `Moments`."""
    means, own, between = found[0], found[1], found[2]
    for model, weight in enumerate(weights):
        for arm in range(len(served)):
            means[arm] += weight * latest[model, 0, arm] * latest[model, 0, -1]
            own[arm] += weight * latest[model, 1, arm] * latest[model, 0, -1] ** 2
    shared = 0.0
    for model, weight in enumerate(weights):
        rates, level, products, squares = latest[model, 0], latest[model, 0, -1], 0.0, 0.0
        for arm in range(len(served)):
            products += served[arm] * rates[arm] * level * means[arm] / own[arm]
            squares += served[arm] * means[arm] ** 2 / own[arm]
        # Where models differ by a common factor, they still agree on how the arms compare.
        factor = products / squares
        for arm in range(len(served)):
            between[arm] += weight * (rates[arm] * level - factor * means[arm]) ** 2
        shared += weight * (latest[model, 1, -1] / level**2 + (factor - 1) ** 2)
    for arm in range(len(served)):
        own[arm] += between[arm]
        # An arm with little data also inherits the variance of the shared prior's mean.
        shrinkage = min(own[arm] / means[arm] ** 2 * shapes[arm], 1.0)
        found[2, arm] = (shared + shrinkage**2 * mean_variances[arm]) * means[arm] ** 2


def filtered_means(mixture: Mixture) -> FilteredMeans:
    by_model = np.array([each.filtered.means for each in mixture.models])
    levels = mixture.weights[:, None] * by_model[:, :, -1]
    return FilteredMeans(
        means=np.einsum("kp,kpa->pa", levels[:, :-1], by_model[:, :-1, :-1]),
        levels=levels[:, :-1].sum(axis=0) / levels[:, -1].sum(),
    )
