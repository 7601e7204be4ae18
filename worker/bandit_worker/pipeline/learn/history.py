"""An experiment's sufficient statistics, for each epoch and arm.

Models are fitted to the whole history afresh. The epochs depend only on event times, so a policy does
not depend on how the events were batched, and the model can be changed at any moment.
"""

import numpy as np
from msgspec.structs import replace

from bandit_worker.columns.grouping import SUM, SUM_FLOATS, combine
from bandit_worker.columns.kernel import Bools, Floats, Ints, Row, Table, concatenate, inlined, kernel
from bandit_worker.pipeline.formats.evidence import ANY_REWARD
from bandit_worker.pipeline.formats.shuffle import BERNOULLI, HOLDOUT, KIND_BITS
from bandit_worker.pipeline.formats.snapshot import (
    AMOUNT,
    EPOCH,
    IMPRESSION_SUMS,
    REWARD_SUMS,
    SQUARE_SUMS,
    HistoryState,
    position_class,
)
from bandit_worker.pipeline.learn import arrivals
from bandit_worker.pipeline.learn.epochs import regroup

_AMOUNT_SUMS = np.array([SUM, SUM_FLOATS, SUM_FLOATS])
_DENSE = ("sums", "holdout", "positions", "dropped")


def empty_history(arms: int = 0) -> HistoryState:
    return HistoryState(
        np.empty(0, EPOCH),
        np.zeros((0, arms, 3)),
        np.zeros((0, 3)),
        np.zeros((0, arms, 0, 2)),
    )


def with_cells(
    history: HistoryState,
    now: int,
    impressions: Table,
    impression_arms: Ints,
    clicks: Table,
    click_arms: Ints,
) -> HistoryState:
    """The history with more evidence in it. Its arms must include those of the cells."""
    old = history.epochs
    epochs, places = regroup(old, impressions_by_epoch(history), impressions, clicks, now)
    old_places = places[: len(old)]
    shown_in = places[len(old) : len(places) - len(clicks)]
    clicked_in = places[len(old) + len(impressions) :]

    merged = replace(history, epochs=epochs)
    for name in _DENSE:
        rows = getattr(history, name)
        setattr(merged, name, moved := np.zeros((len(epochs), *rows.shape[1:])))
        if rows.size:
            _add_rows(rows.reshape(len(old), -1), old_places, moved.reshape(len(epochs), -1))
    merged.arrivals = arrivals.merged(history.arrivals, old_places, clicks, clicked_in, len(epochs))
    sums, holdout = merged.sums, merged.holdout
    if _add_impressions(old, old_places, impressions, shown_in, impression_arms, epochs, sums, holdout) > 1:
        _add_positions(merged, IMPRESSION_SUMS, impressions, "impressions", shown_in, impression_arms)
    if not len(clicks) and not len(history.amounts):
        return merged
    is_amount = np.empty(len(clicks), np.bool_)
    if _add_clicks(clicks, clicked_in, click_arms, sums, holdout, is_amount) or len(history.amounts):
        new = _amounts(clicks[is_amount], clicked_in[is_amount], click_arms[is_amount])
        rows = concatenate([history.amounts, *new], AMOUNT)
        rows["epoch"][: len(history.amounts)] = old_places[history.amounts["epoch"]]
        rows = combine(rows, _AMOUNT_SUMS)
        merged.amounts = rows[(rows["impressions"] != 0) & (rows["size"] != 0)]
        _pad_positions(merged, merged.amounts["position"].max(initial=0))
        clicks, clicked_in, click_arms = clicks[~is_amount], clicked_in[~is_amount], click_arms[~is_amount]
    _add_positions(merged, REWARD_SUMS, clicks, "reward", clicked_in, click_arms)
    return merged


def add_arms(history: HistoryState, count: int) -> None:
    history.sums, history.positions = (
        np.concatenate([each, np.zeros((len(each), count, *each.shape[2:]))], axis=1)
        for each in (history.sums, history.positions)
    )


def keep_arms(history: HistoryState, keep: Bools) -> None:
    """The others' sums are kept together, since the holdout's include them."""
    history.dropped = history.dropped + history.sums[:, ~keep].sum(axis=1)
    history.sums, history.positions = (
        np.ascontiguousarray(each[:, keep]) for each in (history.sums, history.positions)
    )
    history.amounts = history.amounts.copy()
    history.amounts["arm"] = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1)[history.amounts["arm"]]


def pool_arms(history: HistoryState, leaving: Bools, pool: int) -> None:
    """Moves their sums to that column."""
    for sums in (history.sums, history.positions):
        sums[:, pool] += sums[:, leaving].sum(axis=1)
        sums[:, leaving] = 0
    history.amounts = history.amounts.copy()
    history.amounts["arm"][np.append(leaving, False)[history.amounts["arm"]]] = pool


def keep_epochs(history: HistoryState, keep: Bools) -> None:
    for name in ("epochs", *_DENSE):
        setattr(history, name, getattr(history, name)[keep])
    for name in ("amounts", "arrivals"):
        rows = getattr(history, name)
        setattr(history, name, rows := rows[keep[rows["epoch"]]])
        rows["epoch"] = (keep.cumsum() - 1)[rows["epoch"]]


