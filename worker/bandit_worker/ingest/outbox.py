"""Collects decoded rows into rounds: one shuffle message for every shard."""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from bandit_worker.columns.grouping import split
from bandit_worker.columns.kernel import stack
from bandit_worker.columns.numbering import Numbering
from bandit_worker.config import Config
from bandit_worker.formats.shuffle import CLICK_ROW, IMPRESSION_ROW, INVALID_ROW, PART, ArmNames, Shuffle
from bandit_worker.ingest.progress import Progress
from bandit_worker.ingest.records import Rows
from bandit_worker.units import NEVER, micros

# A bound on one row in a message, and on an arm's names with their key.
_ROW_BYTES = 48
_NAME_OVERHEAD_BYTES = 16
_TABLES = {"impressions": IMPRESSION_ROW, "clicks": CLICK_ROW, "invalid": INVALID_ROW}


@dataclass
class Cursor:
    """Where one source stands, counting the rows that are still in the outbox."""

    offset: int = 0
    progress: Progress = field(default_factory=Progress)
    caught_up: bool = False

    def part(self, source: int, start: int) -> tuple[int, ...]:
        newest = max(self.progress.latest, default=NEVER)
        return source, start, self.offset, self.progress.time, newest, self.progress.heard, self.caught_up


class Outbox:
    def __init__(self, cursors: dict[int, Cursor]) -> None:
        self.cursors = cursors
        self._chunks: list[Rows] = []
        self._arms, self._names = Numbering(), list[tuple[str, str]]()
        self._starts = {source: cursor.offset for source, cursor in cursors.items()}
        self.size_bytes = 0
        """The most that one shard's message, or the evidence from it, can hold."""
        self.context_width = 0

    def __bool__(self) -> bool:
        """Whether the shards have anything to hear."""
        return bool(self._starts)

    def add(self, source: int, rows: Rows, end: int) -> None:
        """Take the rows that were decoded from the source's records before offset `end`."""
        cursor = self.cursors[source]
        self._starts.setdefault(source, cursor.offset)
        cursor.offset, cursor.caught_up = end, False
        cursor.progress = cursor.progress.after(rows)
        self._chunks.append(rows)
        self._arms.number(rows.impressions["arm"])
        new_names = list(map(rows.names.__getitem__, self._arms.keys[len(self._names) :].tolist()))
        self._names += new_names
        # In the evidence, a context comes with its impression and again with its clicks.
        self.size_bytes += 8 * self.context_width * (2 * len(rows.impressions) + len(rows.clicks))
        self.size_bytes += _ROW_BYTES * len(rows) + sum(len(held.letter) for held in rows.held_letters)
        self.size_bytes += len(msgspec.msgpack.encode(new_names)) + _NAME_OVERHEAD_BYTES * len(new_names)

    def note_end(self, source: int, least_progress: int = NEVER) -> None:
        """The source has been read to its end, so it may hold the others back only so far."""
        cursor = self.cursors[source]
        progress = cursor.progress.at_end(least_progress)
        if not cursor.caught_up or progress != cursor.progress:
            self._starts.setdefault(source, cursor.offset)
            cursor.caught_up, cursor.progress = True, progress

    def newest_progress(self) -> int:
        return max((cursor.progress.time for cursor in self.cursors.values()), default=NEVER)

    def take_round(self, shards: int, partition_counts: tuple[int, ...], config: Config) -> list[Shuffle]:
        chunks = self._chunks
        parts = np.array(
            [self.cursors[source].part(source, start) for source, start in self._starts.items()], PART
        )
        names = ArmNames(self._arms.keys, msgspec.msgpack.encode(self._names))
        no_names = ArmNames(names.keys[:0], msgspec.msgpack.encode([]))
        held = {(each.source, each.offset): each for chunk in chunks for each in chunk.held_letters}
        self._arms, self._names = Numbering(), []
        self._chunks, self._starts, self.size_bytes = [], {}, 0

        messages = []
        tables = (
            split([getattr(chunk, name) for chunk in chunks], row, "id_high", shards)
            for name, row in _TABLES.items()
        )
        contexts = stack([chunk.contexts for chunk in chunks])
        homes = (
            np.concatenate([chunk.impressions["id_high"] for chunk in chunks]) % shards
            if contexts.size
            else None
        )
        for shard, (impressions, clicks, invalid) in enumerate(zip(*tables, strict=True)):
            negative = clicks[clicks["reward"] < 0][["source", "offset"]].tolist() if held else []
            message = Shuffle(
                partition_counts=partition_counts,
                lateness=micros(config.allowed_lateness),
                outage=micros(config.max_outage),
                parts=parts,
                impressions=impressions,
                contexts=np.empty((len(impressions), 0))
                if homes is None
                else contexts.compress(homes == shard, axis=0),
                clicks=clicks,
                invalid=invalid,
                names=names if len(impressions) else no_names,
                held_letters=[held[each] for each in negative],
            )
            messages.append(message)
        return messages
