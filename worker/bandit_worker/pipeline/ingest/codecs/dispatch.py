"""Gives each record to the codec of the schema that it was written with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.columns.tokens import UNKNOWN
from bandit_worker.config.schema_file import SchemaFile
from bandit_worker.core.errors import ConfigError, InvalidRecordError
from bandit_worker.core.limits import MAX_CACHED_SCHEMAS
from bandit_worker.core.schemas import FindSchemas, Schema, SchemaId, no_registry
from bandit_worker.pipeline.ingest.codecs.framing import FIRST_MESSAGE, Frame, Frames, Message, are_plain_json
from bandit_worker.pipeline.ingest.codecs.json import JsonCodec, unsupported_framing
from bandit_worker.pipeline.ingest.codecs.merging import merge_documents
from bandit_worker.pipeline.ingest.document import Document, Selection
from bandit_worker.pipeline.ingest.records import Records

_NO_REGISTRY = (
    "the record is Avro or Protobuf with the schema {}; give the schema registry's url in [registry]"
)
_DAMAGED_HEADER = "the header that names the record's schema is damaged"
_DAMAGED_MESSAGE = "the record does not say which of its Protobuf schema's messages it is"
_MOST_UNKNOWN_MESSAGES = 8  # of one schema in one chunk, since each takes a compilation


class Codec(Protocol):
    def read(self, records: Records) -> Document: ...

    def parse(self, records: Records, index: int) -> dict[str, Any]: ...


class Payloads:
    """A chunk's records without their framing, each with its codec or the reason that it has none."""

    def __init__(
        self, selection: Selection, records: Records, codecs: Sequence[Codec | str], choices: Ints | None
    ) -> None:
        """The first codec is JSON's, and without `choices` it is everyone's."""
        self._selection, self._records, self._codecs, self._choices = selection, records, codecs, choices

    def read(self) -> Document:
        records, choices = self._records, self._choices
        codecs = {number: each for number, each in enumerate(self._codecs) if not isinstance(each, str)}
        if choices is None:
            return codecs[0].read(records)
        if (choices == choices[0]).all() and choices[0] in codecs:
            return codecs[choices[0]].read(records)
        # JSON's codec declines those that have none, so the slow path gives their reason.
        readers = np.array([number * (number in codecs) for number in range(len(self._codecs))])[choices]
        used = np.flatnonzero(np.bincount(readers)).tolist()
        groups = ((codecs[number], np.flatnonzero(readers == number)) for number in used)
        return merge_documents(
            self._selection, [(rows, each.read(records.take(rows))) for each, rows in groups]
        )

    def parse(self, index: int) -> dict[str, Any]:
        """Raises `InvalidRecordError`."""
        codec = self._codecs[0 if self._choices is None else self._choices[index]]
        if isinstance(codec, str):
            raise InvalidRecordError(codec)
        try:
            return codec.parse(self._records, index)
        except InvalidRecordError as error:
            raise InvalidRecordError(unsupported_framing(self._records.values[index]) or str(error)) from None


