"""Finds the earliest place from which the shuffle partition must be replayed to rebuild a shard.

The rows since the *settled* bookmark are the only ones still alive. But whether one of them was a repeat,
or found its impression, depends on the rows that were alive when it was read. So a replay starts one
such hop further back.

A row far ahead of its partition, such as one from today in a log from 2019, would stay alive and hold
the restart point still. Its id is a *stray*: the checkpoint stores a stray's state outright.
"""

from bisect import bisect_left
from collections import deque

import numpy as np

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.formats.checkpoint import STRAY, Bookmark
from bandit_worker.units import HOUR, NEVER, SECOND

STRAY_DISTANCE = HOUR
MAX_STRAYS = 100_000
_BOOKMARKS_PER_LIFE = 16
_MOST_MESSAGES_APART = 256


class RestartPoint:
    def __init__(self, start: Bookmark, settled: int, strays: Table) -> None:
        self.settled = settled
        self._bookmarks = deque([start])
        self._horizons = deque([NEVER])  # for each bookmark, when the last row before it expires
        self._horizon = NEVER
        self._strays = {id_low: (offset, expiry) for id_low, offset, expiry in strays.tolist()}

    @property
    def start(self) -> Bookmark:
        return self._bookmarks[0]

    def strays(self) -> Table:
        """Those that a replay would not rebuild."""
        return np.array([(key, *each) for key, each in self._strays.items() if each[0] < self.settled], STRAY)

    def note_rows(self, offset: int, rows: Table, expiries: Ints, progress: Ints) -> None:
        far = rows["time"] > progress[rows["source"]] + STRAY_DISTANCE
        if far.any():
            for index in np.flatnonzero(far).tolist():
                id_low = int(rows["id_low"][index])
                if id_low in self._strays or len(self._strays) < MAX_STRAYS:
                    first_offset, expiry = self._strays.get(id_low, (offset, NEVER))
                    self._strays[id_low] = (first_offset, max(expiry, int(expiries[index])))
                else:
                    far[index] = False
            expiries = expiries[~far]
        self._horizon = int(expiries.max(initial=self._horizon))

    def note_position(self, offset: int, sources: Table, watermark: int) -> None:
        last = self._bookmarks[-1]
        step = max((self._horizon - watermark) // _BOOKMARKS_PER_LIFE, SECOND)
        if watermark < last.watermark + step and offset < last.offset + _MOST_MESSAGES_APART:
            return
        self._bookmarks.append(Bookmark(offset, sources.copy(), watermark))
        self._horizons.append(self._horizon)
        settled = self._bookmarks[self._latest_expired_by(watermark)]
        if settled.offset > self.settled:
            self.settled = settled.offset
            for _ in range(self._latest_expired_by(settled.watermark)):
                self._bookmarks.popleft()
                self._horizons.popleft()
            self._strays = {key: each for key, each in self._strays.items() if each[1] >= settled.watermark}

    def _latest_expired_by(self, watermark: int) -> int:
        return bisect_left(self._horizons, max(watermark, NEVER + 1)) - 1
