"""Durations as people write them: "500ms", "10m", "1h30m"."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

from bandit_worker.core.errors import BanditError
from bandit_worker.messages.timestamps import parse_timestamp

_UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
_PART = r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h|d) ?"
_LONGEST_MS = 3650 * _UNIT_MS["d"]


def parse_duration(text: object) -> timedelta:
    if isinstance(text, timedelta):
        text = format_duration(text)
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError('write a duration in quotes with its unit (ms, s, m, h or d), as in "10m"')
    total_ms = sum(float(amount) * _UNIT_MS[unit] for amount, unit in re.findall(_PART, text))
    if total_ms > _LONGEST_MS:
        raise ValueError("a duration can be at most ten years")
    return timedelta(milliseconds=round(total_ms))


def format_duration(span: timedelta) -> str:
    total_ms = span // timedelta(milliseconds=1)
    if not total_ms:
        return "0s"
    return next(f"{total_ms // size}{unit}" for unit, size in _UNIT_MS.items() if total_ms % size == 0)


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration, return_type=str),
    WithJsonSchema({"type": "string", "pattern": f"^({_PART})+$"}),
]


def parse_time_or_age(flag: str, text: str) -> datetime:
    try:
        return datetime.now(UTC) - parse_duration(text) if text[-1:] in "smhd" else parse_timestamp(text)
    except ValueError:
        raise BanditError(
            f"{flag} is {text!r}. Give a time such as 2027-01-02T09:00Z, or an age such as 7d."
        ) from None