def _amounts(clicks: Table, epochs: Ints, arms: Ints) -> tuple[Table, Table]:
    """What the clicks take out of their impressions' classes of size, and what they put into the new ones."""
    left, joined = rows = np.empty((2, len(clicks)), AMOUNT)
    rows["epoch"], rows["arm"], rows["is_holdout"] = epochs, arms, clicks["flags"] & HOLDOUT
    rows["position"] = position_class(clicks["position"])
    moved = clicks["clicks"] + clicks["corrections"]
    left["size"], left["impressions"] = clicks["size_before"], -moved
    left["reward"], left["square"] = -clicks["before"], -clicks["square_before"]
    joined["size"], joined["impressions"] = clicks["size"], moved
    joined["reward"] = clicks["before"] + clicks["reward"]
    joined["square"] = clicks["square_before"] + clicks["square"]
    return left, joined


def _pad_positions(history: HistoryState, last_class: int) -> None:
    if (missing := last_class - history.positions.shape[2]) > 0:
        history.positions = np.pad(history.positions, ((0, 0), (0, 0), (0, missing), (0, 0)))


def _add_positions(
    history: HistoryState, kind: int, cells: Table, field: str, epochs: Ints, arms: Ints
) -> None:
    if (last := cells["position"].max(initial=0)) > 1:
        classes = position_class(np.arange(last + 1))
        _pad_positions(history, classes[-1])
        amounts, positions = cells[field].astype(np.float64), cells["position"].copy()
        _add_lower(amounts, epochs, arms, positions, classes, kind, history.positions)


def impressions_by_epoch(history: HistoryState) -> Floats:
    shown = np.zeros(len(history.sums))
    _sum_impressions(history.sums, shown)
    return shown


def by_position(history: HistoryState, kind: int) -> Floats:
    """[epoch, arm, position class] impressions or rewards."""
    lower = history.positions[..., kind]
    if not lower.shape[2]:
        return history.sums[..., kind, None].copy()
    return np.concatenate([history.sums[..., kind, None] - lower.sum(axis=2, keepdims=True), lower], axis=2)


def is_never_negative(history: HistoryState) -> bool:
    """Whether amounts have been seen, and no impression's is below zero."""
    return bool(len(history.amounts)) and bool((history.amounts["size"] > 0).all())


@kernel
def _sum_impressions(sums: Floats, shown: Floats) -> None:
    for epoch in range(len(sums)):
        for arm in range(sums.shape[1]):
            shown[epoch] += sums[epoch, arm, IMPRESSION_SUMS]


@kernel
def _add_rows(rows: Floats, places: Ints, target: Floats) -> None:
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            target[places[row], column] += rows[row, column]


@kernel
def _add_lower(
    amounts: Floats, epochs: Ints, arms: Ints, positions: Ints, classes: Ints, kind: int, sums: Floats
) -> None:
    for index, position in enumerate(positions):
        if position > 1:
            sums[epochs[index], arms[index], classes[position] - 1, kind] += amounts[index]


@inlined
def _extend(epoch: Row, times: Row) -> None:
    epoch["first"], epoch["last"] = min(epoch["first"], times["first"]), max(epoch["last"], times["last"])


@kernel
def _add_impressions(
    old: Table,
    old_places: Ints,
    cells: Table,
    places: Ints,
    arms: Ints,
    epochs: Table,
    sums: Floats,
    holdout: Floats,
) -> int:
    """Returns the last position."""
    position = 0
    for index in range(len(old)):
        _extend(epochs[old_places[index]], old[index])
    for index in range(len(cells)):
        cell, epoch = cells[index], places[index]
        _extend(epochs[epoch], cell)
        sums[epoch, arms[index], IMPRESSION_SUMS] += cell["impressions"]
        holdout[epoch, IMPRESSION_SUMS] += (cell["flags"] & HOLDOUT) * cell["impressions"]
        position = max(position, cell["position"])
    return position


@kernel
def _add_clicks(
    cells: Table, epochs: Ints, arms: Ints, sums: Floats, holdout: Floats, is_amount: Bools
) -> int:
    """Amounts are only marked. Returns how many there are."""
    amounts = 0
    for index in range(len(cells)):
        cell, epoch = cells[index], epochs[index]
        is_amount[index] = cell["reward_code"] != ANY_REWARD and cell["reward_code"] & KIND_BITS != BERNOULLI
        amounts += is_amount[index]
        if not is_amount[index]:
            sums[epoch, arms[index], REWARD_SUMS] += cell["reward"]
            sums[epoch, arms[index], SQUARE_SUMS] += cell["square"]
            holdout[epoch, REWARD_SUMS] += (cell["flags"] & HOLDOUT) * cell["reward"]
            holdout[epoch, SQUARE_SUMS] += (cell["flags"] & HOLDOUT) * cell["square"]
    return amounts