class Dispatcher:
    def __init__(
        self, selection: Selection, find_schemas: FindSchemas = no_registry, file: SchemaFile | None = None
    ) -> None:
        """The `file` is for records that have no framing, or no registry to ask."""
        self._selection, self._find_schemas, self._file = selection, find_schemas, file
        if not selection.scopes[()]:
            selection.column(("",))  # in which a codec can decline a record
        self._json, self._codec = JsonCodec(selection), lru_cache(MAX_CACHED_SCHEMAS)(self._build)
        self._binary_ids = set[SchemaId]()
        self._unframed = self._json if file is None else self._file_codec(file)

    def open(self, records: Records) -> Payloads:
        """Raises what `find_schemas` does, and may then be called again."""
        frames = None if are_plain_json(records.values) else Frames(records)
        if frames is None or not (self._file or frames.is_framed.any()):
            return Payloads(self._selection, records, [self._json], None)
        if self._file and self._file.schema.format == "AVRO":
            self._unframe_lookalikes(records, frames)
        is_framed = frames.is_framed
        groups = [
            each
            for each in frames.groups(np.flatnonzero(is_framed))
            if each.schema_id in self._binary_ids or not frames.is_json[each.rows].all()
        ]
        ids = list(dict.fromkeys(each.schema_id for each in groups if each.schema_id))
        answers = self._find_schemas(ids) if ids else {}
        numbers: dict[Codec | str, int] = {self._json: 0, self._unframed: int(bool(self._file))}
        choices = np.where(is_framed | frames.is_json, 0, numbers[self._unframed])
        for frame in groups:
            found = answers.get(frame.schema_id) if frame.schema_id else _DAMAGED_HEADER
            for rows, codec in self._codecs_of(frames, frame, found):
                choices[rows] = numbers.setdefault(codec, len(numbers))
                if isinstance(codec, str):
                    frames.sizes[rows] = 0  # what follows the frame might pass for JSON
        return Payloads(self._selection, replace(records, values=frames.payloads()), list(numbers), choices)

    def _codecs_of(
        self, frames: Frames, frame: Frame, found: Schema | str | None
    ) -> list[tuple[Ints, Codec | str]]:
        """For those of the frame's records that are not JSON."""
        name = f"the record's schema ({frame.schema_id})"
        if isinstance(found, Schema) and found.format == "JSON":
            found = f"{name} is a JSON Schema, and the record is not a JSON object"
        if isinstance(found, Schema):
            if frame.schema_id and len(self._binary_ids) < MAX_CACHED_SCHEMAS:
                self._binary_ids.add(frame.schema_id)
        else:
            rows = frame.rows[~frames.is_json[frame.rows]]
            if found is None and self._file:
                found, frame = self._file.schema, frame._replace(rows=rows)
            else:  # those that start as JSON does are better told what is wrong with it
                rows = rows[[not frames.starts_as_json(row) for row in rows.tolist()]]
                return [(rows, found or _NO_REGISTRY.format(frame.schema_id))]
        results, unknown = list[tuple[Ints, Codec | str]](), 0
        messages = frames.messages(frame) if found.format == "PROTOBUF" else [(frame.rows, FIRST_MESSAGE)]
        for rows, message in messages:
            if message is None or unknown >= _MOST_UNKNOWN_MESSAGES:
                results.append((rows, _DAMAGED_MESSAGE))
            elif isinstance(codec := self._codec(found, message), str):
                results.append((rows, f"{name} cannot be used: {codec}"))
                unknown += 1
            else:
                results.append((rows, codec))
        return results

    def _unframe_lookalikes(self, records: Records, frames: Frames) -> None:
        """Avro may start with a zero, as a prefix does. It has none if the file's schema fits all of it."""
        if not len(rows := np.flatnonzero(frames.sizes)):
            return
        is_declined = self._unframed.read(records.take(rows)).tables[()]["kind"][:, 0] == UNKNOWN
        frames.unframe(rows[~is_declined])
        for frame in frames.groups(rows[is_declined]):
            with suppress(InvalidRecordError):
                self._unframed.parse(records, frame.rows.item(0))
                frames.unframe(frame.rows)

    def _file_codec(self, file: SchemaFile) -> Codec:
        if isinstance(codec := self._codec(file.schema, file.message or FIRST_MESSAGE), str):
            raise ConfigError(f"The schema_file {file.path} cannot be used: {codec}.")
        return codec

    def _build(self, schema: Schema, message: Message) -> Codec | str:
        """Imports a codec only when it is needed, since its library is slow to load."""
        try:
            if schema.format == "AVRO":
                from bandit_worker.pipeline.ingest.codecs.avro import AvroCodec

                return AvroCodec(self._selection, schema.text, dict(schema.references))
            from bandit_worker.pipeline.ingest.codecs.protobuf import ProtobufCodec

            return ProtobufCodec(self._selection, schema.text, dict(schema.references), message)
        except ValueError as error:
            return f"{error!s:.500}"


def schema_ids(records: Records) -> list[SchemaId]:
    """Those that the records cannot be read without, the likeliest first."""
    frames = Frames(records)
    groups = frames.groups(np.flatnonzero(frames.is_framed & ~frames.is_json))
    return list(dict.fromkeys(each.schema_id for each in groups if each.schema_id))
