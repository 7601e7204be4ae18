"""Work on a column of lists. Each has a head: a LIST token that points at its elements' rows."""

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, kernel
from bandit_worker.columns.tokens import LIST, NULL, TOKEN, UNKNOWN, as_blocks, set_token
from bandit_worker.pipeline.ingest.operators import TRUE, UNDECIDED

UNSURE, ABSENT = -2, -1
"""In place of a row's number."""


def gather(table: Table, column: int, rows: Ints) -> Table:
    """From [row, column] tokens."""
    tokens = np.empty(len(rows), TOKEN)
    _gather(np.ascontiguousarray(table), column, rows, tokens)
    return tokens


def take_rows(rows: Ints, which: Ints) -> Ints:
    """UNSURE and ABSENT stay as they are."""
    taken = np.empty(len(which), np.int64)
    _take_rows(rows, which, taken)
    return taken


def beside(columns: list[Table], table: Table, rows: Ints) -> Table:
    """[row, column] These columns, and then those rows of the table."""
    joined = np.empty((len(rows), len(columns) + table.shape[1]), TOKEN)
    first = np.array(list(map(as_blocks, columns)), np.complex128).reshape(len(columns), len(rows))
    _join_rows(first, as_blocks(np.ascontiguousarray(table)), rows, as_blocks(joined))
    return joined


def unnest(tokens: Table) -> tuple[Table, Ints]:
    """The rows of all the lists' elements, and heads that point into those. What is no list becomes null."""
    heads = np.empty(len(tokens), TOKEN)
    rows = np.empty(_line_up(tokens, heads), np.int64)
    _list_rows(tokens, rows)
    return heads, rows


def filtered(heads: Table, answers: Ints) -> tuple[Table, Ints]:
    """As `unnest`, with only the elements whose answer is TRUE. One that is UNDECIDED spoils its list."""
    shorter, rows = np.empty(len(heads), TOKEN), np.empty(len(answers), np.int64)
    return shorter, rows[: _filter(heads, answers, shorter, rows)]


def rows_at(heads: Table, index: int) -> Ints:
    """Of each list's element at this index, which counts from the end if it is negative."""
    rows = np.empty(len(heads), np.int64)
    _rows_at(heads, index, rows)
    return rows


@kernel
def _gather(table: Table, column: int, rows: Ints, tokens: Table) -> None:
    for index in range(len(rows)):
        if rows[index] >= 0:
            tokens[index] = table[np.uint64(rows[index]), np.uint64(column)]
        else:
            set_token(tokens[index], NULL if rows[index] == ABSENT else UNKNOWN, 0, 0)


@kernel
def _take_rows(rows: Ints, which: Ints, taken: Ints) -> None:
    for index, at in enumerate(which):
        taken[index] = rows[at] if at >= 0 else at


@kernel
def _join_rows(columns: Table, table: Table, rows: Ints, joined: Table) -> None:
    for index in range(len(rows)):
        for column in range(len(columns)):
            joined[index, column] = columns[column, index]
        source, target = table[rows[index]], joined[index, len(columns) :]
        for column in range(len(source)):
            target[column] = source[column]


@kernel
def _line_up(tokens: Table, heads: Table) -> int:
    count = 0
    for index in range(len(tokens)):
        kind = tokens[index]["kind"]
        size = tokens[index]["size"] * (kind == LIST)
        set_token(heads[index], kind if kind in (LIST, UNKNOWN) else NULL, count, size)
        count += size
    return count


@kernel
def _list_rows(tokens: Table, rows: Ints) -> None:
    count = 0
    for token in tokens:
        row, end = token["value"], count + token["size"] * (token["kind"] == LIST)
        while count < end:  # a `for` would be set up for long lists, and most are short
            rows[count], row, count = row, row + 1, count + 1


@kernel
def _filter(heads: Table, answers: Ints, shorter: Table, rows: Ints) -> int:
    count = 0
    for index in range(len(heads)):
        head, first = heads[index], count
        kind = head["kind"]
        for row in range(head["value"], head["value"] + head["size"] * (kind == LIST)):
            if answers[row] == UNDECIDED:
                kind, count = UNKNOWN, first
                break
            rows[count] = row
            count += answers[row] == TRUE
        set_token(shorter[index], kind, first, count - first)
    return count


@kernel
def _rows_at(heads: Table, index: int, rows: Ints) -> None:
    for at in range(len(heads)):
        head = heads[at]
        within = index + head["size"] * (index < 0)
        missing = UNSURE if head["kind"] == UNKNOWN else ABSENT
        rows[at] = head["value"] + within if 0 <= within < head["size"] else missing
