"""A buffer that may grow large, so that a checkpoint holds only the rows that have changed."""

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, concatenate
from bandit_worker.pipeline.formats.checkpoint import JournalRows
from bandit_worker.pipeline.join.buffer import Buffer


class Journal(Buffer):
    """Each row gets a rising `serial`. Rows leave only by `take_before`, so no checkpoint need tell of it."""

    def __init__(self, stored: list[JournalRows], since: int) -> None:
        """From what `changes` gave, without the rows before `since`."""
        super().__init__(dtype := stored[-1].rows.dtype)
        rows = concatenate([each.rows.compress(each.rows["time"] >= since) for each in stored], dtype)
        super().add(rows.take(len(rows) - 1 - np.unique(rows["serial"][::-1], return_index=True)[1]))
        self._next_serial = stored[-1].next_serial

    def add(self, rows: Table) -> None:
        rows["serial"], rows["is_unsaved"] = self._next_serial + np.arange(len(rows)), True
        self._next_serial += len(rows)
        super().add(rows)

    def edit(self, places: Ints, **columns: Ints) -> None:
        """Not their ids or times."""
        for name, values in columns.items():
            self.table[name][places] = values
        self.table["is_unsaved"][places] = True

    def changes(self, is_whole: bool) -> JournalRows:
        """Since the last call."""
        places, is_unsaved = self.places(), self.table["is_unsaved"]
        places = places if is_whole else places[is_unsaved[places] != 0]
        is_unsaved[places] = False
        return JournalRows(self.table.take(places), self._next_serial)
