"""The common spellings of a timestamp, compiled. `parse_timestamp` gets any that this declines."""

import re
from collections.abc import Callable
from functools import cache

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Table, as_bytes, inlined, kernel
from bandit_worker.columns.tokens import FLOAT, INTEGER, LIST, TEXT, UNKNOWN, as_float, texts_of
from bandit_worker.core.limits import MAX_TIME_LENGTH
from bandit_worker.core.units import MINUTE, SECOND, from_datetime
from bandit_worker.messages.timestamps import (
    DIRECTIVE_DIGITS,
    digits_in,
    parse_timestamp,
    unit_in_nanoseconds,
)

DECLINED = -1
INSTANT = UNKNOWN + 1
"""The kind of a token that has been read as a time. Its value is in microseconds."""

_unit_in_nanoseconds = kernel(unit_in_nanoseconds)
_DASH, _COLON, _DOT, _PLUS, _SLASH, _SPACE, _PERCENT, _OPEN, _CLOSE, _T, _U, _C, _Z, _ZERO = b"-:.+/ %[]TUCZ0"
_YEAR, _SHORT_YEAR, _FRACTION = b"Yyf"
_DIRECTIVES = np.frombuffer(b"YmdHMSf", np.uint8).copy()
"""In the order of a time's parts."""
_NUMERIC_FORMAT = re.compile(rf"(%[{''.join(DIRECTIVE_DIGITS)}]|(?<=\.)%f$|[-/.:_T ])+")


def time_of(value: object, time_format: str | None = None) -> int:
    """Microseconds since 1970, or DECLINED."""
    try:
        return from_datetime(parse_timestamp(value, time_format))
    except ValueError:
        return DECLINED


def read_times(tokens: Table, text: Bytes, time_format: str | None = None) -> Ints:
    """Of texts and numbers, or DECLINED. What the kernels decline is parsed once for each distinct value."""
    times, tokens = np.full(len(tokens), DECLINED), np.ascontiguousarray(tokens)
    if time_format is None:
        _read_plain(tokens, text, times)
    elif _NUMERIC_FORMAT.fullmatch(time_format):
        scratch = np.empty(digits_in(time_format), np.uint8), np.empty(len(_DIRECTIVES), np.int64)
        _read_formatted(tokens, text, as_bytes(time_format.encode()), *scratch, times)
    read: Callable[[object], int] = cache(
        lambda each: time_of(each.decode() if isinstance(each, bytes) else each, time_format)
    )
    for kind in (TEXT, INTEGER, FLOAT):
        if len(rows := np.flatnonzero((times == DECLINED) & (tokens["kind"] == kind))):
            numbers = tokens["value"][rows].view(np.float64 if kind == FLOAT else np.int64)
            values = texts_of(tokens[rows], text) if kind == TEXT else numbers
            times[rows] = list(map(read, values.tolist()))
    return times


def read_time_lists(heads: Table, elements: Table) -> Ints:
    """Of lists such as [2027, 1, 2, 9, 0], or DECLINED."""
    times = np.full(len(heads), DECLINED)
    _read_lists(heads, elements, np.empty(len(_DIRECTIVES), np.int64), times)
    return times


def is_plain(tokens: Table, text: Bytes) -> bool:
    """Whether `token_time` reads these, to judge by the first. A wrong answer only costs time."""
    kind, _, _ = tokens.item(0)
    if kind != TEXT:
        return bool(kind != LIST)
    _read_plain(tokens[:1].copy(), text, times := np.empty(1, np.int64))
    return bool(times[0] != DECLINED)


