"""A hash table of impressions, and of dedup entries for their clicks.

Entries are appended to one array and found through an index of 4-byte slots. An expired entry is
treated as absent, and its space is taken back when the array is full. An expiry never moves back, or
a restart could bring back the entry as an earlier checkpoint had it.
"""

import numpy as np
from numpy.typing import NDArray

from bandit_worker.columns.kernel import Floats, Ints, Table, inlined, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.pipeline.formats.checkpoint import REFERENCE_BITS

# `tagged` is three flags above a reference: the number of an impression's placement, or for a dedup entry
# the low bits of its impression's id. A dedup entry holds a time or an `amount`, which share their bytes.
ENTRY = np.dtype(
    {
        "names": ["id_low", "time", "amount", "id_high", "expiry_s", "tagged"],
        "formats": ["<i8", "<i8", "<f8", "<u4", "<u4", "<u4"],
        "offsets": [0, 8, 8, 16, 20, 24],
    }
)
CLICKED, DEDUP, UNSAVED = 1 << 31, 1 << 30, 1 << 29
BLANK = -1
"""As a dedup entry's time, which no amount is either: its window was withdrawn, so it counts as absent."""

Slots = NDArray[np.uint32]
LOOK_AHEAD = 24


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
def export_entries(entries: Table, places: Ints, stored: Table) -> None:
    for index in range(len(places)):
        entry, row = entries[places[index]], stored[index]
        row["id_low"], row["id_high"] = entry["id_low"], entry["id_high"]
        row["time"], row["expiry_s"] = entry["time"], entry["expiry_s"]
        row["is_clicked"], row["is_dedup"] = entry["tagged"] & CLICKED != 0, entry["tagged"] & DEDUP != 0
        row["reference"] = entry["tagged"] & REFERENCE_BITS


@kernel
def restore_entries(
    entries: Table, slots: Slots, used: int, stored: Table, numbers: Ints, places: Ints
) -> int:
    """Each takes the place of any with its id. `numbers` renumbers their placements. Returns `used`."""
    mask = index_mask(entries)
    for index in range(len(stored)):
        prefetch(slots, home_slot(slots, stored[min(index + LOOK_AHEAD, len(stored) - 1)]["id_low"]))
        row = stored[index]
        places[index], used = find_or_add(entries, slots, mask, used, row["id_low"], row["id_high"])
        entry = entries[places[index]]
        entry["time"], entry["expiry_s"] = row["time"], row["expiry_s"]
        if row["is_dedup"]:
            entry["tagged"] = CLICKED * row["is_clicked"] | DEDUP | row["reference"]
        else:
            entry["tagged"] = CLICKED * row["is_clicked"] | numbers[row["reference"]]
    return used


@kernel
def drop_expired(entries: Table, contexts: Floats, units: Table, watermark_s: int) -> int:
    kept = 0
    for index in range(len(entries)):
        if entries[index]["expiry_s"] >= watermark_s:
            entries[kept] = entries[index]
            for column in range(contexts.shape[1]):
                contexts[kept, column] = contexts[index, column]
            if len(units):
                units[kept] = units[index]
            kept += 1
    return kept


@kernel
def build_index(entries: Table, slots: Slots, used: int) -> None:
    mask = index_mask(entries)
    for index in range(used):
        prefetch(slots, home_slot(slots, entries[min(index + LOOK_AHEAD, used - 1)]["id_low"]))
        id_low = entries[index]["id_low"]
        slot = home_slot(slots, id_low)
        while slots[slot]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        slots[slot] = (id_low & 0xFFFFFFFF & ~mask) | (index + 1)
