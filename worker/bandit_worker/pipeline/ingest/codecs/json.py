"""JSON. msgspec parses and checks thousands of records in one call, into structs of the selected keys."""

from codecs import BOM_UTF8
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

from bandit_worker.columns.kernel import Bools, Bytes, Table
from bandit_worker.columns.objects import Route, SlotReader, list_token
from bandit_worker.columns.slices import Slices, runs
from bandit_worker.columns.tokens import UNKNOWN, TokenTable
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.limits import MAX_NESTING, MAX_RECORD_BYTES
from bandit_worker.pipeline.ingest.codecs.lines import as_lines
from bandit_worker.pipeline.ingest.document import ELEMENT, Document, Selection, Steps, scope_of
from bandit_worker.pipeline.ingest.records import Records

_REFUSALS = (msgspec.MsgspecError, ValueError, OverflowError, RecursionError)
_GLUE_BYTES = 18
# Parsed at once. Their objects stay in the processor's cache until they are read and freed.
_BLOCK_LINES, _BLOCK_BYTES = 2048, 1 << 20
_SCALAR = str | int | float | bool | None


class JsonCodec:
    def __init__(self, selection: Selection) -> None:
        self._selection, self._routes = selection, dict[Steps, Route]()
        wanted = [steps for columns in selection.scopes.values() for steps in columns]
        self._decoder = msgspec.json.Decoder(self._struct((), wanted))
        self._readers = {
            scope: SlotReader([self._routes[steps] for steps in columns])
            for scope, columns in selection.scopes.items()
        }

    def read(self, records: Records) -> Document:
        lines, is_declined = as_lines(records.values)
        growing = {
            scope: TokenTable(len(lines), len(each) + 1) for scope, each in self._selection.scopes.items()
        }
        text, end = np.empty_like(lines.data), 0
        for block in runs(lines.sizes, _BLOCK_BYTES, _BLOCK_LINES):
            end = self._add(self._parse_lines(lines.take(block), is_declined[block]), growing, text, end)
        tables = {scope: each.tokens for scope, each in growing.items()}
        if is_declined.any():
            tables[()]["kind"][is_declined, :-1] = UNKNOWN
        return Document(tables, text[:end])

    def parse(self, records: Records, index: int) -> dict[str, Any]:
        return parse_object(records.values[index])

    def _add(self, structs: list[Any], tables: dict[Steps, TokenTable], text: Bytes, end: int) -> int:
        """Returns the new end of the text."""
        added = dict[Steps, Table]()
        for scope, reader in self._readers.items():
            if scope:
                lists = added[scope_of(scope[:-1])][:, self._selection.column(scope[:-1])]
            else:
                lists = list_token(structs)
            added[scope], end = reader.read(lists, tables[scope], text, end)
        return end

    def _parse_lines(self, lines: Slices, is_declined: Bools) -> list[Any]:
        together = lines.data[lines.starts[0] : lines.starts[-1] + lines.sizes[-1]]
        with suppress(*_REFUSALS):
            if len(structs := self._decoder.decode_lines(together.data)) == len(lines):
                return structs
        structs, remaining = [], map(self._decoder.decode, lines)
        while len(structs) < len(lines):
            try:
                structs.extend(remaining)  # keeps what came before an exception
            except _REFUSALS:
                is_declined[len(structs)] = True
                structs.append(None)
        return structs

    def _struct(self, at: Steps, wanted: Collection[Steps]) -> Any:
        """The struct for an object at these steps. Also notes the routes to all that is inside it."""
        keys = dict.fromkeys(key for steps in wanted if (key := steps[len(at)]) is not ELEMENT)
        names, onward = {f"field_{number}": key for number, key in enumerate(keys)}, []
        fields = []
        for name, key in names.items():
            inside = [steps for steps in wanted if steps[len(at)] == key]
            fields.append((name, self._type((*at, key), inside), None))
            onward += [(name, steps) for steps in inside if scope_of(steps) == scope_of(at)]
        struct = msgspec.defstruct("Event", fields, rename=names, frozen=True, gc=False)
        for name, steps in onward:
            self._routes[steps].insert(0, (struct, name))
        return struct

    def _type(self, at: Steps, wanted: Collection[Steps]) -> Any:
        """It takes any JSON value, since a path that meets the wrong kind only finds nothing."""
        self._routes[at] = []
        if not (inside := [steps for steps in wanted if steps != at]):
            return Any
        elements = [steps for steps in inside if steps[len(at)] is ELEMENT]
        element = self._type((*at, ELEMENT), elements) if elements else Any
        return self._struct(at, inside) | list[element] | _SCALAR  # type: ignore[valid-type]


def unsupported_framing(value: bytes) -> str | None:
    """Why a record that could not be read never can be, if it starts as one of these does."""
    if len(value) > _GLUE_BYTES and value.startswith((b"\3\0", b"\3\5")):  # its version, and none or zlib
        framing = "the framing of AWS Glue's schema registry"
    elif value.startswith((b"Obj\1", b"\xc3\1")):
        framing = "an Avro container file or single-object encoding"
    else:
        return None
    return f"the record is in {framing}, which is not supported; use Confluent's or Apicurio's, or none"


def _is_binary(value: bytes) -> bool:
    return value.lstrip()[:1] != b"{" and any(byte < 32 and byte not in b"\t\n\r" for byte in value[:64])


def parse_object(value: bytes) -> dict[str, Any]:
    if not value:
        raise InvalidRecordError("the record has no value (a tombstone)")
    if len(value) > MAX_RECORD_BYTES:
        raise InvalidRecordError(f"the record is larger than {MAX_RECORD_BYTES:,} bytes")
    try:
        event = from_json(value.removeprefix(BOM_UTF8))
    except ValueError as error:
        if _is_binary(value):
            raise InvalidRecordError(
                "the record is binary, such as Avro or Protobuf, and names no schema; set its schema_file"
            ) from None
        if "recursion limit" in str(error):
            raise InvalidRecordError(f"the record is nested deeper than {MAX_NESTING} levels") from None
        raise InvalidRecordError(f"the record is not JSON: {error}") from None
    if not isinstance(event, dict):
        raise InvalidRecordError("the record is not a JSON object; send one object in each record")
    return event
