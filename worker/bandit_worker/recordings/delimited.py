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
from bandit_worker.errors import BanditError
from bandit_worker.progress import OnProgress, unwatched
from bandit_worker.recordings.files import opened

HEADER_WITHIN_LINES = 50
MISSING = "(?i)^(n/?a|null|none|-)$"
_SEPARATORS = ",;\t|"
_CHUNK_ROWS = 8192


class Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


class Cells(NamedTuple):
    frame: pl.DataFrame
    """Text, or null where a cell is empty."""
    lines: Ints
    is_ragged: Bools
    """Rows with more cells than the header, in which no cell can be trusted."""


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


def as_number(text: pl.Expr) -> pl.Expr:
    """Null unless it is one. A lone comma or point is the decimal mark, but 1,234 could be either."""
    text, start = text.str.replace("\u2212", "-"), r"^[-+]?[1-9]\d{0,2}"
    plain = (
        pl.when(text.str.contains(start + r",\d{3}$"))
        .then(None)
        .when(text.str.contains(start + r"((,\d{3})+|(['\s]\d{3})+)(\.\d+)?$"))
        .then(text.str.replace_all(r"[,'\s]", ""))
        .when(text.str.contains(start + r"([.'\s]\d{3})+,\d+$"))
        .then(text.str.replace_all(r"[.'\s]", ""))
        .otherwise(text)
    )
    return plain.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def read_cells(path: Path, *choices: Collection[str], on_progress: OnProgress = unwatched) -> Iterator[Cells]:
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
        above = header.lines_above + 1
        reader = csv.reader(chain(head[above:], text), delimiter=header.separator, strict=True)
        while True:
            first = above + reader.line_num + 1
            try:
                rows = list(islice(reader, _CHUNK_ROWS))
            except csv.Error as error:
                raise BanditError(
                    f"{path}, line {above + reader.line_num}: {error}. Look for a quote that is not closed."
                ) from None
            if not rows:
                return
            yield _cells(rows, named, len(header.names), first)
            on_progress(f"Reading {path.name}", share_read())


def _cells(rows: list[list[str]], named: dict[str, int], width: int, first_line: int) -> Cells:
    columns = list(zip_longest(*rows, [""] * width, fillvalue=""))
    frame = pl.DataFrame([pl.Series(str(at), each[:-1], pl.String) for at, each in enumerate(columns)])
    frame = frame.select(pl.all().str.strip_chars().replace("", None))
    is_filled = frame.select(pl.all().is_not_null()).to_numpy()
    kept = np.asarray(is_filled.any(axis=1))
    frame = frame.select(pl.nth(at).alias(name) for name, at in named.items())
    return Cells(
        frame.filter(kept), first_line + np.flatnonzero(kept), np.asarray(is_filled[kept, width:].any(axis=1))
    )
