"""A token is one value of a record, in the form that kernels read."""

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Row, Table, inlined
from bandit_worker.columns.slices import Slices

NULL, INTEGER, UNSIGNED, FLOAT, BOOLEAN, TEXT, LIST, OBJECT, UNKNOWN = range(9)
"""UNKNOWN is whatever only the slow path can tell."""

# `value` is a number's bits, where a text starts, or the row of a list's first element. `size` is a text's
# bytes or a list's elements.
TOKEN = np.dtype([("kind", "<i4"), ("size", "<i4"), ("value", "<i8")])


class TokenTable:
    """[row, column] tokens, to which rows can be added."""

    def __init__(self, capacity: int, columns: int) -> None:
        self._all: Table = np.empty((capacity, columns), TOKEN)
        self.tokens = self._all[:0]

    def add(self, count: int) -> Table:
        """The new rows, to be filled in. Those that it gave before may have moved."""
        start = len(self.tokens)
        if start + count > len(self._all):
            self._all = np.empty((8 * start + count, self._all.shape[1]), TOKEN)
            as_blocks(self._all)[:start] = as_blocks(self.tokens)
        self.tokens = self._all[: start + count]
        return self.tokens[start:]


def make_tokens(count: int, kind: int | Ints, value: int | Ints = 0, size: int | Ints = 0) -> Table:
    if count > 1 and all(isinstance(each, int) for each in (kind, value, size)):
        return np.full(count, as_blocks(make_tokens(1, kind, value, size))).view(TOKEN)
    tokens = np.empty(count, TOKEN)
    tokens["kind"], tokens["value"], tokens["size"] = kind, value, size
    return tokens


def texts_of(tokens: Table, text: Bytes) -> Slices:
    """Of tokens that are all TEXT."""
    return Slices(text, tokens["value"].copy(), tokens["size"].astype(np.int64))


def owners_of(lists: Table) -> Ints:
    """For each element of these LIST tokens, the row of its list."""
    return np.repeat(np.arange(len(lists)), lists["size"])


def as_blocks(tokens: Table) -> Table:
    """The same memory without the fields, which numpy would copy one at a time."""
    return tokens.view(np.complex128)


def copy_tokens(tokens: Table) -> Table:
    return as_blocks(tokens).copy().view(TOKEN)


@inlined
def set_token(token: Row, kind: int, value: int, size: int) -> None:
    token["kind"], token["value"], token["size"] = kind, value, size


@inlined
def find_kinds(words: Ints, kinds: Ints) -> None:
    """From [row, column] tokens as pairs of words, `kinds[2 * column]` gets a bit for each kind in it.

    Most columns hold one, which spares the tests for the others. Taking every word lets this be vectorised.
    """
    kinds[:] = 0
    for row in range(len(words)):
        for at in range(words.shape[1]):
            kinds[at] |= 1 << (words[row, at] & 63)


@inlined
def as_float(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


@inlined
def number_of(kind: int, value: int) -> float:
    """Of a FLOAT, an INTEGER or a BOOLEAN."""
    return as_float(value) if kind == FLOAT else float(value)
