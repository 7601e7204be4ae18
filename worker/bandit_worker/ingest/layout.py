"""The fast path's first half: JSON becomes MessagePack with a fixed layout, without Python for each record.

msgspec parses and checks the records, with types derived from the pydantic models' JSON Schema. It may
refuse what pydantic would take, never the reverse. A refused record comes out with every field null.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Bytes, as_bytes
from bandit_worker.columns.slices import Slices
from bandit_worker.config.fields import Path
from bandit_worker.ingest.lines import as_lines
from bandit_worker.messages.events import JsonSchema

_Result = TypeVar("_Result")

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": None}
_BOUNDS = {
    "minimum": ("ge", max),
    "exclusiveMinimum": ("gt", max),
    "minLength": ("min_length", max),
    "maximum": ("le", min),
    "maxLength": ("max_length", min),
}
_REFUSALS = (msgspec.MsgspecError, ValueError, OverflowError, RecursionError)


def _options(schema: JsonSchema) -> dict[str, JsonSchema]:
    if "anyOf" not in schema:
        return {schema["type"]: schema}
    return {kind: option for each in schema["anyOf"] for kind, option in _options(each).items()}


def _type_for(schemas: list[JsonSchema]) -> Any:
    """What satisfies all the schemas: one JSON value may feed several fields."""
    options, members = [_options(schema) for schema in schemas], [type(None)]
    for kind in set.intersection(*map(set, options)) - {"null"}:
        alike = [each[kind] for each in options]
        member: Any
        if kind == "array":
            member = list[_required([each["items"] for each in alike])]  # type: ignore[misc]
        elif kind == "object":
            member = dict[str, _type_for([each["additionalProperties"] for each in alike])]  # type: ignore[misc]
        else:
            member = _bounded(_SCALARS[kind], alike)
        members.append(member)
    return reduce(operator.or_, members)


def _required(schemas: list[JsonSchema]) -> Any:
    return reduce(operator.or_, (each for each in _type_for(schemas).__args__ if each is not type(None)))


def _bounded(scalar: Any, schemas: list[JsonSchema]) -> Any:
    bounds: dict[str, Any] = {
        name: tightest(schema[keyword] for schema in schemas if keyword in schema)
        for keyword, (name, tightest) in _BOUNDS.items()
        if any(keyword in schema for schema in schemas)
    }
    return Annotated[scalar, msgspec.Meta(**bounds)]


def _struct(leaves: Mapping[Path, Any], default: object) -> Any:
    fields: list[Any] = []
    names = {}
    for key in dict.fromkeys(path[0] for path in leaves):
        attribute = f"field_{len(fields)}"
        names[attribute] = key
        if (key,) in leaves:
            fields.append((attribute, leaves[key,], default))
        else:
            inner = _struct({path[1:]: kind for path, kind in leaves.items() if path[0] == key}, default)
            fields.append((attribute, inner, inner()))
    return msgspec.defstruct("Event", fields, rename=names, frozen=True, gc=False)


def _map_or(function: Callable[[Any], _Result], items: Iterable[Any], fallback: _Result) -> list[_Result]:
    results: list[_Result] = []
    remaining = map(function, items)
    while True:
        try:
            results.extend(remaining)  # keeps what came before an exception
        except _REFUSALS:
            results.append(fallback)
        else:
            return results


class Layout:
    """Where the wanted fields are in the MessagePack that `flatten` returns."""

    def __init__(self, paths: Mapping[str, tuple[Path, ...]], schemas: Mapping[str, JsonSchema]) -> None:
        wanted: dict[Path, list[JsonSchema]] = {}
        for field, parts in paths.items():
            for path in parts:
                wanted.setdefault(path, []).append(schemas[field])
        leaves = {path: _type_for(wanted[path]) for path in sorted(wanted)}
        self._blank = _struct(leaves, None)()
        self._decoder = msgspec.json.Decoder(type(self._blank))
        self._encode = msgspec.msgpack.Encoder().encode

        # Null and true take one byte each, so two blanks differ just where the leaves are.
        nulls, trues = (as_bytes(self._encode(_struct(leaves, each)())) for each in (None, True))
        self.gaps = np.diff(np.flatnonzero(nulls != trues), prepend=-1) - 1
        """The bytes of keys and headers before each leaf."""
        self.leaves = {field: [list(leaves).index(path) for path in parts] for field, parts in paths.items()}
        """The leaves of each field: none, one, or the parts of a composite id."""

    def flatten(self, values: Slices) -> Bytes:
        """The records one after another."""
        events = self._parse(as_lines(values))
        try:
            array_header_size = 1 if len(events) < 16 else 3 if len(events) < 1 << 16 else 5
            return as_bytes(self._encode(events))[array_header_size:]
        except OverflowError:  # an integer wider than 64 bits
            return as_bytes(b"".join(_map_or(self._encode, events, self._encode(self._blank))))

    def _parse(self, lines: Slices) -> list[Any]:
        with suppress(*_REFUSALS):
            if len(events := self._decoder.decode_lines(lines.data.data)) == len(lines):
                return events
        return _map_or(self._decoder.decode, lines, self._blank)
