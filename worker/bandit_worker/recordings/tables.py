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
from bandit_worker.recordings.delimited import MISSING, as_numbers, plain_name, read_cells
from bandit_worker.recordings.details import SAMPLE_WEIGHT
from bandit_worker.recordings.files import is_compressed, opened
from bandit_worker.recordings.series import as_slices, json_text

RAGGED_ROW = "(more cells than the header)"
RAGGED_REASON = "the row has more cells than the header; put quotes around a cell that holds the separator"
_CHUNK_ROWS = 1 << 16
_NUMBERS = ("position", "propensity", "policy_version", "reward", SAMPLE_WEIGHT, "number")
_SPOILED = {
    "impression_id": (r"^\d(?:[.,]\d+)?E\+\d\d$", "an id that a spreadsheet has rounded"),
    "timestamp": (r"^[34]\d{4}[.,]\d+$", "a spreadsheet's day number, with no time zone"),
}
_RESPELLED = {
    "timestamp": (
        (r"^(\d{4})[/.](\d\d)[/.](\d\d)", "${1}-${2}-${3}"),
        (r"^(\d+),(\d+)$", "${1}.${2}"),
        (" UTC$", "Z"),
    ),
    "impression_id": ((r"^(\d+)\.0$", "${1}"),),  # pandas writes whole numbers so, if the column has a gap
}
_PLAIN_NUMBER = r"^-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*[1-9])?$"
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'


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
            field = self._fields.get(place, "")
            if dtype == pl.String and field in _SPOILED:
                pattern, what = _SPOILED[field]
                for at in frame[name].str.contains(pattern).arg_true().head(1):
                    raise BanditError(
                        f"{path}, line {numbers[at]}: {name} is {frame[name][at]}, {what}. "
                        "Export the column again as text."
                    )
            if any(place[: len(other)] == other[: len(place)] for other in leaves):
                raise BanditError(f"{path}: the column {name} gives what another one does. Remove one.")
            leaves[place] = _json(frame[name], field).fill_null("null")
        values = pl.select(_object(leaves)).to_series().scatter(ragged, RAGGED_ROW)
        return Records.without_kafka(path.name, as_slices(values), numbers)


def _object(leaves: Mapping[FieldPath, pl.Expr]) -> pl.Expr:
    pieces: list[pl.Expr] = []
    for key in dict.fromkeys(path[0] for path in leaves):
        inner = {path[1:]: each for path, each in leaves.items() if path[0] == key}
        pieces.append(pl.lit(("," if pieces else "{") + json.dumps(key) + ":"))
        pieces.append(inner[()] if () in inner else _object(inner))
    return pl.concat_str(*pieces, pl.lit("}"))


def _quoted(texts: pl.Series) -> pl.Expr:
    if texts.str.contains(_NEEDS_ESCAPE).any():
        return json_text(pl.lit(texts))
    return pl.concat_str(pl.lit('"'), pl.lit(texts), pl.lit('"'))


def _number_json(number: pl.Expr) -> pl.Expr:
    """NaN is spelled out. As null it would turn a broken reward into the default of 1."""
    is_whole = (number % 1 == 0) & (number.abs() < 2**53)
    finite = pl.when(is_whole).then(number.cast(pl.Int64, strict=False).cast(pl.String))
    return (
        finite.when(number.is_finite())
        .then(number.cast(pl.String))
        .otherwise(json_text(number.cast(pl.String)))
    )


def _json(cells: pl.Series, field: str) -> pl.Expr:
    """What does not suit its field stays as it is, for the decoder to say why."""
    column = pl.lit(cells)
    if cells.dtype.is_float():
        return _number_json(column.cast(pl.Float64))
    if cells.dtype.is_integer():
        return column.cast(pl.String)
    if cells.dtype == pl.Binary:
        return _quoted(cells.bin.encode("hex"))
    if cells.dtype != pl.String:
        return json_text(column)
    if field in _NUMBERS:
        if cells.str.contains(_PLAIN_NUMBER).all():
            return column
        number, other = pl.lit(as_numbers(cells)), _quoted(cells)
        if field == "number":  # the decoder would take it for missing, but it refuses a list
            other = pl.when(~column.str.contains(MISSING)).then(pl.format("[{}]", other))
        return pl.when(number.is_not_null()).then(_number_json(number)).otherwise(other)
    if field in ("context", "eligible"):
        return pl.when(column.str.contains(r"^[\[{]")).then(column).otherwise(_quoted(cells))
    if field in ("holdout", "category"):
        is_boolean = column.str.contains("^(?:true|false|True|False|TRUE|FALSE)$")
        return pl.when(is_boolean).then(column.str.to_lowercase()).otherwise(_quoted(cells))
    for pattern, plain in _RESPELLED.get(field, ()):
        if cells.str.contains(pattern).any():  # far quicker than replacing nothing
            cells = cells.str.replace(pattern, plain)
    return _quoted(cells)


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
