"""Records before they are decoded, and rows after."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, concatenate, stack
from bandit_worker.columns.slices import Slices, runs
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.formats import shuffle
from bandit_worker.pipeline.formats.categories import Spellings

CHUNK_RECORDS = 4096
CHUNK_BYTES = 2 << 20


@dataclass(frozen=True)
class Records:
    """Some records of one partition or file, in order. A null value is empty."""

    topic: str
    partition: int
    values: Slices
    offsets: Ints
    times: Ints
    """The records' own times, or NEVER."""
    keys: Slices | None = None
    headers: Slices | None = None
    """Each record's, as `headers.py` reads them."""

    @classmethod
    def without_kafka(cls, origin: str, values: Slices | list[bytes], offsets: Ints) -> Self:
        slices = values if isinstance(values, Slices) else Slices.of(values)
        return cls(origin, 0, slices, offsets, np.full(len(values), NEVER))

    def __len__(self) -> int:
        return len(self.offsets)

    def key_at(self, index: int) -> bytes | None:
        return None if self.keys is None or self.keys.sizes[index] < 0 else self.keys[index]

    def headers_at(self, index: int) -> bytes:
        return b"" if self.headers is None or self.headers.sizes[index] <= 1 else self.headers[index]

    def chunks(self, most_records: int = CHUNK_RECORDS) -> Iterator["Records"]:
        return map(self.take, runs(self.values.sizes, CHUNK_BYTES, most_records))

    def take(self, which: Ints | slice) -> "Records":
        values, offsets, times = self.values.take(which), self.offsets[which], self.times[which]
        keys, headers = (each.take(which) if each else None for each in (self.keys, self.headers))
        return Records(self.topic, self.partition, values, offsets, times, keys, headers)


@dataclass
class Rows:
    impressions: Table = field(default_factory=lambda: np.empty(0, shuffle.IMPRESSION_ROW))
    contexts: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """One row for each impression."""
    clicks: Table = field(default_factory=lambda: np.empty(0, shuffle.CLICK_ROW))
    invalid: Table = field(default_factory=lambda: np.empty(0, shuffle.INVALID_ROW))
    names: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The experiment and arm behind each arm key, and maybe others. A decoder's chunks share it."""
    held_letters: list[shuffle.HeldLetter] = field(default_factory=list)
    early: list[shuffle.EarlyImpression] = field(default_factory=list)
    categories: Spellings = field(default_factory=dict)
    """Those that were discovered in the contexts."""
    unseen: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The `id_low` of each impression that is skipped since it was not in view."""

    def __len__(self) -> int:
        return len(self.impressions) + len(self.clicks) + len(self.invalid)

    def skip_unseen(self, impressions: Table) -> None:
        skipped = np.zeros(len(impressions), shuffle.INVALID_ROW)
        for column in ("id_high", "input_id", "offset"):
            skipped[column] = impressions[column]
        skipped["is_skipped"], self.unseen = True, impressions["id_low"].copy()
        self.invalid = concatenate([self.invalid, skipped], shuffle.INVALID_ROW)

    def hide_units(self, can_read_again: bool) -> None:
        """Marks each held record in which any event has a unit, and leaves out its bytes if it can."""
        if not (self.held_letters or self.early):
            return
        offsets = {each.get("offset") for each in self.early if each.get("unit")}
        for rows in (self.impressions, self.clicks):
            offsets.update(rows["offset"][rows["unit"] != 0].tolist())
        for letter in (*self.held_letters, *(each.letter for each in self.early)):
            if letter and letter.offset in offsets:
                letter.has_unit = True
                if can_read_again:
                    letter.drop_bytes()

    @classmethod
    def of_same_records(cls, pieces: list[Self]) -> Self:
        """From several mappings. The clicks are in the records' order, and each record is held once."""
        merged = cls.merge(pieces)
        if sum(bool(len(each.clicks)) for each in pieces) > 1:
            merged.clicks = merged.clicks.take(np.argsort(merged.clicks["offset"], kind="stable"))
            held: dict[int, shuffle.HeldLetter] = {}
            for letter in merged.held_letters:
                first = held.setdefault(letter.offset, letter)
                if letter.reward_path not in first.reward_path.split(" or "):
                    first.reward_path += f" or {letter.reward_path}"
            merged.held_letters = list(held.values())
        return merged

    @classmethod
    def merge(cls, chunks: list[Self]) -> Self:
        merged = cls(
            concatenate([chunk.impressions for chunk in chunks], shuffle.IMPRESSION_ROW),
            stack([chunk.contexts for chunk in chunks]),
            concatenate([chunk.clicks for chunk in chunks], shuffle.CLICK_ROW),
            concatenate([chunk.invalid for chunk in chunks], shuffle.INVALID_ROW),
        )
        for names in {id(chunk.names): chunk.names for chunk in chunks if chunk.names}.values():
            merged.names = merged.names | names if merged.names else names
        merged.held_letters = [letter for chunk in chunks for letter in chunk.held_letters]
        merged.early = [each for chunk in chunks for each in chunk.early]
        merged.unseen = concatenate([chunk.unseen for chunk in chunks], merged.unseen.dtype)
        for chunk in chunks:
            merged.categories |= chunk.categories
        return merged
