"""A buffer that may grow large, so that a checkpoint holds only the rows that have changed."""

from typing import Any

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, concatenate
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.join.buffer import Buffer


class Journal(Buffer):
    """Each row gets a rising `serial`. A row that was taken is stored as one that has expired."""

    def __init__(self, dtype: np.dtype[Any], stored: list[Table], since: int) -> None:
        """From what `changes` gave, without the rows before `since`."""
        super().__init__(dtype)
        rows = concatenate(stored, dtype)
        serials, lasts = np.unique(rows["serial"][::-1], return_index=True)
        rows = rows.take(len(rows) - 1 - lasts)
        super().add(rows.compress(rows["time"] >= since))
        self._next = self._first_unsaved = int(serials.max(initial=-1)) + 1
        self._edits: list[Table] = []

    def add(self, rows: Table) -> None:
        rows["serial"] = self._next + np.arange(len(rows))
        self._next += len(rows)
        super().add(rows)

    def take(self, places: Ints) -> Table:
        rows = super().take(places)
        gone = rows.copy()
        gone["time"] = NEVER
        self._note(gone)
        return rows

    def put(self, places: Ints, rows: Table) -> None:
        """Their ids and times must be as before."""
        self.table[places] = rows
        self._note(rows)

    def changes(self, is_whole: bool) -> Table:
        """Since the last call."""
        places = self.places()
        if is_whole:
            self._edits = []
        else:
            places = places[self.table["serial"][: self._used].searchsorted(self._first_unsaved) <= places]
        rows = concatenate([*self._edits, self.table.take(places)], self.table.dtype)
        self._edits, self._first_unsaved = [], self._next
        return rows

    def _note(self, rows: Table) -> None:
        if len(saved := rows.compress(rows["serial"] < self._first_unsaved)):
            self._edits.append(saved)
