"""Group-by and split for tables."""

from itertools import pairwise
from typing import Any

import numpy as np

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Floats, Ints, Table, as_matrix, concatenate, inlined, kernel

SUM, SUM_FLOATS, LEAST, GREATEST = range(4)


def combine(table: Table, reductions: Ints) -> Table:
    """One row for each distinct key, in order of first appearance. Overwrites `table`.

    The last fields are reduced as `reductions` says; those before them are the key.
    """
    matrix = as_matrix(table)
    slots = np.zeros(1 << (2 * len(table)).bit_length(), np.int64)
    return table[: _combine(matrix, matrix.view(np.float64), reductions, slots)]


class Splitter:
    """Collects tables, and deals their rows out by a 32-bit field, modulo the number of parts."""

    def __init__(self, dtype: np.dtype[Any], field: str, parts: int) -> None:
        self._dtype, self._by = dtype, (dtype.names or ()).index(field)
        self._tables: list[Table] = []
        self.counts = np.zeros(parts, np.int64)

    def add(self, table: Table) -> None:
        if len(table):
            self._tables.append(table)
            _count(as_matrix(table), self._by, self.counts)

    def parts(self) -> list[Table]:
        """Each in the order that its rows were added."""
        if len(self.counts) == 1:
            return [concatenate(self._tables, self._dtype)]
        ends = self.counts.cumsum()
        ordered, cursors = np.empty(ends[-1], self._dtype), ends - self.counts
        for table in self._tables:
            _scatter(as_matrix(table), self._by, cursors, as_matrix(ordered))
        return [ordered[start:end] for start, end in pairwise([0, *ends.tolist()])]


@inlined
def _same_key(matrix: Ints, one: int, other: int, keys: int) -> bool:
    difference = 0
    for column in range(keys):
        difference |= matrix[one, column] ^ matrix[other, column]
    return difference == 0


@kernel
def _combine(matrix: Ints, floats: Floats, reductions: Ints, slots: Ints) -> int:
    keys, mask, groups = matrix.shape[1] - len(reductions), len(slots) - 1, 0
    for row in range(len(matrix)):
        digest = 0
        for column in range(keys):
            digest = digest * 1_000_003 + matrix[row, column]
        slot = scramble(digest) & mask
        while slots[slot] and not _same_key(matrix, slots[slot] - 1, row, keys):
            slot = (slot + 1) & mask
        if not slots[slot]:
            for column in range(matrix.shape[1]):
                matrix[groups, column] = matrix[row, column]
            groups += 1
            slots[slot] = groups
            continue
        group = slots[slot] - 1
        for column in range(keys, matrix.shape[1]):
            reduction = reductions[column - keys]
            if reduction == SUM:
                matrix[group, column] += matrix[row, column]
            elif reduction == SUM_FLOATS:
                floats[group, column] += floats[row, column]
            elif reduction == LEAST:
                matrix[group, column] = min(matrix[group, column], matrix[row, column])
            else:
                matrix[group, column] = max(matrix[group, column], matrix[row, column])
    return groups


@kernel
def _count(matrix: Ints, by: int, counts: Ints) -> None:
    for row in range(len(matrix)):
        counts[np.uint32(matrix[row, by]) % np.uint32(len(counts))] += 1


@kernel
def _scatter(matrix: Ints, by: int, cursors: Ints, ordered: Ints) -> None:
    for row in range(len(matrix)):
        part = np.uint32(matrix[row, by]) % np.uint32(len(cursors))
        target = ordered[cursors[part]]
        for column in range(matrix.shape[1]):
            target[column] = matrix[row, column]
        cursors[part] += 1
