"""What a shard remembers while windows are open."""

from collections.abc import Iterable

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints, Table, stack
from bandit_worker.columns.numbering import distinct
from bandit_worker.pipeline.formats.checkpoint import REFERENCE_BITS, STORED_ENTRY, WATCHED, Entries
from bandit_worker.pipeline.formats.shuffle import Rule
from bandit_worker.pipeline.join.entries import (
    CLICKED,
    DEDUP,
    ENTRY,
    UNSAVED,
    Slots,
    build_index,
    drop_expired,
    export_entries,
    restore_entries,
)
from bandit_worker.pipeline.join.placements import Placements

SHARD_SPARE_ENTRIES = 1 << 18
_SPARE_PLACEMENTS = 4096
# Moving an array is slow for its fresh pages, so one that is large gets ample room at once.
_LARGE_BYTES, _ROOM_BYTES = 1 << 19, 64 << 20


class Memory:
    def __init__(self, spare_entries: int) -> None:
        """It doubles until it has `spare_entries` to spare, and then grows by a quarter."""
        self._spare_entries, self._most_placements = spare_entries, _SPARE_PLACEMENTS
        self.entries: Table = np.empty(0, ENTRY)
        self.slots: Slots = np.zeros(1, np.uint32)
        self.placements = Placements()
        self.contexts: Floats = np.empty((0, 0))
        """One row for each entry. It has no columns until a contextual experiment needs them."""
        self.units: Table = np.empty(0, np.int32)
        """Each impression's, as in a trace. It is empty until an event has one."""
        self.used = self._most_capacity = 0
        self.watched: Table = np.empty(0, WATCHED)

    def add_watched(self, rules: Iterable[Rule]) -> None:
        """Earlier ones stay, since an open window keeps its rule."""
        known = {(rule.watch, code) for rule in set(rules) for code in rule.watched_codes}
        self.watched = np.array(sorted(known.union(self.watched.tolist())), WATCHED)

    def reserve(self, more: int, watermark_s: int) -> None:
        """Make room for `more` entries. Entries and placements may get new numbers."""
        if self.used + more > len(self.entries):
            self.used = drop_expired(self.entries[: self.used], self.contexts, self.units, watermark_s)
            needed = self.used + more
            self._resize(needed + max(min(needed, self._spare_entries), needed // 4))
            if len(self.placements) > self._most_placements:
                self._drop_unused_placements()

    def live(self, watermark_s: int) -> Bools:
        return np.asarray(self.entries["expiry_s"][: self.used] >= watermark_s)

    def belonging_to(self, id_lows: Ints) -> Bools:
        """The entries with these ids, and their dedup entries. A few others may be among them."""
        entries = self.entries[: self.used]
        is_dedup = entries["tagged"] & DEDUP != 0
        is_their_dedup = np.isin(entries["tagged"] & REFERENCE_BITS, id_lows & REFERENCE_BITS)
        return np.asarray(np.where(is_dedup, is_their_dedup, np.isin(entries["id_low"], id_lows)))

    def placements_at(self, places: Ints) -> Table:
        """Of entries that are impressions."""
        return np.asarray(self.placements.table.take(self.entries["tagged"][places] & REFERENCE_BITS))

    def export(self, places: Ints) -> Entries:
        stored = np.empty(len(places), STORED_ENTRY)
        export_entries(self.entries, places, stored)
        shown = np.flatnonzero(stored["is_dedup"] == 0) if stored["is_dedup"].any() else slice(None)
        numbers, stored["reference"][shown] = distinct(stored["reference"][shown])
        block = Entries(stored, self.placements.table.take(numbers), self.contexts.take(places, axis=0))
        if len(self.units):
            block.units = self.units[places].astype(np.int64)
        return block

    def restore(self, block: Entries, watermark_s: int) -> None:
        """Put exported entries in the place of any with their ids, unless they have expired."""
        stored, contexts, units = block.table, block.contexts, block.units
        if not (is_live := stored["expiry_s"] >= watermark_s).all():
            stored, contexts = stored.compress(is_live), contexts.compress(is_live, axis=0)
            units = units[is_live[: len(units)]]
        self.reserve(len(stored), watermark_s)
        numbers, places = self.placements.number(block.placements), np.empty(len(stored), np.int64)
        self.used = restore_entries(self.entries, self.slots, self.used, stored, numbers, places)
        self.store_contexts(places, contexts)
        if self.has_units(units):
            self.units[places] = units if len(units) else 0

    def take_unsaved(self) -> Bools:
        """Which entries have changed since the last call."""
        tagged = self.entries["tagged"][: self.used]
        is_unsaved = tagged & UNSAVED != 0
        tagged &= ~np.uint32(UNSAVED)
        return np.asarray(is_unsaved)

    def has_units(self, coming: Ints) -> bool:
        """Makes room for them when the first one comes."""
        if not len(self.units) and np.count_nonzero(coming):
            self.units = np.zeros(len(self.entries), np.int32)
        return len(self.units) > 0

    def store_contexts(self, places: Ints, contexts: Floats) -> None:
        if contexts.shape[1] > self.contexts.shape[1]:
            self.contexts = np.pad(self.contexts, ((0, 0), (0, contexts.shape[1] - self.contexts.shape[1])))
        if self.contexts.shape[1]:
            self.contexts[places] = stack([contexts, self.contexts[:0]])

    def _drop_unused_placements(self) -> None:
        tagged = self.entries["tagged"]
        shown = np.flatnonzero(tagged[: self.used] & DEDUP == 0)
        old_numbers, which = distinct((tagged[shown] & REFERENCE_BITS).astype(np.int64))
        used, self.placements = self.placements.table.take(old_numbers), Placements()
        tagged[shown] = tagged[shown] & (CLICKED | UNSAVED) | self.placements.number(used)[which]
        self._most_placements = 2 * len(used) + _SPARE_PLACEMENTS

    def _resize(self, capacity: int) -> None:
        has_shrunk = 3 * capacity < self._most_capacity
        self._most_capacity = capacity if has_shrunk else max(capacity, self._most_capacity)
        self.entries, self.contexts = (
            _with_room(each, self.used, capacity, has_shrunk) for each in (self.entries, self.contexts)
        )
        if len(self.units):
            self.units = _with_room(self.units, self.used, capacity, has_shrunk)
        # In place, since each index that was given up would leave a hole in the heap.
        self.slots = _with_room(self.slots, 0, capacity + capacity // 3 + 1, has_shrunk)
        self.slots[:] = 0
        build_index(self.entries, self.slots, self.used)


def _with_room(rows: Table, used: int, capacity: int, has_shrunk: bool) -> Table:
    """The start of a longer array, whose rest takes no memory until it is written to."""
    whole = rows if rows.base is None else rows.base
    if has_shrunk or capacity > len(whole):
        is_large = capacity * rows.strides[0] >= _LARGE_BYTES
        length = max(2 * capacity, _ROOM_BYTES // rows.strides[0] if is_large else 0)
        whole = np.zeros((length, *rows.shape[1:]), rows.dtype)
        whole[:used].view(np.uint8)[...] = rows[:used].view(np.uint8)
    return whole[:capacity]
