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


def split(tables: list[Table], dtype: np.dtype[Any], field: str, parts: int) -> list[Table]:
    """All the tables' rows by `field`, which has 32 bits, modulo `parts`. Each part keeps their order."""
    if parts == 1:
        return [concatenate(tables, dtype)]
    matrices, by = [as_matrix(each) for each in tables if len(each)], (dtype.names or ()).index(field)
    cursors = np.zeros(parts + 1, np.int64)
    for matrix in matrices:
        _count(matrix, by, cursors[1:])
    cursors = cursors.cumsum()
    ordered = np.empty(cursors[-1], dtype)
    pieces = [ordered[start:end] for start, end in pairwise(cursors.tolist())]
    for matrix in matrices:
        _scatter(matrix, by, cursors[:-1], as_matrix(ordered))
    return pieces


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
