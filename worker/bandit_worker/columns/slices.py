"""Cuts many values out of one buffer, faster than slicing or `readlines` can."""

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, as_bytes, inlined, kernel
from bandit_worker.columns.memory import copy_bytes

_HEADER_BYTES = 5
_NEWLINE, _SPACE, _TAB, _RETURN = b"\n \t\r"
_as_list = msgspec.msgpack.Decoder(list[bytes]).decode


def slices(data: Bytes, starts: Ints, sizes: Ints) -> list[bytes]:
    """They are written as a MessagePack array, from which msgspec makes the list."""
    framed = np.empty(int(sizes.sum()) + _HEADER_BYTES * (len(sizes) + 1), np.uint8)
    _frame(data, np.ascontiguousarray(starts), np.ascontiguousarray(sizes), framed)
    return _as_list(framed.data)


def line_spans(text: bytes) -> tuple[Ints, Ints]:
    """Each line's start and size, without the white space around it."""
    data = as_bytes(text)
    ends = np.flatnonzero(data == _NEWLINE)
    if not text.endswith(b"\n"):
        ends = np.append(ends, len(text))
    starts = np.append(0, ends[:-1] + 1)
    _trim(data, starts, ends)
    return starts, ends - starts


@inlined
def _is_space(byte: int) -> bool:
    return byte == _SPACE or _TAB <= byte <= _RETURN


@kernel
def _trim(data: Bytes, starts: Ints, ends: Ints) -> None:
    for line in range(len(starts)):
        while starts[line] < ends[line] and _is_space(data[ends[line] - 1]):
            ends[line] -= 1
        while starts[line] < ends[line] and _is_space(data[starts[line]]):
            starts[line] += 1


@inlined
def _write_header(framed: Bytes, at: int, marker: int, size: int) -> int:
    framed[at] = marker
    for byte in range(4):
        framed[at + 4 - byte] = (size >> (8 * byte)) & 0xFF
    return at + _HEADER_BYTES


@kernel
def _frame(data: Bytes, starts: Ints, sizes: Ints, framed: Bytes) -> None:
    at = _write_header(framed, 0, 0xDD, len(starts))
    for index in range(len(starts)):
        at = _write_header(framed, at, 0xC6, sizes[index])
        copy_bytes(framed, at, data, starts[index], sizes[index])
        at += sizes[index]
