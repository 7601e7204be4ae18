"""Rows of CSV and Parquet become JSON, so that they pass through the same decoder as Kafka's records."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config
from bandit_worker.config.fields import Path as FieldPath
from bandit_worker.errors import BanditError
from bandit_worker.ingest.records import Records
from bandit_worker.messages.events import STREAMS, Stream
from bandit_worker.progress import OnProgress
from bandit_worker.recordings.delimited import MISSING, as_number, plain_name, read_cells
from bandit_worker.recordings.details import SAMPLE_WEIGHT
from bandit_worker.recordings.files import is_compressed, opened

RAGGED_ROW = b"(more cells than the header)"
RAGGED_REASON = "the row has more cells than the header; put quotes around a cell that holds the separator"
_CHUNK_ROWS = 1 << 16
_NUMBERS = ("position", "propensity", "policy_version", "reward", SAMPLE_WEIGHT, "number")
_SPOILED = {
    "impression_id": (r"^\d(?:[.,]\d+)?E\+\d\d$", "an id that a spreadsheet has rounded"),
    "timestamp": (r"^[34]\d{4}[.,]\d+$", "a spreadsheet's day number, with no time zone"),
}


class _Columns:
    """Which field of an event each column is."""

    def __init__(self, config: Config, stream: Stream | None) -> None:
        self._fields: dict[FieldPath, str] = {(SAMPLE_WEIGHT,): SAMPLE_WEIGHT}
        for each in [stream] if stream else STREAMS:
            paths = config.fields.paths(each)
            self._fields |= {path: field for field, parts in paths.items() for path in parts}
        self._places = {plain_name(".".join(path)): path for path in self._fields}
        self.required = [".".join(path) for path in config.fields.paths(stream or "clicks")["impression_id"]]
        for context in config.fields.paths("impressions")["context"] if stream != "clicks" else ():
            for settings in (*config.experiments.values(), *config.variants.values()):
                for name, kind in settings.features.items():
                    self._fields[*context, name] = "number" if kind == "number" else "category"
                    for spelling in (name, ".".join((*context, name))):
                        self._places.setdefault(plain_name(spelling), (*context, name))

    def records(self, path: Path, frame: pl.DataFrame, numbers: Ints, ragged: Sequence[int] = ()) -> Records:
        leaves: dict[FieldPath, pl.Expr] = {}
        for name, dtype in frame.schema.items():
            place = self._places.get(plain_name(name), tuple(name.split(".")))
            field, column = self._fields.get(place, ""), pl.nth(frame.get_column_index(name))
            if dtype == pl.String and field in _SPOILED:
                pattern, what = _SPOILED[field]
                for at in frame[name].str.contains(pattern).arg_true().head(1):
                    raise BanditError(
                        f"{path}, line {numbers[at]}: {name} is {frame[name][at]}, {what}. "
                        "Export the column again as text."
                    )
            if any(place[: len(other)] == other[: len(place)] for other in leaves):
                raise BanditError(f"{path}: the column {name} gives what another one does. Remove one.")
            leaves[place] = _json(column, dtype, field).fill_null("null")
        values = frame.select(_object(leaves).cast(pl.Binary)).to_series().to_list()
        for at in ragged:
            values[at] = RAGGED_ROW
        return Records.without_kafka(path.name, values, numbers)


def _object(leaves: Mapping[FieldPath, pl.Expr]) -> pl.Expr:
    pieces: list[pl.Expr] = []
    for key in dict.fromkeys(path[0] for path in leaves):
        inner = {path[1:]: each for path, each in leaves.items() if path[0] == key}
        pieces.append(pl.lit(("," if pieces else "{") + json.dumps(key) + ":"))
        pieces.append(inner[()] if () in inner else _object(inner))
    return pl.concat_str(*pieces, pl.lit("}"))


def _encoded(column: pl.Expr) -> pl.Expr:
    return pl.struct(column.alias("v")).struct.json_encode().str.slice(len('{"v":')).str.head(-1)


def _number_json(number: pl.Expr) -> pl.Expr:
    """NaN is spelled out. As null it would turn a broken reward into the default of 1."""
    is_whole = (number % 1 == 0) & (number.abs() < 2**53)
    finite = pl.when(is_whole).then(number.cast(pl.Int64, strict=False).cast(pl.String))
    return (
        finite.when(number.is_finite())
        .then(number.cast(pl.String))
        .otherwise(_encoded(number.cast(pl.String)))
    )


def _json(column: pl.Expr, dtype: pl.DataType, field: str) -> pl.Expr:
    """What does not suit its field stays as it is, for the decoder to say why."""
    if dtype.is_float():
        return _number_json(column.cast(pl.Float64))
    if dtype == pl.Binary:
        return _encoded(column.bin.encode("hex"))
    if dtype != pl.String:
        return _encoded(column)
    if field in _NUMBERS:
        number = as_number(column)
        other = _encoded(column)
        if field == "number":  # the decoder would take it for missing, but it refuses a list
            other = pl.when(~column.str.contains(MISSING)).then(pl.format("[{}]", other))
        return pl.when(number.is_not_null()).then(_number_json(number)).otherwise(other)
    if field in ("context", "eligible"):
        return pl.when(column.str.contains(r"^[\[{]")).then(column).otherwise(_encoded(column))
    if field in ("holdout", "category"):
        is_boolean = column.str.contains("^(?:true|false|True|False|TRUE|FALSE)$")
        return pl.when(is_boolean).then(column.str.to_lowercase()).otherwise(_encoded(column))
    if field == "timestamp":
        column = column.str.replace(r"^(\d{4})[/.](\d\d)[/.](\d\d)", "${1}-${2}-${3}")
        column = column.str.replace(r"^(\d+),(\d+)$", "${1}.${2}").str.replace(" UTC$", "Z")
    if field == "impression_id":  # pandas writes whole numbers so, if the column has a gap
        column = column.str.replace(r"^(\d+)\.0$", "${1}")
    return _encoded(column)


def read_csv(path: Path, config: Config, stream: Stream | None, on_progress: OnProgress) -> Iterator[Records]:
    columns = _Columns(config, stream)
    for frame, lines, is_ragged in read_cells(path, columns.required, on_progress=on_progress):
        if len(frame):
            yield from columns.records(path, frame, lines, np.flatnonzero(is_ragged).tolist()).chunks()


def read_parquet(
    path: Path, config: Config, stream: Stream | None, on_progress: OnProgress
) -> Iterator[Records]:
    columns = _Columns(config, stream)
    try:
        with opened(path) as (file, _):
            table = pl.scan_parquet(file.read() if is_compressed(path) else path, glob=False)
        count = table.select(pl.len()).collect().item()
        for start in range(0, count, 8 * _CHUNK_ROWS):
            for at, frame in enumerate(
                table.slice(start, 8 * _CHUNK_ROWS).collect().iter_slices(_CHUNK_ROWS)
            ):
                numbers = 1 + start + at * _CHUNK_ROWS + np.arange(len(frame))
                yield from columns.records(path, frame, numbers).chunks()
                on_progress(f"Reading {path.name}", numbers[-1] / count)
    except pl.exceptions.PolarsError as error:
        raise BanditError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
