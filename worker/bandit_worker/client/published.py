"""Reads a published policy without stalling the application's other threads.

One call into pydantic holds the interpreter's lock throughout, so long lists are read in pieces. And tens of
thousands of objects that stay would set off a collection of the application's whole heap, so a large policy
is kept as its JSON, beside a chooser that holds a few flat lists.
"""

import time
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
from pydantic import TypeAdapter

from bandit_worker.decision.chooser import Chooser
from bandit_worker.messages.policy import ArmPolicy, Comparison, Policy

_MOST_BYTES_AT_ONCE = 100_000
_PIECE = 64  # elements, whose objects are gone before the collector takes them for old
_LISTS: dict[str, TypeAdapter[list[Any]]] = {
    "arms": TypeAdapter(list[ArmPolicy]),
    "comparisons": TypeAdapter(list[Comparison]),
}


def read_policy(value: bytes) -> Chooser:
    """Raises `ValueError`."""
    if len(value) <= _MOST_BYTES_AT_ONCE:
        return Chooser(Policy.model_validate_json(value))
    return _LargeChooser(value)


class _LargeChooser(Chooser):
    def __init__(self, value: bytes) -> None:
        fields = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
        self._lists = {name: fields[name] for name in _LISTS if name in fields}
        head = Policy.model_validate_json(msgspec.json.encode(fields | dict.fromkeys(self._lists, ())))
        deque(self._elements("comparisons"), maxlen=0)  # so that `policy` cannot fail later
        super().__init__(head, self._elements("arms"))

    @cached_property
    def policy(self) -> Policy:
        return self.head.model_copy(update={name: list(self._elements(name)) for name in self._lists})

    def _elements(self, name: str) -> Iterator[Any]:
        elements = msgspec.json.decode(self._lists.get(name, b"[]"), type=list[msgspec.Raw])
        for start in range(0, len(elements), _PIECE):
            time.sleep(0)  # lets a waiting thread in now, and not after the interpreter's 5 ms
            yield from _LISTS[name].validate_json(msgspec.json.encode(elements[start : start + _PIECE]))
