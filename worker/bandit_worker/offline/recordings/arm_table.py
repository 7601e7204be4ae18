"""The table of what is known of the arms themselves."""

from pathlib import Path

import numpy as np
import polars as pl

from bandit_worker.core.errors import BanditError
from bandit_worker.offline.recordings.readers.delimited import plain_name, read_cells
from bandit_worker.offline.recordings.readers.files import find_file, kind_of
from bandit_worker.offline.recordings.readers.spelling import MISSING, as_numbers, refuse_ambiguous_points
from bandit_worker.offline.recordings.series import as_text

_STEM = "item_context"
_KEYS = ("arm", "item_id")
# Such as 1,234 or (5), or with a currency or a per cent sign: as categories they would lose their order.
_SIGNS = r"[-+\u2212()%\p{Sc}\s]*"
_MEANT_AS_NUMBER = rf"^{_SIGNS}(?:[A-Z]{{3}}\s)?[.,]?\d[\d.,'\u2019\s]*(?:\s[A-Z]{{3}})?{_SIGNS}$"
_DOTTED_DATE = r"^\d{1,4}\.\d\d?\.\d{1,4}$"


def read_arm_features(folder: Path) -> pl.DataFrame | None:
    if not folder.is_dir() or (path := find_file(folder, _STEM)) is None:
        return None
    if kind_of(path) != "csv":
        raise BanditError(f"{path} must be CSV. Save it as {_STEM}.csv.")
    chunks = list(read_cells(path, *([key] for key in _KEYS)))
    for cells in chunks:
        for line in cells.lines[cells.is_ragged][:1]:
            raise BanditError(f"{path}, line {line}: there are more cells than the header has.")
    if not chunks:
        return None
    frame = pl.concat(cells.frame for cells in chunks).rename(plain_name)
    lines = np.concatenate([cells.lines for cells in chunks])
    for name in [name for name in frame.columns if name not in _KEYS]:
        texts = pl.select(pl.when(~frame[name].str.contains(MISSING)).then(frame[name])).to_series()
        numbers = as_numbers(texts).alias(name)
        is_meant = texts.str.contains(_MEANT_AS_NUMBER) & ~texts.str.contains(_DOTTED_DATE)
        if 2 * (numbers.is_not_null() | is_meant).sum() >= texts.count():
            refuse_ambiguous_points(path, texts, lines, chunks[0].separator)
            for at in (numbers.is_null() & texts.is_not_null()).arg_true().head(1):
                raise BanditError(
                    f"{path}, line {lines[at]}: {name} is {texts[at]!r}, in a column of numbers. Write it as "
                    "a plain number; or, if they are categories, put a letter before each."
                )
            frame = frame.with_columns(numbers)
    return frame


def arms_in(table: pl.DataFrame) -> pl.Series:
    if (key := next((name for name in _KEYS if name in table.columns), None)) is None:
        raise BanditError("The arms' features need a column called arm or item_id.")
    return as_text(table[key])


def for_arms(table: pl.DataFrame, arms: list[str]) -> pl.DataFrame:
    """One row for each arm, which is empty if the table lacks it."""
    key = (names := arms_in(table)).name
    table = table.with_columns(names).drop_nulls(key)  # such as a total or a footnote
    for arm in table.filter(table[key].is_duplicated())[key].head(1):
        raise BanditError(f"The arms' features list {arm!r} twice. Keep one row for each arm.")
    if not table[key].is_in(arms).any():
        raise BanditError(
            f"The arms' features name none of the log's arms, such as {arms[0]!r}. "
            f"Spell {key} as the log does."
        )
    return pl.DataFrame({key: arms}).join(table, on=key, how="left", maintain_order="left").drop(key)
