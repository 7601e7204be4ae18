"""One metric's impressions and rewards in short spans of time, within which arms can be compared fairly.

While rewards may still come, the counts are kept by slot of time, position, arm and size of reward. They are
weighted each time that they are read, so the order of their arrival does not matter. After that a block of
slots is weighted for good, and folded into an epoch. Weighting after merging would let drift pass for a lift.
"""

import math
from itertools import pairwise

import numpy as np

from bandit_worker.bandits.diagnostics.comparisons import (
    ARM_SIDE,
    CONTROL_SIDE,
    MAGNITUDE_2,
    MOMENTS,
    REWARD,
    REWARD_2,
    SQUARE_2,
    WEIGHT,
    WEIGHT_2,
    estimate_arrived,
    estimate_lifts,
)
from bandit_worker.columns.grouping import SUM, SUM_FLOATS, combine
from bandit_worker.columns.kernel import Bools, Floats, Ints, Row, Table, concatenate, inlined, kernel
from bandit_worker.core.limits import MAX_STRATA_ROWS
from bandit_worker.pipeline.formats.evidence import DELAY_EDGES, NO_DELAY, delay_bin
from bandit_worker.pipeline.formats.shuffle import AUDIENCE_SHIFT, AUDIENCES
from bandit_worker.pipeline.formats.snapshot import FOLDED, REWARD_SIZE, SLOT, StrataState
from bandit_worker.pipeline.learn.epochs import widened

BLOCK_LEVEL = 32  # 72 minutes
_MOST_SLOTS = 2048  # in a window
# Where traffic is thin, a slot seldom has both arms. So a stratum runs on until it has this many of the
# control's impressions, or its block ends.
_CONTROL_IMPRESSIONS = 10
_TIME_BITS, _POSITION_BITS = 9, 10  # a block has 2**9 of the join's widest buckets
_TIME_LEVEL = BLOCK_LEVEL - _TIME_BITS
_BLOCK_SHIFT = _TIME_BITS + _POSITION_BITS + (AUDIENCES - 1).bit_length()
_CLOSED = len(DELAY_EDGES)  # as an age
_SLOT_SUMS = np.array([SUM, SUM_FLOATS, SUM_FLOATS, SUM_FLOATS])
_SIZE_SUMS = np.array([SUM, SUM_FLOATS])
_FOLDED_SUMS = np.full(MOMENTS, SUM_FLOATS)
_NO_SIZES = np.empty(0, np.int64)


def new_strata(arms: int, since: int) -> StrataState:
    rows, folded, sizes = (np.empty(0, dtype) for dtype in (SLOT, FOLDED, REWARD_SIZE))
    return StrataState(since, 0, _TIME_LEVEL, rows, folded, sizes, np.zeros((arms, _CLOSED + 1)))


