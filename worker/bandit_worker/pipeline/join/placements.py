"""What many impressions have in common, stored once: the arm, where it was shown, and the rules."""

import numpy as np

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Ints, Table, kernel
from bandit_worker.columns.numbering import Numbering
from bandit_worker.pipeline.formats.checkpoint import PLACEMENT


class Placements:
    def __init__(self) -> None:
        self._numbering = Numbering()
        self.table: Table = np.empty(0, PLACEMENT)
        """By number, with room to spare."""

    def __len__(self) -> int:
        return len(self._numbering)

    def number(self, rows: Table) -> Ints:
        """Of each row's placement. The rows have its fields, among others."""
        keys, known = np.empty(len(rows), np.int64), len(self)
        _hash_placements(rows, keys)
        numbers = self._numbering.number(keys)
        if len(self) > len(self.table):
            self.table = np.resize(self.table, 2 * len(self))
        if len(self) > known:
            new = np.flatnonzero(numbers >= known)
            for field in PLACEMENT.names or ():
                self.table[field][numbers[new]] = rows[field][new]
        return numbers


@kernel
def _hash_placements(rows: Table, keys: Ints) -> None:
    for index in range(len(rows)):
        row = rows[index]
        rules = scramble(row["window"]) + (row["flags"] << 10 | row["position"])
        keys[index] = row["arm"] ^ scramble(rules ^ row["reward_code"] << 1 ^ row["watch"])
