"""Bayesian linear and logistic regression for each arm (Li et al. 2010; Chapelle and Li 2011).

With b(s) = s²/2 or ln(1 + eˢ), the negative log-likelihood is Σ b(xᵀθ) - Σ r xᵀθ. The first sum is over
impressions and needs no label, so an impression can count in part while its click may still come. It is kept
as a quadratic, θᵀAθ/2 + gᵀθ: exactly for the linear model, and by Laplace's approximation for the logistic.
Under a prior N(μ, Λ⁻¹), the posterior has covariance C = (A + Λ)⁻¹ and mean C(Σ r x - g + Λμ).
"""

import math
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, inlined, kernel

_LOGIT_LIMIT = 15.0
# Prior standard deviations, in `RewardScale.unit`: of an arm's intercept and its other coefficients about
# the arms' common ones, and of those. The hyperprior on the first two is worth two arms.
_INTERCEPT_DEVIATION, _FEATURE_DEVIATION, _COMMON_DEVIATION = 0.4, 0.3, 1.5
_HYPERPRIOR_ARMS = 2.0
_DAMPING, _DAMPED_LOGIT_LIMIT = 0.02, 8.0


class Quadratic(NamedTuple):
    precision: Floats
    """[arm, entry, entry]"""
    gradient: Floats
    """[arm, entry]"""


class RewardScale(NamedTuple):
    """The usual score, the unit of the priors' deviations, and the variance of one reward."""

    level: float
    unit: float
    noise: float


class RegressionPosterior(NamedTuple):
    coefficients: Floats
    covariances: Floats
    prior_variances: Floats
    """[entry] Of an arm's coefficient about the common one."""


def predict(scores: Floats, is_logistic: bool) -> Floats:
    return 1 / (1 + np.exp(-scores.clip(-_LOGIT_LIMIT, _LOGIT_LIMIT))) if is_logistic else scores


def expand(
    vectors: Floats,
    arms: Ints,
    exposure: Floats,
    at: Floats,
    is_logistic: bool,
    pending: Floats | None = None,
) -> Quadratic:
    """The impressions' part of the negative log-likelihood, about the coefficients `at`.

    Near a rate p of 1 the logistic weight p(1 - p) vanishes, and clicks that are a little early or late would
    throw the fit anywhere. So a sum that is kept is damped by each row's `pending` share of clicks.
    """
    quadratic = Quadratic(np.zeros((*at.shape, at.shape[1])), np.zeros(at.shape))
    arms, weights = np.ascontiguousarray(arms), exposure.copy()
    if is_logistic:
        damping = np.zeros(len(arms)) if pending is None else _DAMPING * pending
        _linearise(vectors, arms, np.ascontiguousarray(at), damping, weights, quadratic.gradient)
    sums_of_squares(vectors, arms, weights, quadratic.precision, np.arange(len(arms)))
    return quadratic


def sums_of_squares(vectors: Floats, arms: Ints, weights: Floats, sums: Floats, rows: Ints) -> None:
    """Adds w x xᵀ to its arm's sum, for each of these rows."""
    order = rows[np.argsort(arms[rows].astype(np.min_scalar_type(len(sums))), kind="stable")]
    _add_squares(vectors, np.ascontiguousarray(arms), order, np.ascontiguousarray(weights), sums)


def miss_weights(vectors: Floats, arms: Ints, at: Floats, shares: Floats) -> Floats:
    """F(1 - p) / (1 - Fp): how much of a miss an unclicked impression is, when a share F of clicks is in.

    With these weights the logistic gradient is that of the censored likelihood (Chapelle, 2014).
    """
    scores, shares = np.empty(len(vectors)), shares.clip(max=1)
    _fill_scores(vectors, np.ascontiguousarray(arms), np.ascontiguousarray(at), scores)
    rates = predict(scores, is_logistic=True)
    return np.asarray(shares * (1 - rates) / (1 - shares * rates))


def square_roots(covariances: Floats) -> Floats:
    """[arm] Cholesky factors, also of a covariance that rounding has made singular."""
    rounding = 1e-14 * np.einsum("aii->a", covariances)[:, None, None] * np.eye(covariances.shape[1])
    return np.asarray(np.linalg.cholesky(covariances + rounding), np.float64)


def ridge(quadratic: Quadratic, rewards: Floats, strength: float) -> RegressionPosterior:
    """Ridge regression: μ = 0 and Λ = `strength` × I."""
    size = rewards.shape[1]
    means, covariances = _solve(quadratic.precision + strength * np.eye(size), rewards - quadratic.gradient)
    return RegressionPosterior(means, covariances, np.full(size, 1 / strength))


