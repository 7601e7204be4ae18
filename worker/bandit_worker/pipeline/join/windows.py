"""Units' windows in a shard's memory.

A window is an entry like an impression's. All of a unit's, in every experiment, have ids that differ only
outside UNIT_BITS, so one run of the index holds them. A new one takes the lowest number that is free, which
is the same on every worker. A withdrawn one is flagged DEDUP, and its number is free.

A window's `expiry_s` is rounded up, so that its low bits can count the repeats that need no row of their own:
those of its arm that stay inside it however far its start may still move.
"""

from typing import NamedTuple

from bandit_worker.columns.kernel import Bools, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.core.limits import MAX_WINDOWS_PER_UNIT
from bandit_worker.core.outcomes import ACCEPTED, DUPLICATE, INVALID, LATE
from bandit_worker.core.units import FOREVER, NEVER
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
    BLANK,
    DEDUP,
    LOOK_AHEAD,
    UNSAVED,
    Slots,
    find,
    find_or_add,
    home_slot,
    index_mask,
)

COUNTED_REPEATS = 63
"""The bits of `expiry_s` that count them."""
_MANY_WINDOWS = 8  # for a unit with more, the last answer is tried before they are all gone through


class Windows(NamedTuple):
    entries: Table
    slots: Slots
    placements: Table
    watermark: int


class Admitted(NamedTuple):
    """For each exposure."""

    outcomes: Ints
    places: Ints
    """Of its window."""
    crossed: Ints
    """Its window's arm if that is another, and else 0."""
    has_row: Bools
    """Whether the journal of repeats has it already, or must be given it."""


@inlined
def _is_of_unit(entry: Row, row: Row) -> bool:
    return bool(entry["id_low"] & UNIT_BITS == row["id_low"] and entry["id_high"] == row["id_high"])


@inlined
def _placement(held: Windows, at: int) -> Row:
    return held.placements[held.entries[at]["tagged"] & REFERENCE_BITS]


@inlined
def _next_window(held: Windows, mask: int, row: Row, slot: int) -> tuple[int, int]:
    """The next of the row's unit from this slot on, or -1; and the slot to go on from."""
    slots, live_from = held.slots, watermark_seconds(held.watermark)
    while slots[slot]:
        tagged, slot = slots[slot], slot + 1 if slot + 1 < len(slots) else 0
        if not (tagged ^ row["id_low"]) & ~mask & UNIT_BITS & 0xFFFFFFFF:
            entry = held.entries[(tagged & mask) - 1]
            if _is_of_unit(entry, row) and entry["expiry_s"] >= live_from and not entry["tagged"] & DEDUP:
                return (tagged & mask) - 1, slot
    return -1, slot


@inlined
def _home(held: Windows, row: Row) -> int:
    return home_slot(held.slots, row["id_low"])


@inlined
def _look_ahead(held: Windows, mask: int, far: Row, near: Row) -> None:
    """Fetches one row's slots into the cache, and the first window of a row whose slots are there."""
    slots, slot = held.slots, _home(held, near)
    prefetch(slots, _home(held, far))
    for each in range(slot, min(slot + _MANY_WINDOWS, len(slots))):
        if not slots[each]:
            break
        if not (slots[each] ^ near["id_low"]) & ~mask & UNIT_BITS & 0xFFFFFFFF:
            prefetch(held.entries, (slots[each] & mask) - 1)
            break


