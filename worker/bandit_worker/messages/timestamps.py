"""Every spelling of an event's time."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Annotated

from pydantic import BeforeValidator, ValidationInfo, WithJsonSchema

from bandit_worker.core.limits import MAX_TIME_LENGTH
from bandit_worker.core.numbers import plain_digits
from bandit_worker.core.units import EPOCH, to_datetime
from bandit_worker.messages.dates import UnclearTimeError, parse_date

UNIX_SECONDS = "%s"
"""The `time_format` that takes any number for seconds since 1970."""
DIRECTIVE_DIGITS = {"Y": 4, "y": 2, "m": 2, "d": 2, "H": 2, "M": 2, "S": 2}

_FIRST_UNIX_S, _LAST_UNIX_S = 631_152_000, 4_102_444_800  # 1990 and 2100
_NUMBER = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?([eE]\+?[0-9]{1,2})?")
_NOT_A_TIME = (
    'not a time; write ISO 8601, as in "2027-01-02T09:00:00Z", or Unix time in s, ms, µs or ns, or set '
    "time_format"
)


def unit_in_nanoseconds(unix_time: float) -> int:
    """The unit that makes it a time from 1990 to 2099, or 0. Other digits may be a date or a count."""
    for unit in (1_000_000, 1_000_000_000, 1_000, 1):
        if _FIRST_UNIX_S * (1e9 / unit) <= unix_time < _LAST_UNIX_S * (1e9 / unit):
            return unit
    return 0


def parse_timestamp(value: object, time_format: str | None = None) -> datetime:
    """Raises ValueError, with the remedy."""
    if isinstance(value, datetime):
        moment = value
    elif isinstance(value, list):
        moment = _from_parts(value)
    elif (
        isinstance(value, bool)
        or not isinstance(value, str | int | float)
        or len(text := str(value).strip()) > MAX_TIME_LENGTH
    ):
        raise ValueError(_NOT_A_TIME)
    elif time_format and time_format != UNIX_SECONDS:
        moment = _from_format(text.removesuffix(".0") if digits_in(time_format) else text, time_format)
    elif (number := _as_number(text) if isinstance(value, str) else value) is not None:
        moment = _from_number(number, time_format)
    else:
        moment = _from_text(text)
    if (moment := moment if moment.tzinfo else moment.replace(tzinfo=UTC)) < EPOCH:
        raise ValueError("the time is before 1970")
    return moment


def check_time_format(time_format: str) -> str:
    """It must give back the date that it wrote."""
    sample = datetime(2027, 11, 23, 14, 5, 6, tzinfo=UTC)
    with suppress(ValueError, re.error):
        if time_format == UNIX_SECONDS:
            return time_format
        found = _from_format(sample.strftime(time_format), time_format)
        if found.date() == sample.date() and found.hour in (0, sample.hour):
            return time_format
    raise ValueError(
        'must have a year, a month and a day as strptime writes them, and %p beside %I, as in "%d/%m/%Y '
        '%H:%M:%S"'
    )


@cache
def digits_in(time_format: str) -> int:
    """How many a time has, if the format is nothing but digits; else 0."""
    is_digits = re.fullmatch(f"(%[{''.join(DIRECTIVE_DIGITS)}])+", time_format)
    return sum(map(DIRECTIVE_DIGITS.__getitem__, time_format[1::2])) if is_digits else 0


def _as_number(text: str) -> Decimal | None:
    with suppress(ValueError):
        if _NUMBER.fullmatch(digits := plain_digits(text)):
            return Decimal(digits)
    return None


def _from_number(number: float | Decimal, time_format: str | None) -> datetime:
    if not 0 <= number < (_LAST_UNIX_S if time_format else 2**63):
        raise ValueError(_NOT_A_TIME)
    if unit := 1_000_000_000 if time_format else unit_in_nanoseconds(float(number)):
        # A float is the nearest to what was meant, so it is rounded; exact digits are cut.
        return to_datetime(
            round(number * (unit / 1000)) if isinstance(number, float) else int(number * unit) // 1000
        )
    if re.fullmatch(r"(19|20)[0-9]{12}", digits := str(number).removesuffix(".0")):
        with suppress(ValueError):
            return _from_format(digits, "%Y%m%d%H%M%S")
    raise ValueError(
        "not a Unix time from 1990 to 2099 in s, ms, µs or ns; if the digits are a date, set time_format, as "
        f'in "%Y%m%d" or "%y%m%d%H", and if they are seconds since 1970, set it to "{UNIX_SECONDS}"'
    )


def _from_text(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    try:
        return parse_date(text)
    except UnclearTimeError:
        raise
    except ValueError:
        raise ValueError(_NOT_A_TIME) from None


def _from_parts(parts: list[object]) -> datetime:
    """Jackson's form of a Java time, which leaves out seconds and nanoseconds that are zero."""
    numbers = [each for each in parts if type(each) is int]
    if len(parts) == len(numbers) and len(parts) in (3, 5, 6, 7):
        year, month, day, hour, minute, second, nanoseconds = [*numbers, 0, 0, 0, 0][:7]
        with suppress(ValueError, OverflowError):
            return datetime(year, month, day, hour, minute, second, nanoseconds // 1000, UTC)
    raise ValueError(_NOT_A_TIME)


def _from_format(text: str, time_format: str) -> datetime:
    # strptime would find a reading for too few digits, and would take this machine's zone for UTC.
    width = digits_in(time_format)
    if len(text) >= width - 1 and ("%Z" not in time_format or re.search("UTC|GMT", text)):
        padded = re.sub(r"(?<=[.,][0-9]{6})[0-9]+", "", text.zfill(width))  # a number loses a leading zero
        with suppress(ValueError):
            return datetime.strptime(padded, time_format)
    # A typed column or field arrives as ISO 8601, whatever the format of the others.
    if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text) and not time_format.startswith("%Y-%d"):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    raise ValueError(f'does not fit time_format = "{time_format}"')


def _validate(value: object, info: ValidationInfo) -> datetime:
    return parse_timestamp(value, (info.context or {}).get("time_format"))


_SCALARS = [{"type": each} for each in ("integer", "number", "string")]
_SCHEMA = {"anyOf": [*_SCALARS, {"type": "array", "items": {"type": "integer"}}]}
Timestamp = Annotated[datetime, BeforeValidator(_validate), WithJsonSchema(_SCHEMA)]
