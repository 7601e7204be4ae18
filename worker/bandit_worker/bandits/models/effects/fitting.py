"""The posterior's mode by Newton's method, and its covariance within each group (Laplace).

Groups overlap, so each step is solved by conjugate gradients, with those covariances as the preconditioner.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from bandit_worker.bandits.models.effects.design import COMMON, Design
from bandit_worker.bandits.models.regression import predict
from bandit_worker.columns.kernel import Floats

_MOST_STEPS, _MOST_ITERATIONS, _TOLERANCE = 8, 25, 0.02
_CLOSE_ENOUGH = 0.02  # in log density, for each root of the number of coefficients


class Outcomes(NamedTuple):
    """[row]"""

    rewards: Floats
    """For one impression. Amounts are in the unit of the priors."""
    weights: Floats
    shares: Floats
    """Of the reward, how much could have come by now, at its position."""
    offsets: Floats
    """The part of the score that is not fitted."""
    is_logistic: bool

    def loss(self, scores: Floats) -> float:
        """The negative log-likelihood. The logistic one is censored (Chapelle, 2014)."""
        means = predict(scores + self.offsets, self.is_logistic)
        if self.is_logistic:
            likelihoods = self.rewards * np.log(means) + (1 - self.rewards) * np.log1p(-self.shares * means)
            return -float(self.weights @ likelihoods)
        return float(self.weights @ (means * (self.shares * means / 2 - self.rewards)))

    def derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        """Each row's residual, and its Fisher information."""
        means = predict(scores + self.offsets, self.is_logistic)
        seen, weights = self.shares * means, self.weights
        if not self.is_logistic:
            return weights * (self.rewards - seen), weights * self.shares
        weights = weights * (1 - means) / (1 - seen)
        return weights * (self.rewards - seen), weights * seen * (1 - means)


class Posterior(NamedTuple):
    coefficients: Floats
    covariances: Floats
    """[wide group, term, term] With all other groups held."""
    information: Floats
    """[coefficient] From the data, with all other coefficients held."""
    scores: Floats
    """[row]"""


def fit(design: Design, outcomes: Outcomes, variances: Floats, start: Floats) -> Posterior:
    """Under independent priors about 0, with [kind, term] `variances`."""
    priors, coefficients = 1 / design.spread(variances), start
    scores, covariances = design.scores(start), None
    loss = outcomes.loss(scores) + priors @ start**2 / 2
    for _ in range(_MOST_STEPS):
        residuals, weights = outcomes.derivatives(scores)
        if covariances is None:
            covariances, information = _covariances(design, weights, priors)
            preconditioner = _Preconditioner(design, covariances, information, priors)
        gradient = design.sums(residuals) - priors * coefficients
        shape = (design.size, design.size)
        hessian = LinearOperator(shape, lambda d, w=weights: design.curved(w, d) + priors * d, dtype=float)
        inverse = LinearOperator(shape, preconditioner.apply, dtype=float)
        step = cg(hessian, gradient, rtol=_TOLERANCE, maxiter=_MOST_ITERATIONS, M=inverse)[0]
        moves, before = design.scores(step), loss
        for length in 0.5 ** np.arange(12):
            tried = coefficients + length * step
            if (found := outcomes.loss(scores + length * moves) + priors @ tried**2 / 2) <= loss:
                coefficients, scores, loss = tried, scores + length * moves, found
                break
        if before - loss < _CLOSE_ENOUGH * design.size**0.5 + 0.5:
            break
        if outcomes.is_logistic and weights @ (length * moves) ** 2 > 0.05 * weights.sum():
            covariances = None  # the rates have moved too far for them
    if covariances is None:
        covariances, information = _covariances(design, outcomes.derivatives(scores)[1], priors)
    return Posterior(coefficients, covariances, information, scores)


def _covariances(design: Design, weights: Floats, priors: Floats) -> tuple[Floats, Floats]:
    blocks, narrow = design.blocks(weights)
    diagonals = np.einsum("gii->gi", blocks)
    information = np.append(diagonals, narrow)
    diagonals += design.split(priors)[0]
    return np.asarray(np.linalg.inv(blocks), np.float64), information


class _Preconditioner:
    """Adding to the common group what is taken from all of one kind changes few scores, so the blocks alone
    would take very short steps that way. Those directions get a step of their own.
    """

    def __init__(self, design: Design, covariances: Floats, information: Floats, priors: Floats) -> None:
        self._design, self._covariances = design, covariances
        self._narrow = 1 / design.split(information + priors)[1]
        # The kinds whose loadings sum to about 1 on each row.
        count = int(design.kinds.max()) + 1
        totals = np.bincount(design.kinds[design.groups[:256]].ravel(), design.loadings[:256].ravel(), count)
        is_swept = (totals > 0.7 * totals[COMMON]) & (np.arange(count) != COMMON)
        self._cells = design.spread(np.arange(count * design.terms).reshape(count, -1)).astype(np.int64)
        prior, data = (self._by_kind(each) for each in (priors, information))
        self._steps = is_swept[:, None] / (prior[COMMON] + prior + np.abs(data[COMMON] - data) * design.terms)

    def apply(self, residual: Floats) -> Floats:
        wide, narrow = self._design.split(residual)
        sums = self._by_kind(residual)
        moves = (sums - sums[COMMON]) * self._steps
        moves[COMMON] = -moves.sum(axis=0)
        solved = np.append(self._covariances @ wide[..., None], self._narrow * narrow)
        return np.asarray(solved + moves.take(self._cells))

    def _by_kind(self, flat: Floats) -> Floats:
        size = (int(self._design.kinds.max()) + 1) * self._design.terms
        return np.bincount(self._cells, flat, size).reshape(-1, self._design.terms).astype(np.float64)