def initial_variances(size: int, scale: RewardScale) -> Floats:
    intercept, feature = (scale.unit * _INTERCEPT_DEVIATION) ** 2, (scale.unit * _FEATURE_DEVIATION) ** 2
    return np.array([intercept] + [feature] * (size - 1))


def hierarchical(
    quadratic: Quadratic, rewards: Floats, scale: RewardScale, variances: Floats
) -> RegressionPosterior:
    """Partial pooling: each arm's θ ~ N(μ, diag(`variances`)), and μ is at its posterior mean.

    The variances take one step of empirical Bayes, to Σ(θ - μ)² over the effective number of parameters
    (MacKay, 1992), with the hyperprior's arms added to both.
    """
    size, prior_precision, identity = len(variances), 1 / variances, np.eye(len(variances))
    own, covariances = _solve(
        quadratic.precision / scale.noise + identity * prior_precision,
        (rewards - quadratic.gradient) / scale.noise,
    )
    shrinkage = covariances * prior_precision  # how far each arm follows μ

    hyperprior = 1 / (_COMMON_DEVIATION * scale.unit) ** 2
    common = np.linalg.solve(
        prior_precision[:, None] * (len(own) * identity - shrinkage.sum(axis=0)) + hyperprior * identity,
        prior_precision * own.sum(axis=0) + hyperprior * scale.level * identity[0],
    )
    coefficients = own + shrinkage @ common

    effective = (1 - np.einsum("aii->ai", shrinkage)).sum(axis=0) * (1 - 1 / len(own))
    squares = _HYPERPRIOR_ARMS * initial_variances(size, scale) + ((coefficients - common) ** 2).sum(axis=0)
    return RegressionPosterior(coefficients, covariances, squares / (_HYPERPRIOR_ARMS + effective))


def _solve(precisions: Floats, targets: Floats) -> tuple[Floats, Floats]:
    covariances = np.asarray(np.linalg.inv(precisions), np.float64)
    return np.einsum("aij,aj->ai", covariances, targets), covariances


@inlined
def _score(vector: Floats, coefficients: Floats) -> float:
    score = 0.0
    for entry in range(len(vector)):
        score += vector[entry] * coefficients[entry]
    return score


@kernel
def _fill_scores(vectors: Floats, arms: Ints, at: Floats, scores: Floats) -> None:
    for row in range(len(vectors)):
        scores[row] = _score(vectors[row], at[arms[row]])


@kernel
def _linearise(
    vectors: Floats, arms: Ints, at: Floats, damping: Floats, weights: Floats, gradient: Floats
) -> None:
    """Sums g, and scales each row's weight by p(1 - p)."""
    for row in range(len(vectors)):
        vector, sums = vectors[row], gradient[arms[row]]
        score = _score(vector, at[arms[row]])
        rate = 1 / (1 + math.exp(-min(max(score, -_LOGIT_LIMIT), _LOGIT_LIMIT)))
        variance = rate * max(1 - rate, damping[row])
        if damping[row] > 1 - rate:  # or it would hold on to a score that early clicks drove up
            score = min(score, _DAMPED_LOGIT_LIMIT)
        residual = weights[row] * (rate - variance * score)
        for entry in range(len(vector)):
            sums[entry] += residual * vector[entry]
        weights[row] *= variance


@inlined
def _next_row(
    vectors: Floats, arms: Ints, order: Ints, weights: Floats, at: int, arm: int
) -> tuple[Floats, float, int]:
    """The row at `at` in the order, its weight and the next place; with no weight if the arm has no more."""
    if at < len(order) and arms[order[at]] == arm:
        return vectors[order[at]], weights[order[at]], at + 1
    return vectors[order[at - 1]], 0.0, at


@kernel
def _add_squares(vectors: Floats, arms: Ints, order: Ints, weights: Floats, precision: Floats) -> None:
    """Four rows of an arm at a time, since storing the sums is the slow part."""
    at, size = 0, vectors.shape[1]
    while at < len(order):
        arm = arms[order[at]]
        a, a_weight, at = _next_row(vectors, arms, order, weights, at, arm)
        b, b_weight, at = _next_row(vectors, arms, order, weights, at, arm)
        c, c_weight, at = _next_row(vectors, arms, order, weights, at, arm)
        d, d_weight, at = _next_row(vectors, arms, order, weights, at, arm)
        for entry in range(size):
            p, q, r, s = a_weight * a[entry], b_weight * b[entry], c_weight * c[entry], d_weight * d[entry]
            if p or q or r or s:
                line = precision[arm, entry]
                for other in range(entry + 1):
                    line[other] += p * a[other] + q * b[other] + r * c[other] + s * d[other]
    for arm in range(len(precision)):
        for entry in range(size):
            for other in range(entry):
                precision[arm, other, entry] = precision[arm, entry, other]
