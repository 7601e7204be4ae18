"""Reads one record's leaves out of the MessagePack that `Layout.flatten` wrote."""

import numpy as np

from bandit_worker.columns.hashing import hash_bytes
from bandit_worker.columns.kernel import Bytes, Ints, Table, inlined, kernel, table_type
from bandit_worker.columns.memory import copy_bytes, load_big_endian, sign_extend
from bandit_worker.limits import MAX_ID_LENGTH, MAX_ID_PARTS
from bandit_worker.messages.events import ID_PART_SEPARATOR

NULL, INTEGER, UNSIGNED, FLOAT, BOOLEAN, TEXT, CONTAINER = range(7)

# `value` is a number's bits, or where a text starts.
TOKEN = table_type("kind", "value", "size")
SCRATCH_BYTES = MAX_ID_PARTS * (4 * MAX_ID_LENGTH + 1)
_SEPARATOR = ord(ID_PART_SEPARATOR)


@inlined
def _read_token(data: Bytes, at: int) -> tuple[int, int, int, int]:
    """Kind, value, size and the next position. A container's size is the number of tokens in it."""
    marker = int(np.int64(data[at]))
    at += 1
    if marker == 0xC0:
        return NULL, 0, 0, at
    if 0xA0 <= marker <= 0xBF:
        return TEXT, at, marker & 31, at + (marker & 31)
    if marker <= 0x7F or marker >= 0xE0:
        return INTEGER, sign_extend(marker, 1), 0, at
    if 0xD9 <= marker <= 0xDB:
        width = 1 << (marker - 0xD9)
        size = load_big_endian(data, at, width)
        return TEXT, at + width, size, at + width + size
    if 0xCC <= marker <= 0xD3:
        width = 1 << (marker & 3)
        value = load_big_endian(data, at, width)
        if marker >= 0xD0:
            return INTEGER, sign_extend(value, width), 0, at + width
        return INTEGER if value >= 0 else UNSIGNED, value, 0, at + width
    if marker == 0xCB:
        return FLOAT, load_big_endian(data, at, 8), 0, at + 8
    if marker <= 0x9F:
        return CONTAINER, 0, (marker & 15) * (2 if marker <= 0x8F else 1), at
    if marker <= 0xC3:
        return BOOLEAN, marker & 1, 0, at
    width = 2 << (marker & 1)
    return CONTAINER, 0, load_big_endian(data, at, width) * (2 if marker >= 0xDE else 1), at + width


@inlined
def read_leaves(data: Bytes, at: int, gaps: Ints, tokens: Table) -> int:
    """Fill `tokens` from the record at `at`, and return where the next one starts."""
    for leaf in range(len(gaps)):
        kind, value, size, at = _read_token(data, at + gaps[leaf])
        token = tokens[leaf]
        token["kind"], token["value"], token["size"] = kind, value, size
        if kind == CONTAINER:  # it holds only scalars
            for _ in range(size):
                at = _read_token(data, at)[3]
    return at


@inlined
def as_float(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


@kernel
def _write_digits(scratch: Bytes, at: int, value: int, negative: bool) -> int:
    magnitude, ten = np.uint64(-value if negative else value), np.uint64(10)
    if negative:
        scratch[at] = ord("-")
        at += 1
    end, rest = at + 1, magnitude // ten
    while rest:
        end, rest = end + 1, rest // ten
    for index in range(end - 1, at - 1, -1):
        scratch[index] = np.uint64(ord("0")) + magnitude % ten
        magnitude //= ten
    return end


@inlined
def hash_name(data: Bytes, tokens: Table, leaves: Ints, seed: int, scratch: Bytes) -> tuple[bool, int, int]:
    """Whether the leaves spell a name or id, and its hash. `leaves` ends at the first -1."""
    first = tokens[leaves[0]]
    if first["kind"] == TEXT and leaves[1] < 0:
        low, high = hash_bytes(data, first["value"], first["size"], seed)
        return True, low, high
    return _hash_parts(data, tokens, leaves, seed, scratch)


@kernel
def _hash_parts(data: Bytes, tokens: Table, leaves: Ints, seed: int, scratch: Bytes) -> tuple[bool, int, int]:
    end = 0
    for leaf in leaves:
        if leaf < 0:
            break
        token = tokens[leaf]
        if token["kind"] == NULL:
            return False, 0, 0
        if token["kind"] == TEXT:
            copy_bytes(scratch, end, data, token["value"], token["size"])
            end += token["size"]
        else:
            end = _write_digits(scratch, end, token["value"], token["kind"] == INTEGER and token["value"] < 0)
        scratch[end] = _SEPARATOR
        end += 1
    low, high = hash_bytes(scratch, 0, max(end - 1, 0), seed)
    return 0 < end - 1 <= MAX_ID_LENGTH, low, high


def token_text(data: Bytes, kind: int, value: int, size: int) -> str:
    if kind == TEXT:
        return data[value : value + size].tobytes().decode()
    return str(value + (1 << 64) if kind == UNSIGNED else value)
