"""pydantic's errors as one line for people."""

from collections.abc import Mapping

from pydantic import ValidationError

_SHOWN = 5


def describe_problems(error: ValidationError, names: Mapping[str, str] | None = None) -> str:
    """Each problem as "where: what", without the input. `names` renames top-level fields."""
    problems: dict[str, str] = {}
    for problem in error.errors(include_url=False, include_input=False):
        where = [str(step)[:80] for step in problem["loc"]]
        if where and names:
            where[0] = names.get(where[0], where[0])
        problems.setdefault(".".join(where), problem["msg"].removeprefix("Value error, "))
    lines = [f"{where}: {what}" if where else what for where, what in problems.items()]
    return "; ".join(lines[:_SHOWN]) + (f"; and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else "")