def set_window(strata: StrataState, window: int, finest_level: int) -> None:
    """Windows that are open keep their length, so the longest holds."""
    strata.window = max(strata.window, window)
    _coarsen(strata, max(finest_level, (strata.window // _MOST_SLOTS).bit_length()))


def add_cells(
    strata: StrataState,
    impressions: Table,
    shown: Ints,
    clicks: Table,
    clicked: Ints,
    mask: int,
    flags: int,
    has_amounts: bool,
) -> None:
    """Takes only the cells that have these `flags` within the `mask`."""
    new = np.zeros(len(impressions) + 2 * len(clicks), SLOT)
    count, place = _as_rows(
        impressions,
        shown,
        clicks,
        clicked,
        mask,
        flags,
        strata.since,
        strata.level,
        strata.arrivals,
        strata.open,
        new,
    )
    if has_amounts and len(clicks):
        rewards = new[:count][new["size"][:count] != 0]
        sizes = np.empty(len(rewards), REWARD_SIZE)
        sizes["size"], sizes["count"] = np.abs(rewards["size"]), rewards["count"]
        sizes["reward"] = rewards["reward"] * np.sign(rewards["size"])
        strata.sizes = combine(concatenate([strata.sizes, sizes], REWARD_SIZE), _SIZE_SUMS)
    tail = _in_order(concatenate([strata.open[place:], new[:count]], SLOT))
    strata.open = concatenate([strata.open[:place], tail], SLOT)
    while len(strata.open) > MAX_STRATA_ROWS and strata.level < BLOCK_LEVEL:
        _coarsen(strata, strata.level + 1)


def has_block_to_fold(strata: StrataState, clock: int) -> bool:
    rows = strata.open
    return len(rows) > MAX_STRATA_ROWS or (len(rows) > 0 and rows["slot"][0] < _first_open(strata, clock))


def fold(strata: StrataState, control: int, clock: int) -> None:
    """Fold the blocks whose windows have closed by `clock`, and any more that there is no room for."""
    slots, arms = strata.open["slot"], len(strata.arrivals)
    end = int(slots.searchsorted(_first_open(strata, clock)))
    if len(slots) - end > MAX_STRATA_ROWS:
        end = int(slots.searchsorted((slots[-MAX_STRATA_ROWS - 1] >> _BLOCK_SHIFT) + 1 << _BLOCK_SHIFT))
    if not end:
        return
    blocks, starts = np.unique(slots[:end] >> _BLOCK_SHIFT, return_index=True)
    parts = [strata.folded]
    for block, (start, stop) in zip(blocks, pairwise([*starts, end]), strict=True):
        rows = strata.open[start:stop]
        sizes = np.union1d(rows["size"], [0])
        sums = np.zeros((arms, len(sizes), 2, MOMENTS))
        _weigh(rows, control, sizes, 0, 0, 0, 0.0, np.zeros((3, arms)), np.zeros((arms, _CLOSED + 1)), sums)
        arm, size, side = sums[..., WEIGHT].nonzero()
        part = np.empty(len(arm), FOLDED)
        part["start"], part["level"] = block << BLOCK_LEVEL, BLOCK_LEVEL
        part["arm"], part["side"], part["size"] = arm, side, sizes[size]
        _moments(part)[:] = sums[arm, size, side]
        parts.append(part)
    folded = concatenate(parts, FOLDED)
    newest = int(folded["start"].max(initial=0))
    folded["start"], folded["level"] = widened(folded["start"], folded["level"], newest)
    strata.folded, strata.open = combine(folded, _FOLDED_SUMS).copy(), strata.open[end:].copy()


def lifts(
    strata: StrataState, control: int, clock: int, cap: float, window: int, error_rate: float
) -> Floats:
    """[arm, (lift, low, high)] Both sides have one cap, since a lower one would pass for a loss."""
    arms, sizes, least_capped = len(strata.arrivals), strata.sizes, 1 << 62
    if cap < math.inf:
        is_over = (sizes["count"] > 0) & (sizes["reward"] > cap * sizes["count"])
        least_capped = int(sizes["size"].min(where=is_over, initial=least_capped))
    sums, found = np.zeros((arms, _CLOSED + 1, 2, MOMENTS)), np.empty((arms, 3))
    tables, work = (strata.open, strata.folded, strata.arrivals), np.zeros((3, arms))
    by_age = np.zeros((2, arms, _CLOSED + 1))
    _compare(*tables, control, clock, window, least_capped, cap, error_rate, work, by_age, sums, found)
    return found


def add_arms(strata: StrataState, count: int) -> None:
    strata.arrivals = np.pad(strata.arrivals, ((0, count), (0, 0)))


def keep_arms(strata: StrataState, keep: Bools) -> None:
    columns, strata.arrivals = keep.cumsum() - 1, strata.arrivals[keep]
    strata.open, strata.folded = (rows[keep[rows["arm"]]] for rows in (strata.open, strata.folded))
    for rows in (strata.open, strata.folded):
        rows["arm"] = columns[rows["arm"]]


def change_control(strata: StrataState, old: int, new: int) -> None:
    """Folded sums are weighted for one pair of arms, so only those of these two still serve. -1 is no arm."""
    strata.folded = rows = strata.folded[(strata.folded["arm"] == new) & (old >= 0)]
    rows["arm"], rows["side"] = old, 1 - rows["side"]


def exclude(strata: StrataState, since: int, until: int) -> None:
    """Drop every slot and epoch that overlaps the span."""
    slots, epochs = strata.open["slot"], strata.folded
    starts = slots >> _BLOCK_SHIFT << BLOCK_LEVEL | (slots & (1 << _TIME_BITS) - 1) << _TIME_LEVEL
    strata.open = strata.open[(starts >= until) | (starts + (1 << strata.level) <= since)]
    strata.folded = epochs[(epochs["start"] >= until) | (epochs["start"] + (1 << epochs["level"]) <= since)]


def _first_open(strata: StrataState, clock: int) -> int:
    """The first slot of the first block that has an open window."""
    return (clock - strata.window) >> BLOCK_LEVEL << _BLOCK_SHIFT


def _moments(rows: Table) -> Floats:
    return rows.view(np.float64).reshape(len(rows), FOLDED.itemsize // 8)[:, -MOMENTS:]


def _in_order(rows: Table) -> Table:
    rows = combine(rows, _SLOT_SUMS)
    return rows.take(rows["slot"].argsort(kind="stable"))


def _coarsen(strata: StrataState, level: int) -> None:
    if level > strata.level:
        rows, strata.level = strata.open.copy(), level
        rows["slot"] &= -1 << level - _TIME_LEVEL
        strata.open = _in_order(rows)


@inlined
def _start_row(row: Row, cell: Row, arm: int, level: int) -> None:
    """A `slot` sorts by block, then by audience and position, and then by time."""
    time = (cell["bucket"] << cell["level"]) >> level << level - _TIME_LEVEL
    block, place = (
        time >> _TIME_BITS,
        cell["flags"] >> AUDIENCE_SHIFT << _POSITION_BITS | max(cell["position"], 1),
    )
    row["slot"] = block << _BLOCK_SHIFT | place << _TIME_BITS | time & (1 << _TIME_BITS) - 1
    row["arm"] = arm


@kernel
def _as_rows(
    impressions: Table,
    shown: Ints,
    clicks: Table,
    clicked: Ints,
    mask: int,
    flags: int,
    since: int,
    level: int,
    arrivals: Floats,
    old: Table,
    rows: Table,
) -> tuple[int, int]:
    """Returns how many there are, and how many of the old rows come before them all."""
    count = 0
    for index, cell in enumerate(impressions):
        if cell["flags"] & mask == flags and cell["bucket"] << cell["level"] >= since:
            row = rows[count]
            _start_row(row, cell, shown[index], level)
            row["count"] = cell["impressions"]
            start = cell["bucket"] << cell["level"]
            row["offset"] = float(cell["impressions"]) * (start & (1 << BLOCK_LEVEL) - 1)
            arrivals[shown[index], _CLOSED] += cell["impressions"]
            count += 1
    for index, click in enumerate(clicks):
        if click["flags"] & mask != flags or click["bucket"] << click["level"] < since:
            continue
        moved = click["clicks"] + click["corrections"]
        if click["delay_bin"] != NO_DELAY and click["reward"]:
            arrivals[clicked[index], click["delay_bin"]] += moved
        # The impression leaves one class of size, and joins another.
        for size, change, reward, square in (
            (click["size_before"], -moved, -click["before"], -click["square_before"]),
            (
                click["size"],
                moved,
                click["before"] + click["reward"],
                click["square_before"] + click["square"],
            ),
        ):
            if size:
                row = rows[count]
                _start_row(row, click, clicked[index], level)
                row["size"], row["count"], row["reward"], row["square"] = size, change, reward, square
                count += 1
    place = len(old)
    for row in rows[:count]:
        while place and old[place - 1]["slot"] >= row["slot"]:
            place -= 1
    return count, place


@inlined
def _add(sums: Floats, weight: float, count: float, reward: float, square: float) -> None:
    sums[WEIGHT] += weight * count
    sums[WEIGHT_2] += weight**2 * count
    sums[REWARD] += weight * reward
    sums[REWARD_2] += weight**2 * reward
    sums[MAGNITUDE_2] += weight**2 * abs(reward)
    sums[SQUARE_2] += weight**2 * square


@inlined
def _age(clock: int, slot: int, offset: float, window: int) -> int:
    """The bin of the age of impressions that came `offset` after the start of the slot's block."""
    age = clock - (slot >> _BLOCK_SHIFT << BLOCK_LEVEL) - int(offset)
    return _CLOSED if age >= window else delay_bin(age)


@kernel
def _weigh(
    rows: Table,
    control: int,
    sizes: Ints,
    clock: int,
    window: int,
    least_capped: int,
    cap: float,
    work: Floats,
    shown: Floats,
    sums: Floats,
) -> bool:
    """Add the strata to `sums`, and return whether an impression's reward is below 0.

    In a stratum with n impressions of an arm and m of the control, the arm's have the weight m / (n + m) and
    the control's n / (n + m). `sums` is [arm, size, side, moment] if there are `sizes`. Otherwise it is by
    age and capped, and `shown` gets [arm, age] impressions.
    """
    counts, present, weights, start, is_signed = work[0], work[1], work[2], 0, False
    while start < len(rows):
        end, arms, total, offsets, first = start, 0, 0.0, 0.0, rows[start]["slot"]
        while end < len(rows) and rows[end]["slot"] >> _TIME_BITS == first >> _TIME_BITS:
            row = rows[end]
            if counts[control] >= _CONTROL_IMPRESSIONS and row["slot"] != rows[end - 1]["slot"]:
                break
            if not row["size"] and row["count"] > 0:
                if not counts[row["arm"]] and row["arm"] != control:
                    present[arms] = row["arm"]
                    arms += 1
                counts[row["arm"]] += row["count"]
                total, offsets = total + row["count"], offsets + row["offset"]
            end += 1
        layer = _age(clock, first, offsets / max(total, 1.0), window)
        shown[control, layer] += counts[control]
        for at in range(arms):
            arm = int(present[at])
            shown[arm, layer] += counts[arm]
            weights[arm] = counts[control] / (counts[arm] + counts[control])
        for row in rows[start : end if counts[control] else start]:
            size, count, reward, square = row["size"], row["count"], row["reward"], row["square"]
            if count <= 0 or not counts[row["arm"]]:
                continue
            is_signed |= size < 0
            if len(sizes):
                layer = int(np.searchsorted(sizes, size))
            elif size:
                if abs(size) >= least_capped:
                    reward, square = math.copysign(cap, size) * count, cap**2 * count
                count = 0
            if row["arm"] != control:
                _add(sums[row["arm"], layer, ARM_SIDE], weights[row["arm"]], count, reward, square)
                continue
            for at in range(arms):
                arm = int(present[at])
                _add(sums[arm, layer, CONTROL_SIDE], 1 - weights[arm], count, reward, square)
        counts[control] = 0
        for at in range(arms):
            counts[int(present[at])] = 0
        start = end
    return is_signed


@kernel
def _compare(
    open_rows: Table,
    folded: Table,
    arrivals: Floats,
    control: int,
    clock: int,
    window: int,
    least_capped: int,
    cap: float,
    error_rate: float,
    work: Floats,
    by_age: Floats,
    sums: Floats,
    found: Floats,
) -> None:
    shown, arrived = by_age[0], by_age[1]
    is_signed = _weigh(open_rows, control, _NO_SIZES, clock, window, least_capped, cap, work, shown, sums)
    for row in folded:
        target, size = sums[row["arm"], _CLOSED, row["side"]], row["size"]
        is_signed |= size < 0
        if not size:
            target[WEIGHT] += row["weight"]
            target[WEIGHT_2] += row["weight_2"]
        elif abs(size) >= least_capped:
            target[REWARD] += math.copysign(cap, size) * row["weight"]
            target[REWARD_2] += math.copysign(cap, size) * row["weight_2"]
            target[MAGNITUDE_2] += cap * row["weight_2"]
            target[SQUARE_2] += cap**2 * row["weight_2"]
        else:
            target[REWARD] += row["reward"]
            target[REWARD_2] += row["reward_2"]
            target[MAGNITUDE_2] += row["magnitude_2"]
            target[SQUARE_2] += row["square_2"]
    for arm in range(len(shown)):
        shown[arm, _CLOSED] += max(arrivals[arm, _CLOSED] - shown[arm].sum(), 0.0)
    estimate_arrived(shown, arrivals[:, :_CLOSED], delay_bin(window), arrived)
    estimate_lifts(sums, arrived, control, error_rate, is_signed, found)
