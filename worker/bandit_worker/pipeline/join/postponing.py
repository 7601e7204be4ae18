"""Keeps the work of applying events again in proportion to the events read: a token bucket.

An exposure that opens or moves a window has its unit's held events applied again. For a constant id with a
million of them that would be quadratic. So while the shard is in debt, such a unit's exposures wait, and
then share one pass.
"""

import numpy as np

from bandit_worker.columns.kernel import Bools, Table, concatenate
from bandit_worker.core.limits import MAX_REAPPLIED_EVENTS
from bandit_worker.core.units import FOREVER
from bandit_worker.pipeline.formats.checkpoint import UnitState
from bandit_worker.pipeline.formats.shuffle import IMPRESSION_ROW

_PAID_BY_EVENT, _PAID_BY_MESSAGE = 4, 2000
_HEAVY_EVENTS = 200


class Postponed:
    def __init__(self, stored: UnitState) -> None:
        self.debt, self.heavy_units = stored.debt, list(stored.heavy_units)
        self._rows, self._count, self._earliest = list[Table](), 0, FOREVER
        self.add(stored.postponed)

    def __len__(self) -> int:
        return self._count

    def rows(self) -> Table:
        return concatenate(self._rows, IMPRESSION_ROW)

    def charge(self, reapplied: Table) -> None:
        self.debt += len(reapplied)
        if self.debt > MAX_REAPPLIED_EVENTS:
            units, counts = np.unique(reapplied["id_low"], return_counts=True)
            self.heavy_units = sorted({*self.heavy_units, *units[counts >= _HEAVY_EVENTS].tolist()})

    def pay(self, events: int) -> None:
        """Once for each message."""
        self.debt = max(self.debt - _PAID_BY_MESSAGE - _PAID_BY_EVENT * events, 0)
        if self.debt <= MAX_REAPPLIED_EVENTS:
            self.heavy_units = []

    def must_wait(self, exposures: Table, watermark: int) -> Bools:
        return np.isin(exposures["id_low"], self.heavy_units) & (exposures["time"] >= watermark)

    def add(self, exposures: Table) -> None:
        if len(exposures):
            self._rows.append(exposures)
            self._count += len(exposures)
            self._earliest = min(self._earliest, int(exposures["time"].min()))

    def take_due(self, watermark: int) -> Table:
        """All of them once the debt is paid, or when the watermark is about to make one late."""
        if self.heavy_units and self._earliest >= watermark:
            return np.empty(0, IMPRESSION_ROW)
        rows, self._rows, self._count, self._earliest = self.rows(), [], 0, FOREVER
        return rows
