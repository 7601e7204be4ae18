"""Draws trajectories of level[period] × rate[arm], under the models in which only the level moves.

The filter takes each period's level, and the shared prior, as known when it updates an arm. That is too sure
of two arms that were shown at different times, and of many arms that were hardly shown. Here all are drawn
together: the levels, the prior's variance and mean, and then each rate from its Gamma posterior.
"""

import numpy as np
from scipy.linalg import lapack

from bandit_worker.bandits.models.adaptive.candidates import Mixture
from bandit_worker.bandits.models.adaptive.counts import Counts
from bandit_worker.bandits.models.adaptive.filtering import FilterInput
from bandit_worker.bandits.models.adaptive.prior import GammaPrior
from bandit_worker.bandits.models.adaptive.variates import ARM_ROWS, Variates, gamma_draws
from bandit_worker.columns.kernel import Floats, Ints


def draw_constant_arms(
    mixture: Mixture, weights: Floats, data: Counts, numbers: Ints, table: Variates, means: Floats
) -> None:
    """Fills the [period, arm, draw] `means`. `weights` sums to 1 over the models that it covers."""
    inputs, priors = mixture.inputs, mixture.priors
    periods, is_learned = len(means), priors.mean_variances[:, None] > 0
    common = table.normals[ARM_ROWS:]
    guesses = weights @ [each.filtered.means[:-1, -1] for each in mixture.models]
    drift = weights @ [each.dynamics.level_drift for each in mixture.models]
    moves = np.diff(np.log(guesses), prepend=0)
    variances = drift * inputs.steps[:-1] + moves**2 + 1e-20  # a jump that the filter found frees its step
    # A learned prior has no scale of its own. Its mean was measured against the initial levels.
    variances[0] += is_learned.all() * data.cv**2
    levels = _draw_levels(inputs, priors.fixed_level, moves, np.sqrt(variances), common[:periods])
    if is_learned.all():
        traffic = inputs.exposure @ inputs.served + 1e-100
        levels *= (traffic @ data.levels) / (traffic @ levels)

    probabilities, centres, prior_variances, errors = priors.hyperposterior
    picks = np.searchsorted(probabilities[:-1].cumsum(), table.uniforms[-1])
    drawn_means = centres[picks] * np.exp(errors[picks] * common[periods])
    shapes = np.where(is_learned, 1 / prior_variances[picks], priors.fixed_level.shapes[:, None])
    prior_means = np.where(is_learned, drawn_means, priors.fixed_level.means[:, None])
    exposure = inputs.exposure.T @ levels
    counts = inputs.counts.sum(axis=0).clip(0)[:, None]
    rates = gamma_draws(shapes + counts, table.of_arms(numbers)) / (shapes / prior_means + exposure)
    np.multiply(levels[:, None], rates, out=means)


def _draw_levels(
    inputs: FilterInput, prior: GammaPrior, moves: Floats, deviations: Floats, normals: Floats
) -> Floats:
    """[period, draw] The log level is a random walk with these `deviations`. `moves` guesses its steps.

    With counts c, exposure e, and priors of shape k and mean m, integrating out the rates leaves the log
    likelihood Σ_p c_p log L_p - Σ_a (k_a + c_a) log(k_a / m_a + Σ_p e_pa L_p). It is concave in log L. The
    posterior is taken to be normal (Laplace's approximation), around one Newton step from the guess.
    """
    counts, exposure = inputs.counts * inputs.served, inputs.exposure * inputs.served
    shapes, by_period = prior.shapes + counts.sum(axis=0).clip(0), counts.sum(axis=1)
    walk, scores = np.tri(len(moves)) * deviations, moves / deviations
    weighted = exposure * np.exp(moves.cumsum())[:, None]
    parts = weighted / (prior.shapes / prior.means + weighted.sum(axis=0))
    expected = parts @ shapes
    # The excess on the diagonal outweighs rounding, which could leave the matrix indefinite.
    precision = walk.T @ (np.diag(expected + 1e-13 * expected.sum()) - (parts * shapes) @ parts.T) @ walk
    root, _ = lapack.dpotrf(precision + np.eye(len(moves)))
    step, _ = lapack.dpotrs(root, walk.T @ (by_period - expected) - scores)
    scores += step / max(np.abs(walk @ step).max(), 1)
    errors = lapack.dtrtri(root)[0] @ normals  # OpenBLAS shares a solve among threads, however small
    return np.asarray(np.exp((walk @ (scores[:, None] + errors)).clip(-100, 100)))
