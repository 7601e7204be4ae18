"""Event time is an integer count of microseconds since 1970 everywhere inside the worker."""

from datetime import UTC, datetime, timedelta

MILLISECOND = 1_000
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# Far enough from the ends of int64 that adding or subtracting a time cannot overflow.
NEVER = -(1 << 61)
FOREVER = 1 << 61

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def micros(span: timedelta) -> int:
    return span // timedelta.resolution


def from_datetime(moment: datetime) -> int:
    return micros(moment - EPOCH)


def to_datetime(time: int) -> datetime:
    return EPOCH + timedelta(microseconds=time)
