"""Rows of CSV and Parquet become JSON, so that they pass through the same decoder as Kafka's records."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints
from bandit_worker.config.paths import KEY, Keys
from bandit_worker.core.errors import BanditError
from bandit_worker.offline.progress import OnProgress
from bandit_worker.offline.recordings.readers.columns import Columns, Use
from bandit_worker.offline.recordings.readers.delimited import read_cells
from bandit_worker.offline.recordings.readers.files import is_compressed, opened
from bandit_worker.offline.recordings.readers.spelling import NUMBER_USES, as_json, refuse_ambiguous_points
from bandit_worker.offline.recordings.series import as_slices
from bandit_worker.pipeline.ingest.records import Records

RAGGED_ROW = "(more cells than the header)"
RAGGED_REASON = "the row has more cells than the header; put quotes around a cell that holds the separator"
_CHUNK_ROWS = 1 << 16
_SPREADSHEET_DAMAGE = (
    (Use.ID, r"^\d(?:[.,]\d+)?E\+\d\d$", "an id that a spreadsheet has rounded"),
    (Use.TIME, r"^\d(?:[.,]\d{1,8})?E\+\d\d$", "a time that a spreadsheet has rounded"),
    (Use.TIME, r"^[34]\d{4}[.,]\d+$", "a spreadsheet's day number, with no time zone"),
)


def _records(
    path: Path,
    columns: Columns,
    frame: pl.DataFrame,
    lines: Ints,
    ragged: Sequence[int] = (),
    separator: str = "",
) -> Iterator[Records]:
    leaves: dict[Keys, pl.Expr] = {}
    for cells in frame.get_columns():
        for place in columns.places(cells.name, frame.columns):
            uses = columns.uses.get(place, set())
            if cells.dtype == pl.String:
                _refuse_damage(path, cells, lines, uses - {Use.TIME} if columns.has_time_format else uses)
            if uses & NUMBER_USES:
                refuse_ambiguous_points(path, cells, lines, separator)
            if any(place[: len(other)] == other[: len(place)] for other in leaves):
                raise BanditError(f"{path}: the column {cells.name} gives what another one does. Remove one.")
            leaves[place] = as_json(cells, uses).fill_null("null")
    values = pl.select(_object(leaves)).to_series().scatter(ragged, RAGGED_ROW)
    keys = as_slices(frame[KEY].cast(pl.String)) if KEY in frame.columns else None
    return replace(Records.without_kafka(path.name, as_slices(values), lines), keys=keys).chunks()


def _refuse_damage(path: Path, cells: pl.Series, lines: Ints, uses: set[Use]) -> None:
    for use, pattern, what in _SPREADSHEET_DAMAGE:
        for at in cells.str.contains(pattern).arg_true().head(1) if use in uses else ():
            raise BanditError(
                f"{path}, line {lines[at]}: {cells.name} is {cells[at]}, {what}. "
                "Export the column again as text."
            )


def _object(leaves: Mapping[Keys, pl.Expr]) -> pl.Expr:
    pieces: list[pl.Expr] = []
    for key in dict.fromkeys(path[0] for path in leaves):
        inner = {path[1:]: each for path, each in leaves.items() if path[0] == key}
        pieces.append(pl.lit(("," if pieces else "{") + json.dumps(key) + ":"))
        pieces.append(inner[()] if () in inner else _object(inner))
    return pl.concat_str(*pieces, pl.lit("}"))


def read_csv(path: Path, columns: Columns, on_progress: OnProgress) -> Iterator[Records]:
    choices = ([name] for name in columns.id_names)
    for frame, lines, is_ragged, separator in read_cells(path, *choices, on_progress=on_progress):
        if len(frame):
            yield from _records(path, columns, frame, lines, np.flatnonzero(is_ragged).tolist(), separator)


def read_parquet(path: Path, columns: Columns, on_progress: OnProgress) -> Iterator[Records]:
    try:
        with opened(path) as (file, _):
            table = pl.scan_parquet(file.read() if is_compressed(path) else path, glob=False)
        count = table.select(pl.len()).collect().item()
        for start in range(0, count, 8 * _CHUNK_ROWS):
            block = table.slice(start, 8 * _CHUNK_ROWS).collect()
            for at, frame in enumerate(block.iter_slices(_CHUNK_ROWS)):
                numbers = 1 + start + at * _CHUNK_ROWS + np.arange(len(frame))
                yield from _records(path, columns, frame, numbers)
                on_progress(f"Reading {path.name}", numbers[-1] / count)
    except pl.exceptions.PolarsError as error:
        raise BanditError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
