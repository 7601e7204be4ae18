"""Integers of seven bits to a byte, as in Kafka's records, Avro and Protobuf."""

import numpy as np
from numba.extending import register_jitable

from bandit_worker.columns.kernel import Bytes, inlined

_MOST_BYTES = 10


@inlined
def read_varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The integer's 64 bits and the next position, which is past `end` if it does not fit."""
    if at < end and data[np.uint64(at)] < 0x80:
        return int(np.int64(data[np.uint64(at)])), at + 1
    value = shift = 0
    while at < end and shift < 64:
        byte = data[np.uint64(at)]
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at
    return 0, end + 1


@inlined
def unzigzag(value: int) -> int:
    return ((value >> 1) & 0x7FFFFFFFFFFFFFFF) ^ -(value & 1)


@inlined
def read_zigzag(data: Bytes, at: int, end: int) -> tuple[int, int]:
    value, at = read_varint(data, at, end)
    return unzigzag(value), at


@register_jitable  # type: ignore[untyped-decorator]
def _zigzag(value: int) -> int:
    return (value << 1) ^ (value >> 63)


@inlined
def zigzag_size(value: int) -> int:
    rest, size = _zigzag(value), 1
    while rest > 0x7F:
        rest, size = rest >> 7, size + 1
    return size


@register_jitable(forceinline=True, _nrt=False)  # type: ignore[untyped-decorator]
def write_zigzag(data: Bytes | bytearray, at: int, value: int) -> int:
    """Returns the next position."""
    rest = _zigzag(value)
    while rest > 0x7F:
        data[at] = rest & 0x7F | 0x80
        rest, at = rest >> 7, at + 1
    data[at] = rest
    return at + 1


def encode_zigzag(value: int) -> bytes:
    size = write_zigzag(encoded := bytearray(_MOST_BYTES), 0, value)
    return bytes(encoded[:size])
