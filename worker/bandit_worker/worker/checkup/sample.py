"""The newest records of the input topics, and what the worker would make of them."""

from collections import deque

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.pipeline.ingest.records import Records, Rows


class PartitionSample:
    """Consecutive records of one partition: as many before the offset `end` as the limits allow."""

    def __init__(self, start: int, end: int, most_bytes: int) -> None:
        self.start, self.end, self.most_bytes = start, end, most_bytes
        self.position = start
        """The next offset to read."""
        self.chunks, self._bytes = deque[Records](), 0

    @property
    def is_finished(self) -> bool:
        return self.position >= self.end

    def add(self, records: Records) -> None:
        if count := int(records.offsets.searchsorted(self.end)):
            self.chunks.append(records.take(slice(count)))
            self._bytes += int(self.chunks[-1].values.sizes.clip(0).sum())
        while self._bytes > self.most_bytes and (len(self.chunks) > 1 or len(self.chunks[0]) > 1):
            oldest = self.chunks.popleft()
            freed = oldest.values.sizes.clip(0).cumsum()
            dropped = int(freed.searchsorted(self._bytes - self.most_bytes)) + 1
            dropped = min(dropped, len(oldest) - (not self.chunks))  # the newest record always stays
            self._bytes -= int(freed[dropped - 1])
            if dropped < len(oldest):
                self.chunks.appendleft(oldest.take(slice(dropped, None)))
            self.start = int(self.chunks[0].offsets[0])

    def skip_ahead(self) -> bool:
        """If most of what is left would not be kept anyway, start again nearer the end."""
        if not self.chunks:
            return False
        usual_size = max(np.median(np.concatenate([each.values.sizes for each in self.chunks])), 1)
        fitting = int(self.most_bytes / usual_size) + 1
        if self.end - self.position <= 2 * fitting:
            return False
        self.start = self.position = self.end - fitting
        self.chunks, self._bytes = deque(), 0
        return True


Sample = dict[int, PartitionSample]
"""By input."""


def times_by_input(rows: Rows) -> dict[int, Ints]:
    """Each partition's event times, in the order of its records."""
    inputs, offsets, times = (
        np.concatenate([rows.impressions[name], rows.clicks[name]]) for name in ("input_id", "offset", "time")
    )
    order = np.lexsort((offsets, inputs))
    distinct, firsts = np.unique(inputs[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(times[order], firsts)[1:], strict=True))
