"""A record's values, each under the path that a config would give for it."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bandit_worker.config.paths import KEY, literal, quoted
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.pipeline.ingest.codecs.json import parse_object

_MOST_LEAVES, _MOST_DEPTH, _LONGEST_PATH = 500, 12, 500
_PAIR_NAMES = ("key", "name", "Key", "Name", "k")
_PAIR_VALUE = re.compile("(?i)v|.*values?")


def spelled(value: object) -> str:
    """As a literal of JMESPath."""
    is_simple = isinstance(value, str) and value.isprintable() and not re.search("['\"`\\\\]", value)
    return f"'{value}'" if is_simple else literal(value)


@lru_cache(maxsize=1 << 14)
def _inside(path: str, key: str) -> str | None:
    if not key or re.search(r'["\\\x00-\x1f]', key):  # which the codecs cannot select
        return None
    return f"{path}.{quoted(key)}" if path else quoted(key)


def _pair_name(elements: list[Any]) -> str | None:
    """The key under which each element has its name, if this is a list of names and values."""
    first = elements[0]
    if not isinstance(first, dict) or len(first) > 3 or not any(map(_PAIR_VALUE.fullmatch, first)):
        return None
    name = next((each for each in _PAIR_NAMES if each in first), None)
    is_named = all(isinstance(each, dict) and isinstance(each.get(name), str) for each in elements)
    return name if is_named else None


class Leaves:
    def __init__(self, value: object, path: str = "") -> None:
        self.values: dict[str, Any] = {}
        """Of a list, those of its first element. A list of integers is a value too: it may be a time."""
        self.lists: dict[str, list[Any]] = {}
        self._add(value, path, "", 0)
        if not path and (key := self.values.get(KEY, "")).startswith("{"):
            with suppress(InvalidRecordError):
                inner = parse_object(key.encode())
                del self.values[KEY]
                self._add(inner, KEY, "", 0)

    def _add(self, value: object, path: str, ending: str, depth: int) -> None:
        is_past_limits = depth > _MOST_DEPTH or len(path) > _LONGEST_PATH or len(self.values) >= _MOST_LEAVES
        if value is None or is_past_limits:
            return
        if isinstance(value, dict):
            for key, each in value.items():
                if inside := _inside(path, key):
                    self._add(each, inside, ending, depth + 1)
        elif not isinstance(value, list):
            self.values[path + ending] = value
        elif not value or ending:
            return
        elif name := _pair_name(value):
            for pair in value:
                rest = {key: each for key, each in pair.items() if key != name}
                self._add(rest, f"{path}[?{name} == {spelled(pair[name])}]", " | [0]", depth + 1)
        else:
            self.lists[path] = value
            if all(type(each) is int for each in value):
                self.values[path] = value
            self._add(value[0], f"{path}[0]", "", depth + 1)
