"""How a published model ranks its arms for a batch of contexts."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bandit_worker.core.limits import MAX_POSITION
from bandit_worker.decision.effects import Effects, Memberships
from bandit_worker.decision.encoding import Encoder, Floats
from bandit_worker.decision.propensities import Rankings, greedy_shares, thompson_shares
from bandit_worker.messages.model import ContextModel

DRAWS = 128
TIE_BREAK = 1e-9
_LONGEST_SELECTION_SORT = 40

Columns = NDArray[np.intp] | None
"""None is the first ones, in order."""
Ranker = Callable[[Floats, Floats, Floats, int], Rankings]


def top_arms(scores: Floats, length: int) -> Rankings:
    """From finite [context, ranking, arm] scores, which it overwrites. Ties go to the earlier arm."""
    if length == 1:
        return np.asarray(scores.argmax(axis=2)[None])
    if length > _LONGEST_SELECTION_SORT:
        return np.argsort(-scores, kind="stable")[..., :length].transpose(2, 0, 1)
    rows = scores.reshape(-1, scores.shape[2])
    top, starts = np.empty((length, len(rows)), np.intp), np.arange(0, rows.size, rows.shape[1])
    for best in top:
        rows.put(starts + rows.argmax(axis=1, out=best), -np.inf)
    return top.reshape(length, *scores.shape[:2])


def rank_draws(means: Floats, stds: Floats, noise: Floats, length: int) -> Rankings:
    """By mean + std × noise, from [context, arm] moments and [draw, arm] noise."""
    scores = stds[:, None] * noise
    scores += means[:, None]
    return top_arms(scores, length)


def tie_breaking_stds(means: Floats) -> Floats:
    """[context, 1] Noise this small shuffles equal scores, and leaves the order of the others."""
    return np.asarray(TIE_BREAK * np.abs(means).max(axis=1, keepdims=True, initial=1e-100))


def regression_moments(coefficients: Floats, factors: Floats) -> Callable[[Floats], tuple[Floats, Floats]]:
    """From vectors to the [context, arm] means and standard deviations, for [arm] posteriors N(θ, L Lᵀ)."""
    arms, size = coefficients.shape
    coefficients, factors = coefficients.T.copy(), factors.transpose(1, 0, 2).reshape(size, arms * size)

    def moments(vectors: Floats) -> tuple[Floats, Floats]:
        roots = (vectors @ factors).reshape(len(vectors), arms, size)
        return vectors @ coefficients, np.sqrt(np.vecdot(roots, roots))

    return moments


class Scorer:
    """With a posterior mean m and deviation s, an arm scores m + α s under UCB (Li et al. 2010), and a draw
    from N(m + `optimism` s, α² s²) under Thompson sampling (Agrawal and Goyal 2013).
    """

    def __init__(self, model: ContextModel, seed: int, listed: Sequence[str] = ()) -> None:
        """A model that scores any arm is told which are `listed`."""
        self.encoder = Encoder(model.features, model.intercept)
        self.effects = effects = Effects(model) if model.effects else None
        self.arms = listed if effects else [arm.arm for arm in model.arms]
        size, arms = self.encoder.size, len(self.arms)
        self._posterior: Callable[[Floats], tuple[Floats, Floats]]
        if effects:
            self._posterior = partial(effects.moments, arms=effects.of_arms(listed))
        else:
            factors = np.zeros((arms, size, size))
            factors[:, *np.tril_indices(size)] = [arm.factor for arm in model.arms]
            coefficients = np.array([arm.coefficients for arm in model.arms]).reshape(arms, size)
            self._posterior = regression_moments(coefficients, factors)
        is_ucb = model.rule == "ucb"
        self._optimism, self._spread = (
            (model.exploration, 0.0) if is_ucb else (model.optimism, model.exploration)
        )
        self.is_greedy = not self._spread
        # A fixed table of draws makes an arm's share of the wins its exact probability of being chosen.
        self.noise = np.random.default_rng(seed).standard_normal(
            (DRAWS, max(arms, MAX_POSITION if effects else 0))
        )

    def moments(self, vectors: Floats, arms: Memberships | None = None) -> tuple[Floats, Floats]:
        """[context, arm] The mean and the standard deviation of each score. By default, of its own `arms`."""
        means, stds = (
            self.effects.moments(vectors, arms) if self.effects and arms else self._posterior(vectors)
        )
        return means + self._optimism * stds if self._optimism else means, self._spread * stds

    def shares(self, means: Floats, stds: Floats, arms: Columns, rank: Ranker) -> Floats:
        """[context, arm] The probability of ranking first. The moments are those of `arms`."""
        if self.is_greedy:
            return greedy_shares(means)
        return thompson_shares(rank(means, stds, self._noise_of(arms, means), 1)[0], means, stds)

    def rankings(self, means: Floats, stds: Floats, arms: Columns, rank: Ranker, length: int) -> Rankings:
        return rank(means, np.maximum(stds, tie_breaking_stds(means)), self._noise_of(arms, means), length)

    def mean_shares(self, means: Floats, stds: Floats) -> Floats:
        """[arm] The mean of `shares` over `DRAWS` contexts. One draw for each is enough for that."""
        if self.is_greedy:
            return np.asarray(greedy_shares(means).mean(axis=0))
        winners = (means + stds * self.noise).argmax(axis=1)
        return np.asarray(thompson_shares(winners[None], means.sum(axis=0)[None], stds.sum(axis=0)[None])[0])

    def _noise_of(self, arms: Columns, means: Floats) -> Floats:
        return self.noise[:, : means.shape[1]] if arms is None else self.noise.take(arms, axis=1)
