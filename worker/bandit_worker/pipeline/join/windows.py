"""Units' windows in a shard's memory.

A window is an entry like an impression's. All of a unit's, in every experiment, have ids that differ only
outside UNIT_BITS, so one run of the index holds them. A withdrawn one is flagged DEDUP, and keeps its id
from being used again while its own dedup entries last.
"""

from typing import NamedTuple

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Bools, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.core.limits import MAX_WINDOWS_PER_UNIT
from bandit_worker.core.outcomes import ACCEPTED, DUPLICATE, INVALID, LATE
from bandit_worker.pipeline.formats.checkpoint import REFERENCE_BITS
from bandit_worker.pipeline.formats.shuffle import UNIT_BITS
from bandit_worker.pipeline.join.attribution import (
    EARLY,
    expiry_seconds,
    is_in_window,
    start_cell,
    watermark_seconds,
)
from bandit_worker.pipeline.join.entries import (
    DEDUP,
    LOOK_AHEAD,
    UNSAVED,
    Slots,
    find_or_add,
    home_slot,
    index_mask,
)


class Windows(NamedTuple):
    entries: Table
    slots: Slots
    placements: Table
    watermark: int


@inlined
def _next_entry(held: Windows, mask: int, row: Row, slot: int) -> tuple[int, int]:
    """The next of the row's unit from this slot on, or -1; and the slot to go on from."""
    slots = held.slots
    while slots[slot]:
        tagged, slot = slots[slot], slot + 1 if slot + 1 < len(slots) else 0
        if not (tagged ^ row["id_low"]) & ~mask & UNIT_BITS & 0xFFFFFFFF:
            entry = held.entries[(tagged & mask) - 1]
            if entry["id_low"] & UNIT_BITS == row["id_low"] and entry["id_high"] == row["id_high"]:
                return (tagged & mask) - 1, slot
    return -1, slot


@inlined
def _next_window(held: Windows, mask: int, row: Row, slot: int) -> tuple[int, int]:
    """As `_next_entry`, without those that were withdrawn or have expired."""
    while True:
        at, slot = _next_entry(held, mask, row, slot)
        if at < 0:
            return at, slot
        entry = held.entries[at]
        if entry["expiry_s"] >= watermark_seconds(held.watermark) and not entry["tagged"] & DEDUP:
            return at, slot


@inlined
def _placement(held: Windows, at: int) -> Row:
    return held.placements[held.entries[at]["tagged"] & REFERENCE_BITS]


@inlined
def _start(held: Windows, rows: Table, index: int) -> int:
    prefetch(held.slots, home_slot(held.slots, rows[min(index + LOOK_AHEAD, len(rows) - 1)]["id_low"]))
    return home_slot(held.slots, rows[index]["id_low"])


@inlined
def _around(held: Windows, mask: int, row: Row, slot: int, experiment: int, reach: int) -> tuple[int, bool]:
    """The experiment's window that holds the row's time, or -1; and if one starts within `reach` of it."""
    at, slot = _next_window(held, mask, row, slot)
    is_followed = False
    while at >= 0:
        placement, delay = _placement(held, at), row["time"] - held.entries[at]["time"]
        if placement["unit_experiment"] == experiment:
            if 0 <= delay <= placement["window"]:
                return at, False
            is_followed |= -reach <= delay < 0
        at, slot = _next_window(held, mask, row, slot)
    return -1, is_followed


@kernel
def find_overtaken(held: Windows, rows: Table, is_overtaken: Bools) -> None:
    """Which exposures would open a window that reaches one which a later exposure has opened."""
    mask = index_mask(held.entries)
    for index in range(len(rows)):
        row, slot = rows[index], _start(held, rows, index)
        _, is_followed = _around(held, mask, row, slot, row["unit_experiment"], row["window"] + EARLY)
        is_overtaken[index] = is_followed and row["time"] >= held.watermark


@kernel
def list_unsettled(held: Windows, rows: Table, found: Ints) -> int:
    """Each row's index, with the place of each window of its unit and experiment that may still move."""
    mask, count = index_mask(held.entries), 0
    for index in range(len(rows)):
        row = rows[index]
        at, slot = _next_window(held, mask, row, _start(held, rows, index))
        while at >= 0:
            is_own = _placement(held, at)["unit_experiment"] == row["unit_experiment"]
            if is_own and held.entries[at]["time"] >= held.watermark:
                found[count % len(found), 0], found[count % len(found), 1], count = index, at, count + 1
            at, slot = _next_window(held, mask, row, slot)
    return count


@kernel
def list_open(held: Windows, clicks: Table, found: Ints) -> int:
    """Each click's index, with the place of each window that it falls in: one at most for an experiment."""
    mask, count = index_mask(held.entries), 0
    for index in range(len(clicks)):
        click, home = clicks[index], _start(held, clicks, index)
        at, slot = _next_window(held, mask, click, home)
        while at >= 0:
            placement, delay = _placement(held, at), click["time"] - held.entries[at]["time"]
            is_open = bool(is_in_window(delay, placement["window"]))
            if is_open and delay < 0:  # only if no other holds it, or is nearer
                holder, is_followed = _around(
                    held, mask, click, home, placement["unit_experiment"], -delay - 1
                )
                is_open = holder < 0 and not is_followed
            if is_open:
                found[count % len(found), 0], found[count % len(found), 1], count = index, at, count + 1
            at, slot = _next_window(held, mask, click, slot)
    return count


@inlined
def _free_entry(held: Windows, mask: int, used: int, row: Row, slot: int) -> tuple[int, int]:
    """One for a new window of the row's unit, or -1 if it has too many; and how many are used now."""
    live_from, count = watermark_seconds(held.watermark), 0
    at, slot = _next_entry(held, mask, row, slot)
    while at >= 0:
        if held.entries[at]["expiry_s"] < live_from:
            return at, used
        (at, slot), count = _next_entry(held, mask, row, slot), count + 1
    number = scramble(row["time"] + row["arm"])
    while count < MAX_WINDOWS_PER_UNIT:
        id_low = row["id_low"] | number & ~UNIT_BITS
        at, now_used = find_or_add(held.entries, held.slots, mask, used, id_low, row["id_high"])
        if now_used > used:
            return at, now_used
        number += 1
    return -1, used


@kernel
def admit_exposures(
    held: Windows, used: int, rows: Table, numbers: Ints, outcomes: Ints, places: Ints
) -> int:
    """They are in order of time, and none is overtaken. Each gets its window's place. Returns `used`."""
    mask = index_mask(held.entries)
    for index in range(len(rows)):
        row, slot = rows[index], _start(held, rows, index)
        outcomes[index] = LATE
        if row["time"] < held.watermark:
            continue
        outcomes[index], places[index] = (
            DUPLICATE,
            _around(held, mask, row, slot, row["unit_experiment"], 0)[0],
        )
        if places[index] < 0:
            places[index], used = _free_entry(held, mask, used, row, slot)
            outcomes[index] = INVALID if places[index] < 0 else ACCEPTED
        if outcomes[index] == ACCEPTED:
            entry = held.entries[places[index]]
            entry["time"], entry["expiry_s"] = row["time"], expiry_seconds(row["time"], row["window"])
            entry["tagged"] = numbers[index] | UNSAVED
    return used


@kernel
def start_cells(rows: Table, cells: Table) -> None:
    for index in range(len(rows)):
        row, cell = rows[index], cells[index]
        start_cell(cell, row, row["time"])
        cell["policy_version"], cell["first"], cell["last"] = row["policy_version"], row["time"], row["time"]
