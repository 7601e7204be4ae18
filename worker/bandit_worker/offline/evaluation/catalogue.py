"""Each arm's features at each row of a log, from the rows that showed it and from the arms' table."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bandit_worker.columns.kernel import Bools, Ints
from bandit_worker.core.feature_values import ARM_FEATURE
from bandit_worker.offline.recordings.readers.delimited import plain_name
from bandit_worker.offline.recordings.readers.spelling import as_numbers
from bandit_worker.offline.recordings.series import as_text


class Catalogue:
    """A version is one arm with one set of values. The first ones are the table's, in the arms' order."""

    def __init__(
        self,
        table: pl.DataFrame,
        logged: pl.DataFrame,
        arms: int,
        arm: Ints,
        time: Ints,
        position: NDArray[Any],
    ) -> None:
        """`table` has a row for each arm, and `logged` for each row of the log. Either may be empty."""
        self._arm, self._time, self._position = arm, time, position
        self.versions, self.arm_of = table, np.arange(arms)
        self.usual = self.arm_of
        """[arm] Its last version."""
        self.is_static = self.is_settled = True
        """Whether no arm's features change, and whether all rows know the same of them."""
        self._rows = self._found = self._keys = np.empty(0, np.int64)
        if logged.width:
            self._read(logged)

    def _read(self, logged: pl.DataFrame) -> None:
        arms, rows = len(self.arm_of), np.flatnonzero(~is_blank(logged))
        table, logged = _alike(self.versions, logged[rows], arms)
        behind = table[self._arm[rows]]
        logged = behind.with_columns(each.fill_null(behind[each.name]) for each in logged.get_columns())
        every, arm_of = pl.concat([table, logged]), np.append(self.arm_of, self._arm[rows])
        hashes = every.with_columns(pl.Series("\0arm", arm_of)).hash_rows().to_numpy()
        _, firsts, which = np.unique(hashes, return_index=True, return_inverse=True)
        kept = np.sort(firsts)
        self.versions, self.arm_of = every[kept], arm_of[kept]
        found = kept.searchsorted(firsts)[which[arms:]]
        self._keys, order = np.unique(self._key(rows, self._arm[rows]), return_index=True)
        self._rows, self._found = rows[order], found[order]
        self.usual = np.arange(arms)
        self.usual[self._arm[self._rows]] = self._found
        self.is_static = bool((self.usual[self._arm[rows]] == found).all())
        is_lone = np.bincount(self._arm[self._rows], minlength=arms) == 1
        self.is_settled = self.is_static and bool((self.usual[is_lone] < arms).all())

    @cached_property
    def requests(self) -> Ints:
        """Each row's, from 0. The rows of a slate share one."""
        is_new = (np.diff(self._time) != 0) | (np.diff(self._position) <= 0)
        return np.append(0, is_new.cumsum())

    def at(self, rows: Ints, arms: NDArray[Any]) -> Ints:
        """The version of each arm that another request showed nearest in time to each row, or the table's.

        A row's own would set its shown arm apart from the others, and so bias a candidate that reads it.
        """
        if self.is_settled:
            return self.usual.take(arms)
        keys, last = self._key(rows, arms), len(self._keys) - 1
        after = self._keys.searchsorted(keys, "right")
        before = after - 1 - (self._keys[after - 1] == keys)
        versions, least = arms.astype(np.int64), np.full(len(rows), np.iinfo(np.int64).max)
        for places in (before, after):
            others = self._rows[inside := places.clip(0, last)]
            gaps = np.abs(self._time[others] - self._time[rows])
            is_nearer = (inside == places) & (self._arm[others] == arms) & (gaps < least)
            versions, least = (
                np.where(is_nearer, self._found[inside], versions),
                np.where(is_nearer, gaps, least),
            )
        return versions

    def shown(self, rows: Ints) -> Ints:
        """The version of each row's own arm, to learn from."""
        arms = self._arm[rows]
        if self.is_static:
            return self.usual[arms]
        places = self._keys.searchsorted(keys := self._key(rows, arms)).clip(max=len(self._keys) - 1)
        return np.where(self._keys[places] == keys, self._found[places], self.at(rows, arms))

    @cached_property
    def mappings(self) -> list[dict[str, Any]]:
        """[version] As an application gives them."""
        return self.versions.to_dicts() if self.versions.width else [{}] * len(self.arm_of)

    def _key(self, rows: Ints, arms: NDArray[Any]) -> Ints:
        return np.asarray(arms.astype(np.int64) * len(self._arm) + self.requests[rows])


def logged_arm_features(frame: pl.DataFrame) -> pl.DataFrame:
    """From the columns `arm_features.NAME`, and from a struct called `arm_features`."""
    whole = frame.get_column("arm_features", default=pl.Series([]))
    columns = whole.struct.unnest().to_dict() if isinstance(whole.dtype, pl.Struct) else {}
    columns |= {
        name.removeprefix(ARM_FEATURE): frame[name] for name in frame.columns if name.startswith(ARM_FEATURE)
    }
    return pl.DataFrame({name: each for name, each in columns.items() if each.null_count() < len(each)})


def as_declared(frame: pl.DataFrame, declared: Mapping[str, bool]) -> pl.DataFrame:
    """Each column as numbers or text. `declared` says which are numbers, and others keep their kind."""
    spellings = {plain_name(name): name for name in declared if name not in frame.columns}
    columns = []
    for column in frame.get_columns():
        name = column.name if column.name in declared else spellings.get(column.name, column.name)
        is_number = declared.get(name, column.dtype.is_numeric())
        if not column.dtype.is_nested():
            columns.append((as_numbers(column).fill_nan(None) if is_number else as_text(column)).alias(name))
    return pl.DataFrame(columns)


def is_blank(frame: pl.DataFrame) -> Bools:
    return frame.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()


def _alike(table: pl.DataFrame, logged: pl.DataFrame, arms: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The table gains the log's columns. One that is text in either becomes text in both."""
    columns = table.to_dict()
    for each in logged.get_columns():
        if columns.setdefault(each.name, each.clear(arms)).dtype != each.dtype:
            columns[each.name], logged = as_text(columns[each.name]), logged.with_columns(as_text(each))
    return pl.DataFrame(columns), logged
