"""Winsorises counts and amounts, so that no single reward decides an experiment.

The history keeps them by size, and the cap is applied each time that it is read. So a cap can follow the
data or the config, and the order in which rewards came does not matter.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.pipeline.formats.snapshot import REWARD_SUMS, SQUARE_SUMS, HistoryState

# No reward may make up over a third of the sum of squares, so a new size counts in full the third time.
_REPEATS = 3
_HANDFUL, _GAP = 20, 4.0  # units, and how many times the next reward theirs are
_PRIOR_REWARDS = 32  # of the usual size, so that an arm with few has a cap well above that


class Capped(NamedTuple):
    history: HistoryState
    """With the amounts in its sums."""
    caps: Floats
    """[arm] Where an impression's reward is winsorised, either way. Infinite if there is no cap."""
    discounted: Floats
    """[arm] The reward that was cut off."""


def apply_cap(
    history: HistoryState, cap: float | Literal["auto", "none"], is_by_unit: bool = False
) -> Capped:
    rows, arms = history.amounts, history.sums.shape[1]
    if not len(rows):
        return Capped(history, np.full(arms, math.inf if isinstance(cap, str) else cap), np.zeros(arms))
    counts, columns = rows["impressions"], rows["arm"] % (arms + 1)  # dropped arms share a last column
    overall, caps = _automatic_caps(rows[counts > 0], columns[counts > 0], arms + 1, is_by_unit)
    if cap != "auto":
        caps[:] = math.inf if isinstance(cap, str) else cap
    means, limits = rows["reward"] / counts, caps[columns]
    capped, is_over = means.clip(-limits, limits), np.abs(means) > limits
    values = np.zeros((len(rows), 3))
    values[:, REWARD_SUMS] = np.where(is_over, capped * counts, rows["reward"])
    values[:, SQUARE_SUMS] = np.where(is_over, capped**2 * counts, rows["square"])

    sums = np.concatenate([history.sums, history.dropped[:, None]], axis=1)
    holdout, positions, arrivals = history.holdout.copy(), history.positions.copy(), history.arrivals.copy()
    np.add.at(sums, (rows["epoch"], columns), values)
    np.add.at(holdout, rows["epoch"], values * rows["is_holdout"][:, None])
    lower = (rows["position"] > 0) & (columns < arms)
    places = (rows["epoch"][lower], columns[lower], rows["position"][lower] - 1)
    np.add.at(positions[..., REWARD_SUMS], places, values[lower, REWARD_SUMS])
    # Delays are not kept by size. But within the cap, all squares together come to this at most.
    roots, most = np.sqrt(arrivals["square"]), math.sqrt(_REPEATS) * overall
    arrivals["reward"] = (arrivals["reward"] - (roots - most).clip(0)).clip(0)
    arrivals["square"] = np.minimum(roots, most) ** 2
    whole = replace(
        history,
        sums=np.ascontiguousarray(sums[:, :arms]),
        dropped=sums[:, arms],
        holdout=holdout,
        positions=positions,
        arrivals=arrivals,
        amounts=rows[:0],
    )
    discounted = np.bincount(columns, rows["reward"] - values[:, REWARD_SUMS], arms + 1)
    return Capped(whole, caps[:arms], discounted[:arms].astype(np.float64))


def common_cap(sizes: Table, cap: float | Literal["auto", "none"], is_by_unit: bool) -> float:
    """One for all arms, from the rewards in each class of size."""
    if cap == "none" or not len(sizes):
        return math.inf
    if cap != "auto":
        return cap
    counts, rewards = (sizes[field][sizes["count"] > 0] for field in ("count", "reward"))
    squares = (rewards / counts) ** 2
    return math.sqrt(_overall_squared_cap(squares, counts, _handful(squares, counts, is_by_unit)))


def _handful(squares: Floats, counts: Ints, is_by_unit: bool) -> Ints:
    """The counts of the few units, if any, that have earned far more than all the others.

    They must not raise the cap for one another. By impression, such units are discounted instead.
    """
    handful = np.zeros_like(counts)
    if is_by_unit:
        order = (-squares).argsort()
        is_few = counts[order].cumsum() <= min(_HANDFUL, counts.sum() / 2)
        if len(gaps := np.flatnonzero(is_few[:-1] & (squares[order[:-1]] > _GAP**2 * squares[order[1:]]))):
            handful[order[: gaps[-1] + 1]] = counts[order[: gaps[-1] + 1]]
    return handful


def _overall_squared_cap(squares: Floats, counts: Ints, handful: Ints) -> float:
    if not squares.any():
        return math.inf
    order = squares.argsort()
    median = squares[order[counts[order].cumsum().searchsorted(counts.sum() / 2)]]
    return float(_squared_caps(squares, counts, handful, np.zeros_like(counts), np.array([median]))[0])


def _automatic_caps(rows: Table, columns: Ints, arms: int, is_by_unit: bool) -> tuple[float, Floats]:
    """That of all arms together, and each arm's. An arm with little traffic has a lower one."""
    counts = rows["impressions"]
    squares = (rows["reward"] / counts) ** 2
    handful = _handful(squares, counts, is_by_unit)
    if (overall := _overall_squared_cap(squares, counts, handful)) == math.inf:
        return math.inf, np.full(arms, math.inf)
    usual = np.average(np.minimum(squares, overall), weights=counts)
    caps = _squared_caps(squares, counts, handful, columns, np.full(arms, usual))
    return math.sqrt(overall), np.sqrt(np.minimum(caps, overall))


def _squared_caps(squares: Floats, counts: Ints, handful: Ints, groups: Ints, usual: Floats) -> Floats:
    """Solves Σ min(x², c²) = 3 c² for each group, as in tuning-free Huber estimation (Wang et al., 2021).

    The cap grows with the square root of the number of rewards, so its bias fades as the noise does.
    For a `handful` of over two, the 3 is raised so that together they weigh about as two single ones would.
    """
    caps = np.full(len(usual), math.inf)
    few = np.bincount(groups, handful, len(usual))
    repeats = np.where(few >= _REPEATS, few + np.minimum(few**2 / 2, _PRIOR_REWARDS), _REPEATS)
    for _ in range(int(repeats.max())):  # Newton's method from above: each step caps more
        is_over = squares > caps[groups]
        within = np.bincount(groups, counts * squares * ~is_over, len(usual)) + _PRIOR_REWARDS * usual
        caps = within / np.maximum(repeats - np.bincount(groups, counts * is_over, len(usual)), 1)
    return caps
