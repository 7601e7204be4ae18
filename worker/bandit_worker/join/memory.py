"""What a shard remembers while windows are open: a hash table of impressions and of the clicks on them.

Entries are appended to one array and found through an index of 4-byte slots. An expired entry is
treated as absent, and its space is taken back when the array is full.
"""

import numpy as np
from numpy.typing import NDArray

from bandit_worker.columns.kernel import Floats, Ints, Table, inlined, kernel, stack
from bandit_worker.columns.memory import prefetch

ENTRY = np.dtype(
    [
        ("id_low", "<i8"),
        ("arm", "<i8"),  # for a note about an impression, that impression's id_low
        ("time", "<i8"),  # for a note of the reward so far, that float's bits
        ("id_high", "<u4"),
        ("expiry_s", "<u4"),
        ("window_ms", "<u4"),
        ("position", "<u2"),
        ("flags", "u1"),
    ]
)
REWARD_BITS, HOLDOUT, CLICKED, NOTE = 3, 4, 8, 16

Slots = NDArray[np.uint32]
LOOK_AHEAD = 24
SHARD_SPARE_ENTRIES = 1 << 18


class Memory:
    def __init__(self, spare_entries: int) -> None:
        """It doubles until it has `spare_entries` to spare, and then grows by a fifth."""
        self._spare_entries = spare_entries
        self.entries: Table = np.empty(0, ENTRY)
        self.slots: Slots = np.zeros(1, np.uint32)
        self.contexts: Floats = np.empty((0, 0))
        """One row for each entry. It has no columns until a contextual experiment needs them."""
        self.used = 0

    def reserve(self, more: int, watermark_s: int) -> None:
        """Make room for `more` entries."""
        if self.used + more > len(self.entries):
            self.used = _drop_expired(self.entries[: self.used], self.contexts, watermark_s)
            needed = self.used + more
            self._resize(needed + max(min(needed, self._spare_entries), needed // 5))

    def count_live(self, watermark_s: int) -> int:
        return int(np.count_nonzero(self.entries["expiry_s"][: self.used] >= watermark_s))

    def replace(self, unwanted: NDArray[np.bool_], entries: Table, contexts: Floats) -> None:
        """Drop the used entries that are marked, and add others."""
        self.entries["expiry_s"][: self.used][unwanted] = 0
        self.used = _drop_expired(self.entries[: self.used], self.contexts, 1)
        self._resize(self.used + len(entries))
        self.entries[self.used :] = entries
        self.store_contexts(self.used + np.arange(len(entries)), contexts)
        self.used += len(entries)
        self._resize(self.used)

    def store_contexts(self, places: Ints, contexts: Floats) -> None:
        if contexts.shape[1] > self.contexts.shape[1]:
            self.contexts = np.pad(self.contexts, ((0, 0), (0, contexts.shape[1] - self.contexts.shape[1])))
        if self.contexts.shape[1]:
            self.contexts[places] = stack([contexts, self.contexts[:0]])

    def _resize(self, capacity: int) -> None:
        # In place, so that a large table is never held twice.
        self.entries.resize(capacity, refcheck=False)
        self.contexts.resize((capacity, self.contexts.shape[1]), refcheck=False)
        self.slots = np.zeros(capacity + capacity // 3 + 1, np.uint32)
        _index(self.entries, self.slots, self.used)


@inlined
def home_slot(slots: Slots, id_low: int) -> int:
    return (((id_low >> 32) & 0x7FFFFFFF) * len(slots)) >> 31


@inlined
def index_mask(entries: Table) -> int:
    """A slot's low bits hold an entry's number plus 1. The rest repeat bits of its id, to spare a lookup."""
    mask = 1
    while mask < len(entries):
        mask = 2 * mask + 1
    return mask


@inlined
def find(entries: Table, slots: Slots, mask: int, id_low: int, id_high: int) -> tuple[int, int]:
    """The entry with this id, or -1 and the free slot where it belongs."""
    slot, tag = home_slot(slots, id_low), id_low & 0xFFFFFFFF & ~mask
    while slots[slot]:
        if slots[slot] & ~mask == tag:
            index = (slots[slot] & mask) - 1
            if entries[index]["id_low"] == id_low and entries[index]["id_high"] == id_high:
                return index, slot
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return -1, slot


@inlined
def find_or_add(
    entries: Table, slots: Slots, mask: int, used: int, id_low: int, id_high: int
) -> tuple[int, int]:
    """The entry with this id, and how many are used now. A new one starts out expired."""
    index, slot = find(entries, slots, mask, id_low, id_high)
    if index >= 0:
        return index, used
    slots[slot] = (id_low & 0xFFFFFFFF & ~mask) | (used + 1)
    entry = entries[used]
    entry["id_low"], entry["id_high"], entry["expiry_s"] = id_low, id_high, 0
    return used, used + 1


@kernel
def _drop_expired(entries: Table, contexts: Floats, watermark_s: int) -> int:
    kept = 0
    for index in range(len(entries)):
        if entries[index]["expiry_s"] >= watermark_s:
            entries[kept] = entries[index]
            for column in range(contexts.shape[1]):
                contexts[kept, column] = contexts[index, column]
            kept += 1
    return kept


@kernel
def _index(entries: Table, slots: Slots, used: int) -> None:
    mask = index_mask(entries)
    for index in range(used):
        prefetch(slots, home_slot(slots, entries[min(index + LOOK_AHEAD, used - 1)]["id_low"]))
        id_low = entries[index]["id_low"]
        slot = home_slot(slots, id_low)
        while slots[slot]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        slots[slot] = (id_low & 0xFFFFFFFF & ~mask) | (index + 1)
