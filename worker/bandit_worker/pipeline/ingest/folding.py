"""`feature_values.fold`, compiled: it works on UTF-8, by a table drawn from Python's own."""

from functools import cache

import numpy as np

from bandit_worker.columns.kernel import Bytes, Table, inlined, kernel, table_type

# Each character that folding changes or strips, in order. Both are UTF-8, read as a big-endian number.
FOLD = table_type("character", "folded", "size", "is_space")
_SPACE, _ASCII, _PAST_CASED = 0x20, 0x80, 0x20000


@cache
def fold_table() -> Table:
    """It starts with all of ASCII, which therefore needs no search."""
    rows = []
    for each in map(chr, range(_PAST_CASED)):
        if each.casefold() != each or each.isspace() or each.isascii():
            folded = each.casefold().encode()
            rows.append((int.from_bytes(each.encode()), int.from_bytes(folded), len(folded), each.isspace()))
    return np.array(rows, FOLD)


@inlined
def _read_character(data: Bytes, at: int) -> tuple[int, int]:
    character, size = 0, 1 + (data[at] >= 0xC0) + (data[at] >= 0xE0) + (data[at] >= 0xF0)
    for index in range(at, at + size):
        character = character << 8 | data[index]
    return character, size


@inlined
def _fold(folds: Table, character: int, size: int) -> tuple[int, int, int]:
    """What the character becomes, its size then, and whether it is a space."""
    low, high = min(character, _ASCII), character if character < _ASCII else len(folds) - 1
    while low < high:
        middle = (low + high) >> 1
        if folds[middle]["character"] < character:
            low = middle + 1
        else:
            high = middle
    row = folds[low]
    if row["character"] == character:
        return row["folded"], row["size"], row["is_space"]
    return character, size, 0


@kernel
def write_folded(data: Bytes, start: int, end: int, folds: Table, out: Bytes) -> int:
    """Returns the size of the folded text, or -1 if it does not fit."""
    written = kept = 0
    # First what needs no table: ASCII, unless it starts with a space, up to the last visible character.
    for byte in data[start : min(end, start + len(out))]:
        if byte >= _ASCII or (byte <= _SPACE and not written):
            break
        out[written] = byte | _SPACE if ord("A") <= byte <= ord("Z") else byte
        written += 1  # noqa: SIM113, since the loop may end before it
        kept = written if byte > _SPACE else kept
    start, written = start + kept, kept
    while start < end and kept <= len(out):
        character, size = _read_character(data, start)
        folded, folded_size, is_space = _fold(folds, character, size)
        start += size
        if written or not is_space:
            for index in range(min(folded_size, len(out) - written)):
                out[written + index] = folded >> 8 * (folded_size - 1 - index) & 0xFF
            written += folded_size
        if not is_space:
            kept = written
    return kept if kept <= len(out) else -1
