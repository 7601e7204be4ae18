"""What a value in a context means for a feature. Anything that makes no sense for it is missing."""

import math


def as_number(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_category(value: object) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):  # a column of whole numbers with gaps, in a data frame
        return str(int(value) if value.is_integer() else value)
    return None if value is None else str(value)
