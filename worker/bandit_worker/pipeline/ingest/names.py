"""Ids and names, from a record's tokens. 7 and "7" hash alike, and so do true and "true"."""

import numpy as np

from bandit_worker.columns.hashing import hash_bytes
from bandit_worker.columns.kernel import Bytes, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import copy_bytes
from bandit_worker.columns.tokens import BOOLEAN, INTEGER, NULL, TEXT, UNSIGNED, texts_of
from bandit_worker.core.limits import MAX_ID_LENGTH, MAX_ID_PARTS
from bandit_worker.messages.events import ID_PART_SEPARATOR

SCRATCH_BYTES = MAX_ID_PARTS * (4 * MAX_ID_LENGTH + 1)
_TRUE, _FALSE = (np.frombuffer(word, np.uint8).copy() for word in (b"true", b"false"))
_SEPARATOR = ord(ID_PART_SEPARATOR)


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
def write_token(data: Bytes, token: Row, scratch: Bytes, at: int) -> int:
    """Spells a text, an integer or a boolean, and returns where it ends."""
    if token["kind"] == TEXT:
        copy_bytes(scratch, at, data, token["value"], token["size"])
        return int(at + token["size"])
    if token["kind"] == BOOLEAN:
        for letter in _TRUE if token["value"] else _FALSE:
            scratch[at] = letter
            at += 1
        return at
    return _write_digits(scratch, at, token["value"], token["kind"] == INTEGER and token["value"] < 0)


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
        end = write_token(data, token, scratch, end)
        scratch[end] = _SEPARATOR
        end += 1
    low, high = hash_bytes(scratch, 0, max(end - 1, 0), seed)
    return 0 < end - 1 <= MAX_ID_LENGTH, low, high


def token_texts(data: Bytes, tokens: Table) -> list[str]:
    if (tokens["kind"] == TEXT).all():
        return list(map(bytes.decode, texts_of(tokens, data).tolist()))
    if (tokens["kind"] == INTEGER).all():
        return list(map(str, tokens["value"].tolist()))
    return [token_text(data, *each) for each in tokens.tolist()]


def token_text(data: Bytes, kind: int, size: int, value: int) -> str:
    if kind == TEXT:
        return data[value : value + size].tobytes().decode()
    if kind == BOOLEAN:
        return "true" if value else "false"
    return str(value + (1 << 64) if kind == UNSIGNED else value)
