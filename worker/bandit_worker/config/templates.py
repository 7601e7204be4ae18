"""A table of `[experiments]` whose name has a `*` is a template, for every experiment that it matches."""

import re
from collections.abc import Collection
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache

ARCHIVE_AFTER = timedelta(days=7)


def is_template(table: str) -> bool:
    return "*" in table


def table_of(experiment: str, tables: Collection[str]) -> str | None:
    """The one of its own name, or else the matching template that spells out the most."""
    if experiment in tables:
        return experiment
    if is_template(experiment):  # no experiment has such a name
        return None
    matching = (each for each in tables if is_template(each) and fnmatchcase(experiment, _escaped(each)))
    return min(matching, key=lambda each: (each.count("*") - len(each), each), default=None)


@cache
def _escaped(template: str) -> str:
    return re.sub(r"[?[]", r"[\g<0>]", template)
