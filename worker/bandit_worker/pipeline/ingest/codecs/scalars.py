"""A binary format's scalars as JSON would have them: as tokens, and as objects for the slow path."""

import math
from base64 import b64encode

import numpy as np

from bandit_worker.columns.kernel import Bytes, Row, inlined, kernel
from bandit_worker.columns.memory import copy_bytes, is_ascii, load_word, sign_extend
from bandit_worker.columns.tokens import BOOLEAN, FLOAT, INTEGER, NULL, TEXT, UNKNOWN, UNSIGNED, set_token
from bandit_worker.columns.varints import unzigzag
from bandit_worker.pipeline.ingest.codecs.binary import Output
from bandit_worker.pipeline.ingest.codecs.plan import (
    BINARY,
    BOOL,
    CLOSED_ENUM,
    DECIMAL,
    ENUM,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    NANOSECONDS,
    NOTHING,
    SINT32,
    SINT64,
    STRING,
    TIME,
    UINT32,
    UINT64,
    UUID,
    Plan,
    find_number,
)

_BASE64 = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", np.uint8)
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_PADDING, _DASH = b"=-"
_EXACT_POWERS = np.array([float(10**exponent) for exponent in range(23)])
_LOW_HALF = 0xFFFFFFFF
_MAX_DECIMAL_DIGITS = 150


def as_base64(value: bytes) -> str:
    """As Kafka Connect and Protobuf write bytes in JSON, so that such an id joins across formats."""
    return b64encode(value).decode()


def as_number(unscaled: bytes, scale: int) -> float:
    """Of a decimal. One that is absurdly long is not a number, which matters only if it is used."""
    whole = int.from_bytes(unscaled, signed=True)
    if abs(whole) >= 10**_MAX_DECIMAL_DIGITS or abs(scale) > _MAX_DECIMAL_DIGITS:
        return math.nan
    number: float = whole / 10**scale if scale > 0 else whole * 10**-scale
    return number


@inlined
def load_little_endian(data: Bytes, at: int, size: int) -> int:
    """Of 4 or 8 bytes."""
    if size == 8:
        return load_word(data, at)
    return int(np.int64(data[at]) | data[at + 1] << 8 | data[at + 2] << 16 | data[at + 3] << 24)


@inlined
def is_utf8(data: Bytes, start: int, end: int) -> bool:
    return is_ascii(data, start, end) or _is_well_formed(data, start, end)


@kernel
def _is_well_formed(data: Bytes, at: int, end: int) -> bool:
    """Table 3-7 of the Unicode standard."""
    while at < end:
        lead, at = data[at], at + 1
        if lead < 0x80:
            continue
        more = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if not 0xC2 <= lead <= 0xF4 or at + more > end:
            return False
        least = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        most = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        for _ in range(more):
            if not least <= data[at] <= most:
                return False
            at, least, most = at + 1, 0x80, 0xBF
    return True


@inlined
def write_scalar(
    plan: Plan, output: Output, node: Row, token: Row, value: int, data: Bytes, end: int, scale: int
) -> None:
    """`value` is a number's bits, or else how many bytes before `end` it has."""
    kind = node["kind"]
    if kind == INT64:
        set_token(token, INTEGER, value, 0)
    elif kind in (STRING, BINARY, UUID):
        at, size = output.text_end[0], value
        if kind == STRING:
            copy_bytes(output.text, at, data, end - size, size)
        else:
            size = _spell(kind, data[end - size : end], output.text[at:])
        output.text_end[0] += size
        set_token(token, TEXT, at, size)
    elif kind in (FLOAT32, FLOAT64):
        set_token(token, FLOAT, value if kind == FLOAT64 else _widened(value), 0)
    elif kind in (ENUM, CLOSED_ENUM):
        edge = find_number(plan, node, sign_extend(value, 4))
        if edge < 0:
            set_token(token, INTEGER, sign_extend(value, 4), 0)
        else:
            set_token(token, TEXT, plan.edges[edge]["text"], plan.edges[edge]["size"])
    elif kind == DECIMAL:
        write_decimal(token, data[end - value : end], scale)
    elif kind == TIME:
        write_time(token, value, scale, 0)
    elif kind in (NOTHING, BOOL):
        set_token(token, BOOLEAN if kind == BOOL else NULL, kind == BOOL and value != 0, 0)
    else:
        set_token(token, UNSIGNED if kind == UINT64 and value < 0 else INTEGER, _integer(kind, value), 0)


@inlined
def _bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


@inlined
def _widened(bits: int) -> int:
    return _bits(float(np.uint32(bits).view(np.float32)))


@inlined
def _integer(kind: int, value: int) -> int:
    if kind in (UINT32, SINT32):
        value &= _LOW_HALF
    if kind in (SINT32, SINT64):
        return unzigzag(value)
    return sign_extend(value, 4) if kind == INT32 else value // 1000 if kind == NANOSECONDS else value


@inlined
def write_time(token: Row, count: int, unit: int, microseconds: int) -> None:
    fits = abs(float(count) * unit) < 9e18
    set_token(token, INTEGER if fits else UNKNOWN, count * unit + microseconds, 0)


@kernel
def write_decimal(token: Row, unscaled: Bytes, scale: int) -> None:
    """A quotient is rounded rightly if both its terms are exact as floats (Clinger, 1990)."""
    set_token(token, UNKNOWN, 0, 0)
    high = -1 if len(unscaled) and unscaled[0] >= 0x80 else 0
    low = high & _LOW_HALF
    for byte in unscaled:
        if abs(high) >= 1 << 54:
            return
        high, low = high << 8 | low >> 24, (low << 8 | byte) & _LOW_HALF
    if scale == 0 and abs(high) < 1 << 31:
        set_token(token, INTEGER, high << 32 | low, 0)
    elif 0 < scale < len(_EXACT_POWERS):
        while abs(high) >= 1 << 21:  # a scale such as Spark's 18 mostly adds zeros
            high, low = high // 10, (high % 10) << 32 | low
            if low % 10 or not scale:
                return
            low, scale = low // 10, scale - 1
        set_token(token, FLOAT, _bits((high << 32 | low) / _EXACT_POWERS[scale]), 0)


@kernel
def _spell(kind: int, value: Bytes, text: Bytes) -> int:
    at = 0
    if kind == UUID:
        for index in range(len(value)):
            if index in (4, 6, 8, 10):
                text[at], at = _DASH, at + 1
            text[at], text[at + 1], at = _HEX[value[index] >> 4], _HEX[value[index] & 15], at + 2
        return at
    for start in range(0, len(value), 3):
        bits, size = 0, min(len(value) - start, 3)
        for index in range(size):
            bits |= value[start + index] << (16 - 8 * index)
        for index in range(4):
            text[at], at = _BASE64[bits >> (18 - 6 * index) & 63] if index <= size else _PADDING, at + 1
    return at
