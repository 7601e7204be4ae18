"""Records before they are decoded, and rows after."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, concatenate, stack
from bandit_worker.formats.shuffle import CLICK_ROW, IMPRESSION_ROW, INVALID_ROW, HeldLetter
from bandit_worker.units import NEVER

# Small enough to be decoded within the processor's cache.
CHUNK_RECORDS = 2048
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Records:
    """Some records of one partition or file, in order. A null value is empty."""

    topic: str
    partition: int
    values: list[bytes]
    offsets: Ints
    times: Ints
    """The records' own times, or NEVER."""
    longest: int
    """No value has more bytes."""
    key_at: Callable[[int], bytes | None] = lambda _index: None
    keys: Callable[[], list[bytes]] | None = None
    """All the keys at once, where they are known. A null key is empty."""

    @classmethod
    def without_kafka(cls, origin: str, values: list[bytes], offsets: Ints) -> Self:
        return cls(origin, 0, values, offsets, np.full(len(values), NEVER), max(map(len, values), default=0))

    def chunks(self) -> Iterator["Records"]:
        for start in range(0, len(self.values), CHUNK_RECORDS):
            yield self.take(np.arange(start, min(start + CHUNK_RECORDS, len(self.values))))

    def take(self, indexes: Ints) -> "Records":
        values = list(map(self.values.__getitem__, indexes.tolist()))
        offsets, times = self.offsets[indexes], self.times[indexes]
        return Records(
            self.topic,
            self.partition,
            values,
            offsets,
            times,
            self.longest,
            lambda at: self.key_at(indexes[at]),
        )


@dataclass
class Rows:
    impressions: Table = field(default_factory=lambda: np.empty(0, IMPRESSION_ROW))
    contexts: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """One row for each impression."""
    clicks: Table = field(default_factory=lambda: np.empty(0, CLICK_ROW))
    invalid: Table = field(default_factory=lambda: np.empty(0, INVALID_ROW))
    names: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The experiment and arm behind each arm key."""
    held_letters: list[HeldLetter] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.impressions) + len(self.clicks) + len(self.invalid)

    @classmethod
    def merge(cls, chunks: list[Self]) -> Self:
        merged = cls(
            concatenate([chunk.impressions for chunk in chunks], IMPRESSION_ROW),
            stack([chunk.contexts for chunk in chunks]),
            concatenate([chunk.clicks for chunk in chunks], CLICK_ROW),
            concatenate([chunk.invalid for chunk in chunks], INVALID_ROW),
        )
        for chunk in chunks:
            merged.names |= chunk.names
            merged.held_letters += chunk.held_letters
        return merged