@inlined
def _ahead(rows: Table, index: int, steps: int) -> int:
    return min(index + steps * LOOK_AHEAD // 2, len(rows) - 1)


@inlined
def _around(held: Windows, mask: int, row: Row, experiment: int, reach: int) -> tuple[int, bool]:
    """The experiment's window that holds the row's time, or -1; and if one starts within `reach` of it."""
    at, slot = _next_window(held, mask, row, _home(held, row))
    is_followed = False
    while at >= 0:
        placement, delay = _placement(held, at), row["time"] - held.entries[at]["time"]
        if placement["unit_experiment"] == experiment:
            if 0 <= delay <= placement["window"]:
                return at, False
            is_followed |= -reach <= delay < 0
        at, slot = _next_window(held, mask, row, slot)
    return -1, is_followed


@inlined
def _host(held: Windows, mask: int, row: Row, recent: int) -> tuple[int, bool, int]:
    """As `_around`, for an exposure. Also returns the window to try first next time."""
    if recent >= 0 and _is_of_unit(held.entries[recent], row):
        placement, delay = _placement(held, recent), row["time"] - held.entries[recent]["time"]
        if placement["unit_experiment"] == row["unit_experiment"] and 0 <= delay <= placement["window"]:
            return recent, False, recent
    at, is_followed = _around(held, mask, row, row["unit_experiment"], row["window"] + EARLY)
    is_one_of_many = at >= 0 and held.entries[at]["id_low"] & ~UNIT_BITS >= _MANY_WINDOWS
    return at, is_followed, at if is_one_of_many else recent


@kernel
def find_overtaking(held: Windows, rows: Table, is_overtaking: Bools) -> None:
    """Which exposures would open a window that reaches one which a later exposure has opened."""
    mask, recent = index_mask(held.entries), -1
    for index in range(len(rows)):
        _look_ahead(held, mask, rows[_ahead(rows, index, 2)], rows[_ahead(rows, index, 1)])
        is_overtaking[index] = False
        if rows[index]["time"] >= held.watermark:
            _, is_overtaking[index], recent = _host(held, mask, rows[index], recent)


@kernel
def list_later(held: Windows, rows: Table, found: Ints) -> int:
    """Each row's index, with the place of each later window of its unit and experiment."""
    mask, count = index_mask(held.entries), 0
    for index in range(len(rows)):
        row = rows[index]
        at, slot = _next_window(held, mask, row, _home(held, row))
        while at >= 0:
            is_own = _placement(held, at)["unit_experiment"] == row["unit_experiment"]
            if is_own and held.entries[at]["time"] > row["time"]:
                found[count % len(found), 0], found[count % len(found), 1], count = index, at, count + 1
            at, slot = _next_window(held, mask, row, slot)
    return count


@inlined
def _is_open(held: Windows, mask: int, click: Row, at: int) -> bool:
    placement, start = _placement(held, at), held.entries[at]["time"]
    has_expired = expiry_seconds(start, placement["window"]) < watermark_seconds(held.watermark)
    if has_expired or not is_in_window(click["time"] - start, placement["window"]):
        return False
    if click["time"] >= start:
        return True
    # Before its start, only if no other window holds the click or is nearer.
    holder, is_followed = _around(held, mask, click, placement["unit_experiment"], start - click["time"] - 1)
    return holder < 0 and not is_followed


@kernel
def list_open(held: Windows, clicks: Table, found: Ints) -> int:
    """Each click's index, with the place of each window that it falls in: one at most for an experiment."""
    mask, count, room = index_mask(held.entries), 0, len(found)
    # For the last unit with many windows: one of them, its answer, and the times for which that holds.
    recent, answer, since, until = -1, range(0), 0, 0
    for index in range(len(clicks)):
        _look_ahead(held, mask, clicks[_ahead(clicks, index, 2)], clicks[_ahead(clicks, index, 1)])
        click, first = clicks[index], count
        if since <= click["time"] < until and _is_of_unit(held.entries[recent], click):
            for each in answer:
                found[count % room, 0], found[count % room, 1] = index, found[each % room, 1]
                count += 1
            continue
        (at, slot), last = _next_window(held, mask, click, _home(held, click)), -1
        seen, earlier, later = 0, NEVER, FOREVER
        while at >= 0:
            if _is_open(held, mask, click, at):
                found[count % room, 0], found[count % room, 1], count = index, at, count + 1
            start, last, seen = held.entries[at]["time"], at, seen + 1
            for edge in (start - EARLY, start, start + _placement(held, at)["window"] + 1):
                if edge <= click["time"]:
                    earlier = max(earlier, edge)
                else:
                    later = min(later, edge)
            at, slot = _next_window(held, mask, click, slot)
        if seen >= _MANY_WINDOWS:
            recent, answer, since, until = last, range(first, count), earlier, later
    return count


@inlined
def _free_number(held: Windows, mask: int, row: Row, marks: Ints, mark: int) -> int:
    at, slot = _next_window(held, mask, row, _home(held, row))
    while at >= 0:
        marks[held.entries[at]["id_low"] & ~UNIT_BITS] = mark
        at, slot = _next_window(held, mask, row, slot)
    number = 0
    while marks[number] == mark:
        number += 1
    return number


@inlined
def _note_repeat(held: Windows, row: Row, at: int, admitted: Admitted, index: int) -> None:
    entry, placement = held.entries[at], _placement(held, at)
    admitted.outcomes[index], admitted.places[index] = DUPLICATE, at
    admitted.crossed[index] = 0 if placement["arm"] == row["arm"] else placement["arm"]
    if entry["time"] < held.watermark or admitted.has_row[index]:
        return
    stays_inside = row["time"] <= held.watermark + placement["window"]
    if stays_inside and not admitted.crossed[index] and entry["expiry_s"] & COUNTED_REPEATS < COUNTED_REPEATS:
        entry["expiry_s"] += 1
        entry["tagged"] |= UNSAVED
    else:
        admitted.has_row[index] = True


@kernel
def admit_exposures(
    held: Windows, used: int, rows: Table, order: Ints, numbers: Ints, admitted: Admitted, marks: Ints
) -> int:
    """`order` is that of time, and none overtakes. `marks` is a zero for each number. Returns `used`."""
    mask, recent = index_mask(held.entries), -1
    for turn, index in enumerate(order):
        _look_ahead(held, mask, rows[order[_ahead(rows, turn, 2)]], rows[order[_ahead(rows, turn, 1)]])
        row, admitted.outcomes[index], admitted.crossed[index] = rows[index], LATE, 0
        if row["time"] < held.watermark:
            continue
        at, _, recent = _host(held, mask, row, recent)
        if at >= 0:
            _note_repeat(held, row, at, admitted, index)
            continue
        number = _free_number(held, mask, row, marks, turn + 1)
        if number == MAX_WINDOWS_PER_UNIT:
            admitted.outcomes[index] = INVALID
            continue
        at, used = find_or_add(held.entries, held.slots, mask, used, row["id_low"] | number, row["id_high"])
        entry, admitted.outcomes[index], admitted.places[index] = held.entries[at], ACCEPTED, at
        expiry_s = max(entry["expiry_s"], expiry_seconds(row["time"], row["window"]))
        entry["time"], entry["expiry_s"] = row["time"], (expiry_s + COUNTED_REPEATS) & ~COUNTED_REPEATS
        entry["tagged"] = numbers[index] | UNSAVED
    return used


@kernel
def blank_dedup_entries(held: Windows, copies: Table) -> None:
    mask = index_mask(held.entries)
    for copy in copies:
        at, _ = find(held.entries, held.slots, mask, copy["id_low"], copy["id_high"])
        if at >= 0 and copy["tagged"] & DEDUP:
            held.entries[at]["time"] = BLANK
            held.entries[at]["tagged"] |= UNSAVED


@kernel
def start_cells(rows: Table, cells: Table) -> None:
    for index in range(len(rows)):
        row, cell = rows[index], cells[index]
        start_cell(cell, row, row["time"])
        cell["policy_version"], cell["first"], cell["last"] = row["policy_version"], row["time"], row["time"]
