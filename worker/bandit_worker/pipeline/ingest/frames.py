"""Rows given in Python become JSON, so that they pass through the same decoder as Kafka's records."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_json

from bandit_worker.columns.slices import Slices
from bandit_worker.config.paths import HEADERS, KEY
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.pipeline.ingest.codecs.json import parse_object
from bandit_worker.pipeline.ingest.headers import encode_headers
from bandit_worker.pipeline.ingest.records import Records

if TYPE_CHECKING:
    import polars as pl


def _builtin(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else [repr(value)]  # a list is no valid scalar


# NaN stays NaN. As null it would turn a broken reward into the default of 1.
_row_json = partial(to_json, inf_nan_mode="constants", fallback=_builtin)


def as_json(rows: Any) -> list[bytes]:
    """One JSON object for each row. Bytes are a record's value already."""
    if isinstance(rows, Iterator):
        rows = list(rows)
    is_list = isinstance(rows, list | tuple)
    if rows is None or (is_list and all(isinstance(row, dict | BaseModel | bytes) for row in rows)):
        # A frame has one type for each column, which would turn one bad value into a bad column.
        return [row if isinstance(row, bytes) else _row_json(row) for row in rows or ()]
    import polars as pl  # only here, since a running worker never needs it

    frame = rows.collect() if isinstance(rows, pl.LazyFrame) else pl.DataFrame(rows, strict=False)
    text = BytesIO()
    frame.write_ndjson(text)
    lines = text.getvalue().split(b"\n")[:-1]
    for column in frame.get_columns():
        for index in _not_finite(column):
            lines[index] = _row_json(frame.row(index, named=True))
    return lines


def with_virtual_fields(records: Records) -> Records:
    """A row's `_key` and `_headers` become its record's."""
    keys, headers = list[bytes | None](), list[bytes]()
    for value in records.values:
        row: dict[str, Any] = {}
        with suppress(InvalidRecordError):
            row = parse_object(value)
        pairs: Iterable[Any] = ()
        with suppress(TypeError, ValueError):
            pairs = dict(row.get(HEADERS) or ()).items()  # Kafka's clients give a list of pairs
        keys.append(_as_bytes(row.get(KEY)))
        headers.append(encode_headers((str(name), _as_bytes(each)) for name, each in pairs))
    return replace(records, keys=Slices.of_nullable(keys), headers=Slices.of(headers))


def _as_bytes(value: object) -> bytes | None:
    return None if value is None else value.encode() if isinstance(value, str) else _row_json(value)


def _not_finite(column: "pl.Series") -> list[int]:
    import polars as pl

    if isinstance(column.dtype, pl.Struct):
        return [index for field in column.struct.unnest().get_columns() for index in _not_finite(field)]
    return (~column.is_finite()).arg_true().to_list() if column.dtype.is_float() else []
