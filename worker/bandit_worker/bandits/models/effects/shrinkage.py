"""How large each family of coefficients is, by a spike-and-slab prior on its variance.

A family is the terms of one feature, or of a few together, in all groups of one kind. Its variance is the
posterior mean over a grid, as in adaptive shrinkage (Stephens, 2017).
"""

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects.design import COMMON, Design
from bandit_worker.bandits.models.effects.fitting import Posterior
from bandit_worker.columns.kernel import Floats, Ints

GRID = np.array([0.002, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2]) ** 2
"""In log-odds, or in the usual reward. The first is the spike."""
SLAB = np.array([0.14, 0.24, 0.3, 0.22, 0.08, 0.016, 0.004])
_INTERCEPT_SLAB = np.array([0.1, 0.2, 0.3, 0.25, 0.11, 0.03, 0.01])
_LEVEL_VARIANCE, _USUAL_VARIANCE = 1.0, 0.5
# How many features, and how many of their pairs, are expected to matter before there is any data.
_USEFUL = (1.0, 0.5)
_MOST_LIKELY, _LIKELY_IF_ELSEWHERE = 0.4, 0.4
_HEREDITY, _FEW = 0.6, 6
_DENSE = 0.9 * special.softmax(-1.2 * np.abs(np.arange(len(GRID)) - np.arange(2, len(GRID))[:, None]), axis=1)
_DENSE[:, 0] += 0.1
_DENSE_ODDS = np.array([0.05, 0.05, 0.02, 0.005, 0.001, 0.0002])


def log_evidence(shifts: Floats, precisions: Floats) -> Floats:
    """[..., grid] ln of the Bayes factor against 0, for a likelihood of exp(shift θ - precision θ² / 2)."""
    widened = precisions[..., None] * GRID + 1
    return np.asarray((shifts[..., None] ** 2 * GRID / widened - np.log(widened)) / 2)


def prior_chances(orders: Floats, features: int, of_parents: Floats) -> Floats:
    """[family] That it matters at all. It is likelier where its features do alone (Chipman, 1996)."""
    pairs = max(features * (features + 1) / 2, 1)
    chances = np.where(orders == 1, _USEFUL[0] / max(features, 1), _USEFUL[1] / pairs ** (orders / 2))
    inherited = (
        (orders > 1) * of_parents * _HEREDITY / (max(features, _FEW) / _FEW) / (orders - 1).clip(1) ** 2
    )
    return np.asarray(np.where(orders, np.maximum(np.minimum(chances, _MOST_LIKELY), inherited), 1))


def family_variances(evidence: Floats, orders: Floats, chances: Floats) -> tuple[Floats, Floats]:
    """[kind, family] variances, and chances of mattering, from [kind, family, grid] log evidence."""
    chances = chances[:, None]
    slabs = np.where(orders[:, None], SLAB, _INTERCEPT_SLAB)
    priors = np.hstack([1 - chances, chances * slabs]) * np.ones_like(evidence)
    likelihoods = special.softmax(evidence, axis=2) + 1e-200
    posteriors = _normalised(priors * likelihoods)
    # What moves all arms' rates, or one kind's, is likelier to tell other arms apart too.
    found = 1 - posteriors[..., 0]
    elsewhere = (found.sum(axis=0) - found - (len(found) - 1) * chances[:, 0]).clip(0, 1)
    raised = np.maximum(chances, _LIKELY_IF_ELSEWHERE * elsewhere[..., None])
    # And by nearly as much, where that is more than the slab expects.
    large = posteriors[..., 2:] * (GRID[2:] > _USUAL_VARIANCE) * (orders > 0)[:, None]
    large = np.pad(large.sum(axis=0) - large, ((0, 0), (0, 0), (0, 1))) * elsewhere[..., None]
    priors = np.concatenate([1 - raised, raised * _normalised(slabs + large)], axis=2)
    posteriors = _normalised(priors * likelihoods)
    if np.count_nonzero(is_alone := orders == 1) > 1:
        # Either few features matter, or most do and by about as much. [hypothesis, kind, family, grid]
        own = priors[:, is_alone]
        joint = (
            np.concatenate([own[None], _DENSE[:, None, None] * np.ones_like(own)]) * likelihoods[:, is_alone]
        )
        odds = np.log(joint.sum(axis=3)).sum(axis=2) + np.log(np.append(1, _DENSE_ODDS))[:, None]
        posteriors[:, is_alone] = np.einsum("hk,hkfg->kfg", special.softmax(odds, axis=0), _normalised(joint))
    variances = posteriors @ GRID
    variances[COMMON, orders == 0] = _LEVEL_VARIANCE
    return variances, 1 - posteriors[..., 0]


def family_evidence(design: Design, posterior: Posterior, variances: Floats, families: Ints) -> Floats:
    """[kind, family, grid] From each coefficient's posterior with its prior divided out."""
    priors = 1 / design.spread(variances)
    precisions = np.append(
        1 / np.einsum("gii->gi", posterior.covariances), design.split(posterior.information + priors)[1]
    )
    evidence = log_evidence(posterior.coefficients * precisions, (precisions - priors).clip(0))
    count = int(families.max()) + 1
    cells = design.spread(np.arange(len(variances))[:, None] * count + families).astype(np.int64)
    sums = [np.bincount(cells, each, len(variances) * count) for each in evidence.T]
    return np.array(sums, np.float64).T.reshape(len(variances), count, -1)


def _normalised(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
