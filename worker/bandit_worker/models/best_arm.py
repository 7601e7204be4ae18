"""The probability that each arm is the best, by quadrature, so that it is repeatable.

G, the product of the arms' distribution functions, is the distribution of the maximum. The range is
cut until no cell holds much of G, and each cell's share goes to the arms in proportion to the growth
of their log distribution functions across it. The result sums to 1, and equal arms get equal shares.
"""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.models.posteriors import Posterior

_TAIL = 1e-7
_CELLS = 48
_FIRST_POINTS = 25
_MOST_CUTS = 8
_MOST_ROUNDS = 40


class Race(NamedTuple):
    p_best: Floats
    leader: int
    """The arm with the highest mean."""
    expected_loss: float
    """The expected maximum, less the leader's mean."""


def race(posterior: Posterior) -> Race:
    leader = int(posterior.mean().argmax())
    if len(posterior) == 1:
        return Race(np.ones(1), leader, 0.0)
    distinct, which = posterior.distinct()
    # With many arms, the maximum lies in the far tail of each.
    tops, bottoms = distinct.quantile(1 - _TAIL / len(posterior)), distinct.quantile(_TAIL)
    low = bottoms.max()
    is_contender = tops >= low
    is_contender[which[leader]] = True
    contenders = np.flatnonzero(is_contender)
    copies = np.bincount(which)[contenders]
    # Below `low` some arm is surely better than the leader, which adds to the loss though not to G.
    first_points = np.append(
        np.linspace(bottoms[which[leader]], low, _FIRST_POINTS // 2),
        np.linspace(low, tops.max(), _FIRST_POINTS),
    )
    points, log_cdfs = _grid(distinct.take(contenders), copies, np.unique(first_points))

    maximum, growth = np.exp(log_cdfs @ copies), np.diff(log_cdfs, axis=0).clip(0)
    chances = np.zeros(len(distinct))
    chances[contenders] = (np.diff(maximum).clip(0) / np.maximum(growth @ copies, 1e-300)) @ growth + 1e-300
    loss = np.trapezoid(np.exp(log_cdfs[:, contenders.searchsorted(which[leader])]) - maximum, points)
    return Race(chances[which] / chances[which].sum(), leader, max(float(loss), 0.0))


def _grid(posterior: Posterior, copies: Ints, new: Floats) -> tuple[Floats, Floats]:
    """Points that cut G into small cells, and the arms' log distribution functions there."""
    points, log_cdfs = np.empty(0), np.empty((0, len(posterior)))
    for _ in range(_MOST_ROUNDS):
        points, order = np.unique(np.concatenate([points, new]), return_index=True)
        log_cdfs = np.concatenate([log_cdfs, np.log(np.maximum(posterior.cdf(new), 1e-300))])[order]
        cuts = np.minimum((np.diff(np.exp(log_cdfs @ copies)) * _CELLS).astype(int), _MOST_CUTS).clip(0)
        if not cuts.any():
            break
        cell = np.repeat(np.arange(len(cuts)), cuts)
        step = np.arange(len(cell)) - (np.cumsum(cuts) - cuts)[cell] + 1
        new = points[cell] + np.diff(points)[cell] * step / (cuts[cell] + 1)
    return points, log_cdfs
