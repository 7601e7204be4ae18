"""Reads an `eligible_sketch`, COUNT.DIGEST.KEYS, where it lies. Only the key that is wanted is decoded."""

import string

import numpy as np

from bandit_worker.columns.kernel import Bools, Bytes, Row, Table, inlined, kernel
from bandit_worker.columns.tokens import TEXT

_DOT, _PAD, _ZERO, _NINE, _A, _F = b".=09af"
_MOST_DIGITS, _DIGEST_SIZE, _MOST_KEYS = 9, 8, 240
_SEXTETS = np.zeros(256, np.int64)
_SEXTETS[list(f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode())] = range(64)


def malformed_sketches(tokens: Table, column: int, text: Bytes) -> Bools:
    """For each row, whether it has text there that `Impression` would not take for one."""
    is_malformed = np.empty(len(tokens), np.bool_)
    _check(np.ascontiguousarray(tokens), column, text, is_malformed)
    return is_malformed


@kernel
def _check(tokens: Table, column: int, text: Bytes, is_malformed: Bools) -> None:
    for index in range(len(tokens)):
        token = tokens[index, column]
        start, end = token["value"], token["value"] + token["size"]
        is_malformed[index] = token["kind"] == TEXT and not _is_sketch(text[start:end])


@inlined
def _read_count(sketch: Bytes) -> tuple[int, int]:
    """The number, and where it ends."""
    count = end = 0
    while end < min(len(sketch), _MOST_DIGITS) and _ZERO <= sketch[end] <= _NINE:
        count, end = 10 * count + sketch[end] - _ZERO, end + 1
    return count, end


@inlined
def _read_digest(sketch: Bytes, dot: int) -> int:
    """-1 unless it is hexadecimal."""
    digest = 0
    for letter in sketch[dot + 1 : dot + 1 + _DIGEST_SIZE]:
        if not (_ZERO <= letter <= _NINE or _A <= letter <= _F):
            return -1
        digest = 16 * digest + (letter - _ZERO if letter <= _NINE else letter - _A + 10)
    return digest


@inlined
def _is_base64(letters: Bytes) -> bool:
    """Bytes wrap round, and there is no branch, so that it is vectorised."""
    is_valid = True
    for at in range(len(letters)):
        letter = letters[at]
        is_letter = np.uint8(np.uint8(letter | 0x20) - _A) < np.uint8(26)
        is_valid &= bool(is_letter | (np.uint8(letter - ord("/")) < np.uint8(11)) | (letter == ord("+")))
    return is_valid


@inlined
def _key_count(keys: Bytes) -> int:
    return len(keys) * 3 // 16


@kernel
def _is_sketch(sketch: Bytes) -> bool:
    arms, dot = _read_count(sketch)
    keys = sketch[dot + _DIGEST_SIZE + 2 :]
    count = _key_count(keys)
    if not (0 < count <= min(arms, _MOST_KEYS) and len(keys) == (4 * count + 2) // 3 * 4):
        return False
    if sketch[0] == _ZERO or sketch[dot] != _DOT or sketch[dot + _DIGEST_SIZE + 1] != _DOT:
        return False
    end = (32 * count + 5) // 6
    for letter in keys[end:]:
        if letter != _PAD:
            return False
    return _read_digest(sketch, dot) >= 0 and _is_base64(keys[:end])


@kernel
def sketch_digest(data: Bytes, token: Row) -> int:
    sketch = data[token["value"] : token["value"] + token["size"]]
    return _read_digest(sketch, _read_count(sketch)[1])


@inlined
def pick_from_sketch(data: Bytes, token: Row, luck: int) -> tuple[int, int]:
    """How many arms were eligible, and the key that this large random number picks."""
    sketch = data[token["value"] : token["value"] + token["size"]]
    count, dot = _read_count(sketch)
    keys = sketch[dot + _DIGEST_SIZE + 2 :]
    first, key = 32 * (luck % _key_count(keys)), 0
    for byte in range(4):
        at, skipped = divmod(first + 8 * byte, 6)
        key |= ((_SEXTETS[keys[at]] << 6 | _SEXTETS[keys[at + 1]]) >> 4 - skipped & 0xFF) << 8 * byte
    return count, key