@inlined
def _digits(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends. It may have up to 19 digits."""
    value = 0
    while at < end and 0 <= data[at] - _ZERO <= 9 and value < 900_000_000_000_000_000:
        value = 10 * value + (data[at] - _ZERO)
        at += 1
    return value, at


@inlined
def _field(data: Bytes, at: int, size: int, greatest: int) -> int:
    value, end = _digits(data, at, at + size)
    return value if end == at + size and value <= greatest else DECLINED


@inlined
def _fraction(data: Bytes, at: int, end: int, unit: int) -> tuple[int, int]:
    """The microseconds in a fraction of `unit` nanoseconds that may start at `at`, and where it ends."""
    if at + 1 >= end or data[at] != _DOT:
        return 0, at
    value, stop = _digits(data, at + 1, min(end, at + 10))
    if stop == at + 1:
        return 0, at
    for _ in range(stop - at - 1):
        unit //= 10
        if not unit:
            return 0, at
    return value * unit // 1000, stop


@inlined
def _whole_unix_time(value: int) -> int:
    unit = _unit_in_nanoseconds(float(value))
    return DECLINED if not unit else value // 1000 if unit == 1 else value * (unit // 1000)


@inlined
def _zone_offset(data: Bytes, at: int, end: int) -> tuple[bool, int]:
    if end > at and data[end - 1] == _CLOSE:  # Java adds [Europe/Paris] to the offset
        while end > at and data[end - 1] != _OPEN:
            end -= 1
        end -= 1
        if end <= at:
            return False, 0
    if end - at > 3 and data[at] == _SPACE:
        at += 1
        if end - at == 3 and data[at] == _U and data[at + 1] == _T and data[at + 2] == _C:
            return True, 0
    size = end - at
    if size == 0 or (size == 1 and data[at] == _Z):
        return True, 0
    if not (size == 3 or size == 5 or (size == 6 and data[at + 3] == _COLON)):
        return False, 0
    hours, minutes = _field(data, at + 1, 2, 23), 0 if size == 3 else _field(data, end - 2, 2, 59)
    sign = 1 if data[at] == _PLUS else -1 if data[at] == _DASH else 0
    return sign != 0 and hours >= 0 and minutes >= 0, sign * (60 * hours + minutes) * MINUTE


@inlined
def _days_since_1970(year: int, month: int, day: int) -> int:
    if month <= 2:  # in a year that starts in March, the leap day comes last
        year, month = year - 1, month + 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * (month - 3) + 2) // 5 + day - 719_469


@inlined
def _civil_time(year: int, month: int, day: int, hour: int, minute: int, second: int) -> int:
    if not (1970 <= year <= 9999 and 1 <= month <= 12 and 1 <= day <= 31):
        return DECLINED
    days = _days_since_1970(year, month, day)
    is_real = days < _days_since_1970(year + month // 12, month % 12 + 1, 1)
    if not (is_real and 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60):
        return DECLINED
    return (((24 * days + hour) * 60 + minute) * 60 + second) * SECOND


@inlined
def _time_of_parts(parts: Ints) -> int:
    """The last is in nanoseconds."""
    time = _civil_time(parts[0], parts[1], parts[2], parts[3], parts[4], parts[5])
    return int(time + parts[6] // 1000) if time != DECLINED and 0 <= parts[6] < 1000 * SECOND else DECLINED


@kernel
def _iso_time(data: Bytes, at: int, end: int) -> int:
    if not 19 <= end - at <= MAX_TIME_LENGTH or data[at + 4] != data[at + 7]:
        return DECLINED
    if data[at + 4] != _DASH and data[at + 4] != _SLASH:
        return DECLINED
    is_separated = data[at + 10] == _T or data[at + 10] == _SPACE
    if not is_separated or data[at + 13] != _COLON or data[at + 16] != _COLON:
        return DECLINED
    year, month, day = _field(data, at, 4, 9999), _field(data, at + 5, 2, 12), _field(data, at + 8, 2, 31)
    hour, minute = _field(data, at + 11, 2, 23), _field(data, at + 14, 2, 59)
    second = _field(data, at + 17, 2, 59)
    fraction, zone_at = _fraction(data, at + 19, end, 1000 * SECOND)
    has_zone, zone = _zone_offset(data, zone_at, end)
    time = _civil_time(year, month, day, hour, minute, second)
    return max(time + fraction - zone, DECLINED) if has_zone and time != DECLINED else DECLINED


@inlined
def token_time(data: Bytes, kind: int, value: int, size: int) -> int:
    """Microseconds since 1970, or DECLINED."""
    if kind == INTEGER:
        return _whole_unix_time(value)
    if kind == TEXT:
        return _text_time(data, value, size)
    if kind == FLOAT:
        unit = _unit_in_nanoseconds(as_float(value))
        return round(as_float(value) * (unit / 1000)) if unit else DECLINED
    return value if kind == INSTANT else DECLINED


@kernel
def _text_time(data: Bytes, value: int, size: int) -> int:
    whole, at = _digits(data, value, value + size)
    if at - value <= 4:
        return _iso_time(data, value, value + size)
    unit = _unit_in_nanoseconds(float(whole))
    fraction, end = _fraction(data, at, value + size, unit)
    is_read = unit != 0 and at <= value + 19 and end == value + size
    return _whole_unix_time(whole) + fraction if is_read else DECLINED


@kernel
def _read_plain(tokens: Table, text: Bytes, times: Ints) -> None:
    for index, token in enumerate(tokens):
        times[index] = token_time(text, token["kind"], token["value"], token["size"])


@kernel
def _formatted_time(data: Bytes, at: int, end: int, time_format: Bytes, width: int, parts: Ints) -> int:
    """As `strptime`, where that need not go back and take fewer digits."""
    parts[:], step = 0, 0
    if width and end - at != width:
        return DECLINED
    while step < len(time_format):
        if time_format[step] != _PERCENT:
            if at == end or data[at] != time_format[step]:
                return DECLINED
            at, step = at + 1, step + 1
            continue
        letter, step = time_format[step + 1], step + 2
        most = 4 if letter == _YEAR else 9 if letter == _FRACTION else 2
        value, stop = _digits(data, at, min(at + most, end))
        if stop - at < (most if letter in (_YEAR, _SHORT_YEAR) else 1):
            return DECLINED
        if letter == _SHORT_YEAR:
            letter, value = _YEAR, value + (2000 if value < 69 else 1900)
        for part in range(len(parts)):
            if _DIRECTIVES[part] == letter:
                parts[part] = value * 10 ** (most - (stop - at)) if letter == _FRACTION else value
        at = stop
    return _time_of_parts(parts) if at == end else DECLINED


@kernel
def _read_formatted(
    tokens: Table, text: Bytes, time_format: Bytes, digits: Bytes, parts: Ints, times: Ints
) -> None:
    """`digits` is as long as a time that is nothing but digits."""
    width = len(digits)
    for index, token in enumerate(tokens):
        value = token["value"]
        if token["kind"] == TEXT:
            times[index] = _formatted_time(text, value, value + token["size"], time_format, width, parts)
        elif token["kind"] == INTEGER and width and 10 ** (width - 2) <= value < 10**width:
            for at in range(width - 1, -1, -1):
                digits[at], value = _ZERO + value % 10, value // 10
            times[index] = _formatted_time(digits, 0, width, time_format, width, parts)


@kernel
def _read_lists(heads: Table, elements: Table, parts: Ints, times: Ints) -> None:
    for index, head in enumerate(heads):
        if head["kind"] == LIST and 3 <= head["size"] <= len(parts) and head["size"] != 4:
            parts[:] = 0
            for at in range(head["size"]):
                element = elements[head["value"] + at]
                parts[at] = element["value"] if element["kind"] == INTEGER else DECLINED
            times[index] = _time_of_parts(parts)
