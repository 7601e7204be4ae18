"""Draws an arm or a slate, and knows the exact probability of each arm at each position."""

import random
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bandit_worker.decision.encoding import Floats
from bandit_worker.decision.propensities import Rankings, mix_uniform, slate_marginals
from bandit_worker.decision.scoring import top_arms


class Slate(NamedTuple):
    arms: list[str]
    propensities: list[float]
    is_holdout: bool
    among: list[str]
    """The arms that it was drawn from."""


class ActionDistribution:
    """With probability `uniform` the slate is uniformly random, and with `holdout` of that it is marked.

    Otherwise the first arm is drawn from `shares`, and the others follow one of a fixed set of equally
    likely rankings. Since the set is fixed, the probabilities are sums, and not estimates.
    """

    def __init__(
        self, arms: list[str], shares: Floats, rank: Callable[[int], Rankings], uniform: float, holdout: float
    ) -> None:
        """`shares` is [context, arm]. `rank` gives that many places, and is called only for a slate."""
        self.arms, self._shares, self._rank = arms, shares, rank
        self._uniform, self._holdout = uniform, holdout
        self._cumulative = np.add.accumulate(shares[0]).data
        self.weights: list[float] | None = None
        """The published ones, where they apply: they differ from the mixture only by rounding."""
        self._slates: dict[int, tuple[Rankings, Floats]] = {}

    def draw(self, length: int, u: float, v: float) -> Slate:
        """For the first context, by inverse transform sampling. `u` and `v` are uniform in [0, 1)."""
        count, uniform, total = len(self.arms), self._uniform, self._cumulative[-1]
        if u < uniform:
            first = int(v * count)
        else:
            first = bisect_right(self._cumulative, min((u - uniform) / (1 - uniform), 1 - 1e-15) * total)
        mixture = mix_uniform(self._shares.item(first), uniform, count)
        weight = self.weights[first] if self.weights else min(mixture, 1.0)
        if length == 1:
            return Slate([self.arms[first]], [weight], u < self._holdout, self.arms)

        if length not in self._slates:
            rankings = self._rank(length)
            later = mix_uniform(slate_marginals(self._shares, rankings, np.s_[:, 0]), uniform, count)
            self._slates[length] = rankings[:, 0].T, np.minimum(np.maximum(later, 1e-300), 1)
        rankings, later = self._slates[length]
        if u < uniform:
            order = random.Random(v).sample(range(count), length)
        else:
            order = rankings[int(v * len(rankings))].tolist()
        rest = [arm for arm in order if arm != first][: length - 1]
        propensities = [weight, *map(later.item, range(length - 1), rest)]
        return Slate([self.arms[arm] for arm in (first, *rest)], propensities, u < self._holdout, self.arms)

    def propensities(self, positions: NDArray[np.intp]) -> Floats:
        """[row, arm] What `draw` logs at each row's position, from 0. Rows are contexts, or share one."""
        if len(self._shares) > 1:
            return self._propensities(positions, np.arange(len(positions)))
        every = np.arange(positions.max() + 1)
        return self._propensities(every, 0 * every).take(positions, axis=0)

    def _propensities(self, positions: NDArray[np.intp], contexts: NDArray[np.intp]) -> Floats:
        shares, is_later = self._shares[contexts], positions > 0
        if is_later.any():
            which = positions[is_later] - 1, contexts[is_later]
            shares[is_later] = slate_marginals(self._shares, self._rank(int(positions.max()) + 1), which)
        mixture = mix_uniform(shares, self._uniform, len(self.arms))
        if self.weights:
            mixture[~is_later] = self.weights
        return mixture

    def with_new_arms(self, arms: list[str], of_even_share: float, seed: int) -> "ActionDistribution":
        """Each gets that much of an even share of the first position, and a random place in each ranking."""
        count = len(self.arms)
        share = of_even_share / (count + len(arms))
        shares = np.full((len(self._shares), count + len(arms)), share)
        shares[:, :count] = self._shares * (1 - share * len(arms))

        def rank(length: int) -> Rankings:
            known = self._rank(min(length, count))
            places, contexts, size = known.shape
            lowest = -1 if of_even_share else -1 - count  # with no share, they come last
            scores = np.random.default_rng(seed).uniform(lowest, lowest + count + 1, (size, len(arms)))
            scores = np.hstack([np.tile(count - 1 - np.arange(places), (size, 1)), scores])
            new = np.broadcast_to(count + np.arange(len(arms))[:, None, None], (len(arms), contexts, size))
            return np.take_along_axis(np.concatenate([known, new]), top_arms(scores[None], length), axis=0)

        return ActionDistribution(self.arms + arms, shares, rank, self._uniform, self._holdout)
