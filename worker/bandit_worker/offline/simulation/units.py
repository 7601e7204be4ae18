"""Units that come back. Within its window a unit's visit changes nothing; after it, it opens a new one."""

from dataclasses import replace

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.offline.simulation.world import World


def _closed_before(world: World) -> Ints:
    """[step] How many of the first steps have had their windows close by the time that its visitors come."""
    middles_s = (world.times_s[:-1] + world.times_s[1:]) / 2
    return middles_s.searchsorted(middles_s - world.window_s)


def with_returning_units(world: World, share: float) -> World:
    """That share of the visits is by a unit that has come before, with all such units equally likely.

    Of n units, r such visits bring back each with the probability 1 - exp(-r / n).
    """
    new = np.diff(np.round((1 - share) * world.visitors.cumsum()), prepend=0).astype(np.int64)
    chances = -np.expm1(-(world.visitors - new) / new.cumsum().clip(1))
    returning = np.zeros_like(new)
    for step, closed in enumerate(_closed_before(world).tolist()):
        resting = new[:closed].sum() + returning[:closed].sum() - returning.sum()
        returning[step] = round(resting * chances[step])
    return replace(world, visitors=new + returning, returning=returning)


class ReturningUnits:
    """Knows the arms of the units whose windows have closed."""

    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self._world, self._rng, self._closed = world, rng, _closed_before(world)
        self._opened = np.zeros(world.means.shape, np.int64)
        self._returned = np.zeros(len(world.arms), np.int64)

    def kept(self, step: int, weights: Floats) -> Ints:
        """[arm] Those that come back in this step. One whose arm is no longer served draws again."""
        assert self._world.returning is not None
        resting = (self._opened[: self._closed[step]].sum(axis=0) - self._returned).clip(0)
        if not resting.any():
            return np.zeros_like(self._returned)
        coming = self._rng.multinomial(self._world.returning[step], resting / resting.sum())
        self._returned += coming
        return np.asarray(coming * (weights > 0))

    def note(self, step: int, shown: Ints) -> None:
        self._opened[step] = shown
