"""An experiment's past, in epochs that widen with age.

Models are fitted to the whole history afresh. The epochs depend only on event times, so a policy does
not depend on how the events were batched, and the model can be changed at any moment.
"""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, kernel
from bandit_worker.columns.numbering import distinct
from bandit_worker.formats.evidence import DELAY_EDGES
from bandit_worker.formats.snapshot import (
    EPOCH,
    IMPRESSION_SUMS,
    REWARD_SUMS,
    SQUARE_SUMS,
    HistoryState,
    position_class,
)
from bandit_worker.units import FOREVER, MINUTE, NEVER

# An epoch is at most an eighth as wide as it is old, which makes about 150 of them for a year.
_AGE_OVER_WIDTH = 8
_LEVELS = 64
_RECENT_SPAN, _RECENT_IMPRESSIONS = MINUTE, 1000


def empty_history() -> HistoryState:
    return HistoryState(
        np.empty(0, EPOCH),
        np.zeros((0, 0, 3)),
        np.zeros((0, 3)),
        np.zeros((0, len(DELAY_EDGES))),
        np.zeros((0, 0, 0, 2)),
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
    spans = [old["start"] * _LEVELS + old["level"]]
    spans += [
        (cells["bucket"] << cells["level"]) * _LEVELS + cells["level"] for cells in (impressions, clicks)
    ]
    epochs, homes = _regroup(np.concatenate(spans), now)
    old_homes, shown_in, clicked_in = np.split(homes, [len(old), len(old) + len(impressions)])

    def moved(array: Floats) -> Floats:
        target = np.zeros((len(epochs), *array.shape[1:]))
        _add_rows(
            array.reshape(len(array), target[0].size), old_homes, target.reshape(len(epochs), target[0].size)
        )
        return target

    merged = HistoryState(
        epochs, moved(history.sums), moved(history.holdout), moved(history.delays), moved(history.positions)
    )
    for where, times in ((old_homes, old), (shown_in, impressions)):
        np.minimum.at(epochs["first"], where, times["first"])
        np.maximum.at(epochs["last"], where, times["last"])
    _add_impressions(impressions, shown_in, impression_arms, merged.sums, merged.holdout)
    _add_clicks(clicks, clicked_in, click_arms, merged.sums, merged.holdout, merged.delays)
    _add_positions(merged, IMPRESSION_SUMS, impressions, "impressions", shown_in, impression_arms)
    _add_positions(merged, REWARD_SUMS, clicks, "reward", clicked_in, click_arms)
    return merged


def _add_positions(
    history: HistoryState, kind: int, cells: Table, field: str, epochs: Ints, arms: Ints
) -> None:
    if (lower := cells["position"] > 1).any():
        classes = position_class(cells["position"][lower])
        if (missing := classes.max() - history.positions.shape[2]) > 0:
            history.positions = np.pad(history.positions, ((0, 0), (0, 0), (0, missing), (0, 0)))
        np.add.at(
            history.positions[..., kind], (epochs[lower], arms[lower], classes - 1), cells[field][lower]
        )


def by_position(history: HistoryState, kind: int) -> Floats:
    """[epoch, arm, position class] impressions or rewards."""
    lower = history.positions[..., kind]
    return np.concatenate([history.sums[..., kind, None] - lower.sum(axis=2, keepdims=True), lower], axis=2)


def extents(epochs: Table) -> tuple[Ints, Ints]:
    """The first and last impression's time. An epoch may lack impressions if its arms were dropped."""
    empty = epochs["first"] > epochs["last"]
    return np.where(empty, epochs["start"], epochs["first"]), np.where(empty, epochs["start"], epochs["last"])


def recent_parts(history: HistoryState, now: int) -> Floats:
    """How much of each epoch is recent: the last minute, or the last thousand impressions if that is more."""
    totals, (_, last) = history.sums[:, :, IMPRESSION_SUMS].sum(axis=1), extents(history.epochs)
    newest = min(now, last.max(initial=NEVER)) if now > NEVER else NEVER
    wanted = max(totals[last > newest - _RECENT_SPAN].sum(), _RECENT_IMPRESSIONS)
    newer = totals.sum() - np.cumsum(totals)
    return np.asarray(((wanted - newer) / np.maximum(totals, 1)).clip(0, 1))


def traffic_shares(history: HistoryState, now: int) -> Floats:
    """Each arm's share of the recent impressions."""
    recent = recent_parts(history, now) @ history.sums[:, :, IMPRESSION_SUMS]
    return np.asarray(recent / max(recent.sum(), 1))


def _regroup(spans: Ints, now: int) -> tuple[Table, Ints]:
    """Epochs that cover the spans, and the epoch of each. Spans are aligned, so they nest or are apart."""
    distinct_spans, which = distinct(spans)
    starts, levels = np.divmod(distinct_spans, _LEVELS)
    if now > NEVER:
        _widen(starts, levels, now)
    order = np.lexsort((-levels, starts))
    starts, levels = starts[order], levels[order]
    opens_epoch = np.append(True, starts[1:] >= np.maximum.accumulate(starts + (1 << levels))[:-1])
    epochs = np.empty(np.count_nonzero(opens_epoch), EPOCH)
    epochs["start"], epochs["level"] = starts[opens_epoch], levels[opens_epoch]
    epochs["first"], epochs["last"] = FOREVER, NEVER
    homes = np.empty(len(order), np.int64)
    homes[order] = np.cumsum(opens_epoch) - 1
    return epochs, homes[which]


@kernel
def _widen(starts: Ints, levels: Ints, now: int) -> None:
    for index in range(len(starts)):
        while True:
            width = 2 << levels[index]
            start = starts[index] & -width
            if max(now - start - width, start - now) < _AGE_OVER_WIDTH * width:
                break
            starts[index] = start
            levels[index] += 1


@kernel
def _add_rows(rows: Floats, homes: Ints, target: Floats) -> None:
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            target[homes[row], column] += rows[row, column]


@kernel
def _add_impressions(cells: Table, epochs: Ints, arms: Ints, sums: Floats, holdout: Floats) -> None:
    for index in range(len(cells)):
        cell, epoch = cells[index], epochs[index]
        sums[epoch, arms[index], IMPRESSION_SUMS] += cell["impressions"]
        holdout[epoch, IMPRESSION_SUMS] += cell["holdout"] * cell["impressions"]


@kernel
def _add_clicks(
    cells: Table, epochs: Ints, arms: Ints, sums: Floats, holdout: Floats, delays: Floats
) -> None:
    for index in range(len(cells)):
        cell, epoch = cells[index], epochs[index]
        sums[epoch, arms[index], REWARD_SUMS] += cell["reward"]
        sums[epoch, arms[index], SQUARE_SUMS] += cell["square"]
        holdout[epoch, REWARD_SUMS] += cell["holdout"] * cell["reward"]
        holdout[epoch, SQUARE_SUMS] += cell["holdout"] * cell["square"]
        delays[epoch, cell["delay_bin"]] += cell["clicks"]
