"""Reads CSV as people save it: any usual separator, a title above the header, empty rows."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Bools, Ints
from bandit_worker.core.errors import BanditError
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.readers.files import opened

HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t|"
_CHUNK_CHARACTERS = 2 << 20


class Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


class CellBlock(NamedTuple):
    frame: pl.DataFrame
    """Text, or null where a cell is empty."""
    lines: Ints
    is_ragged: Bools
    """Rows with more cells than the header, in which no cell can be trusted."""
    separator: str


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_header(head: Iterable[str], required: Collection[str]) -> Header | None:
    """The first line that names all the required columns."""
    for number, line in enumerate(head):
        for separator in _SEPARATORS:
            names = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            if set(map(plain_name, required)) <= set(map(plain_name, names)):
                return Header(number, separator, [name.strip() for name in names])
    return None


def read_cells(
    path: Path, *choices: Collection[str], on_progress: OnProgress = ignore_progress
) -> Iterator[CellBlock]:
    """The header must name all the columns of one of the choices."""
    with opened(path) as (file, share_read):
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        head = list(islice(text, HEADER_WITHIN_LINES))
        if not "".join(head).strip():
            return
        if (header := next(filter(None, (find_header(head, each) for each in choices)), None)) is None:
            wanted = " or ".join(" and ".join(each) for each in choices)
            raise BanditError(
                f"{path}: no line near its top names a column {wanted}. Add a header that does. "
                "Events' columns may have other names if [fields] gives them."
            )
        named = {name: at for at, name in enumerate(header.names) if name}
        if len(set(map(plain_name, named))) < sum(map(bool, header.names)):
            raise BanditError(f"{path}: the header on line {header.lines_above + 1} names a column twice.")
        first, width = header.lines_above + 2, len(header.names)
        lines = head[first - 1 :] + text.readlines(_CHUNK_CHARACTERS)
        while lines:
            if (series := pl.Series(lines)).str.contains('"', literal=True).any():
                frame, starts, count = _split_quoted(path, lines, text, header, first)
            else:
                frame = series.str.splitn(header.separator, width + 1).struct.unnest()
                starts, count = np.arange(len(lines)), len(lines)
            yield _cells(frame, named, header.separator, first + starts)
            on_progress(f"Reading {path.name}", share_read())
            first, lines = first + count, text.readlines(_CHUNK_CHARACTERS)


def _split_quoted(
    path: Path, lines: list[str], more: Iterable[str], header: Header, first_line: int
) -> tuple[pl.DataFrame, Ints, int]:
    """As `splitn` would; where each row starts; and how many lines they took, since a cell may span some.

    polars' own reader cannot say which line a row is on, or which rows are too long.
    """
    reader, width = csv.reader(chain(lines, more), delimiter=header.separator, strict=True), len(header.names)
    rows, ends = [], [0]
    try:
        for row in reader:
            rows.append(row if len(row) <= width else [*row[:width], "".join(row[width:])])
            ends.append(reader.line_num)
            if ends[-1] >= len(lines):
                break
    except csv.Error as error:
        raise BanditError(
            f"{path}, line {first_line + ends[-1]}: {error}. Look for a quote that is not closed."
        ) from None
    columns = zip_longest(*rows, [""] * (width + 1), fillvalue="")
    frame = pl.DataFrame([pl.Series(str(at), each[:-1], pl.String) for at, each in enumerate(columns)])
    return frame, np.array(ends[:-1]), ends[-1]


def _cells(frame: pl.DataFrame, named: dict[str, int], separator: str, lines: Ints) -> CellBlock:
    """The frame's last column is all that follows the header's."""
    frame = frame.with_columns(pl.last().str.strip_chars(f"{separator} \t\r\n"))
    frame = frame.select(pl.all().str.strip_chars()).select(pl.when(pl.all() != "").then(pl.all()))
    kept = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    frame = frame.filter(kept)
    is_ragged = frame.to_series(-1).is_not_null().to_numpy()
    frame = frame.select(pl.nth(at).alias(name) for name, at in named.items())
    return CellBlock(frame, lines[kept.to_numpy()], is_ragged, separator)
