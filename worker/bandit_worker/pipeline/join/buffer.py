"""Rows that wait, by id, until the watermark passes them."""

from typing import Any

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table, concatenate, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.columns.pages import zeros_apart
from bandit_worker.core.units import FOREVER
from bandit_worker.pipeline.join.entries import LOOK_AHEAD

_GONE = FOREVER  # as a row's time
_BUCKETS_PER_ROW = 4  # so that most look-ups meet an empty bucket


class Buffer:
    """A hash table with chains, since any number of rows may have one id. A place holds until `add`."""

    _earliest: int

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._refill(np.empty(0, dtype), 0)

    def __len__(self) -> int:
        return self._held

    def places(self) -> Ints:
        return np.flatnonzero(self._times[: self._used] != _GONE)

    def rows(self) -> Table:
        return self.table.take(self.places())

    def add(self, rows: Table) -> None:
        if not len(rows):
            return
        if self._used + len(rows) > len(self.table):
            self._refill(self.rows(), len(rows))
        self._append(rows)

    def find(self, ids: Table) -> Ints:
        """The places of the rows with any of these rows' ids, in the order that they were added."""
        if not (self._held and len(ids)):
            return np.empty(0, np.int64)
        found, links = np.empty(self._held, np.int64), self._links
        count = _find(*self._ids(self.table), self._times, self._heads, links, *self._ids(ids), found)
        return np.sort(found[:count])

    def take(self, places: Ints) -> Table:
        self._times[places] = _GONE
        self._held -= len(places)
        return self.table.take(places)

    def take_before(self, time: int) -> Table:
        if time <= self._earliest:
            return self.table[:0]
        times = self._times[: self._used]
        expired = Buffer.take(self, np.flatnonzero(times < time))
        self._earliest = int(times.min(initial=FOREVER))
        return expired

    def replace(self, unwanted: Bools, rows: Table) -> None:
        """Drop those of `rows()` that are marked, and add others."""
        self._refill(concatenate([self.rows()[~unwanted], rows], rows.dtype), 0)

    @staticmethod
    def _ids(rows: Table) -> tuple[Ints, int]:
        """As words and a stride, so that one kernel serves every table. An id is a row's first two."""
        return np.ascontiguousarray(rows).view(np.int64), rows.itemsize // 8

    def _refill(self, rows: Table, more: int) -> None:
        capacity = 2 * (len(rows) + more) + 64
        self.table, self._times = zeros_apart(capacity, rows.dtype), zeros_apart(capacity, np.int64)
        self._heads = zeros_apart(1 << (_BUCKETS_PER_ROW * capacity // 2).bit_length(), np.int32)
        self._heads[:], self._links = -1, zeros_apart(capacity, np.int32)
        self._used = self._held = 0
        self._earliest = FOREVER
        self._append(rows)

    def _append(self, rows: Table) -> None:
        start, self._used = self._used, self._used + len(rows)
        self.table[start : self._used].view(np.int64)[:] = self._ids(rows)[0]
        self._times[start : self._used] = rows["time"]
        _link(*self._ids(rows), self._heads, self._links, start)
        self._held += len(rows)
        self._earliest = int(self._times[start : self._used].min(initial=self._earliest))


@kernel
def _link(ids: Ints, stride: int, heads: Table, links: Table, start: int) -> None:
    for index in range(len(ids) // stride):
        bucket = ids[index * stride] >> 16 & (len(heads) - 1)
        links[start + index], heads[bucket] = heads[bucket], start + index


@kernel
def _find(
    held: Ints, width: int, times: Ints, heads: Table, links: Table, ids: Ints, stride: int, found: Ints
) -> int:
    """A row that is found leaves its chain until the end, so that repeated ids do not meet it again."""
    count, mask = 0, len(heads) - 1
    for word in range(0, len(ids), stride):
        # First the bucket, and once that is in the cache, its first row.
        prefetch(heads, ids[min(word + 2 * LOOK_AHEAD * stride, len(ids) - stride)] >> 16 & mask)
        soon = max(heads[ids[min(word + LOOK_AHEAD * stride, len(ids) - stride)] >> 16 & mask], 0)
        prefetch(held, soon * width)
        prefetch(times, soon)
        prefetch(links, soon)
        bucket, previous = ids[word] >> 16 & mask, -1
        at = heads[bucket]
        while at >= 0:
            matches = held[at * width] == ids[word] and held[at * width + 1] == ids[word + 1]
            if matches and times[at] != _GONE:
                found[count] = at
                count += 1
            if not matches and times[at] != _GONE:
                previous = at
            elif previous < 0:
                heads[bucket] = links[at]
            else:
                links[previous] = links[at]
            at = links[at]
    for at in found[:count]:
        bucket = held[at * width] >> 16 & mask
        links[at], heads[bucket] = heads[bucket], at
    return count
