"""One shard of the join: a pure function of its shuffle partition."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.grouping import GREATEST, LEAST, SUM, SUM_FLOATS, combine
from bandit_worker.columns.kernel import Bools, Ints, Table, concatenate
from bandit_worker.formats.checkpoint import SOURCE, STORED_ENTRY, STRAY, Bookmark, Checkpoint
from bandit_worker.formats.evidence import CLICK_CELL, IMPRESSION_CELL, Evidence
from bandit_worker.formats.outcomes import (
    ACCEPTED,
    CLICKS,
    IMPRESSIONS,
    INVALID,
    LATE,
    ORPHAN,
    OUTCOMES,
    WAITING,
)
from bandit_worker.formats.shuffle import CLICK_ROW, HeldLetter, Shuffle
from bandit_worker.join.attribution import (
    EARLY,
    NOTES_PER_CLICK,
    admit_impressions,
    credit_clicks,
    watermark_seconds,
)
from bandit_worker.join.memory import ENTRY, NOTE, Memory
from bandit_worker.join.restart import RestartPoint
from bandit_worker.join.sources import Sources
from bandit_worker.join.waiting import WaitingRoom
from bandit_worker.units import NEVER

_IMPRESSION_SUMS = np.array([LEAST, GREATEST, SUM])
_CLICK_SUMS = np.array([SUM, SUM_FLOATS, SUM_FLOATS])
_BEGINNING = Checkpoint(
    start=Bookmark(0, np.empty(0, SOURCE), NEVER),
    emitted=0,
    settled=0,
    strays=np.empty(0, STRAY),
    stray_entries=np.empty(0, STORED_ENTRY),
    stray_clicks=np.empty(0, CLICK_ROW),
    stray_letters=[],
)


class Joined(NamedTuple):
    evidence: Evidence
    dead_letters: list[bytes]


class Shard:
    """Feed it the partition's messages in order, from `offset`."""

    def __init__(self, number: int, checkpoint: Checkpoint | None = None) -> None:
        self.number = number
        self._restored = checkpoint or _BEGINNING
        start = self._restored.start
        self.offset, self._watermark = start.offset, start.watermark
        self._sources = Sources(start.sources)
        self._restart = RestartPoint(start, self._restored.settled, self._restored.strays)
        self._memory, self._waiting = Memory(), WaitingRoom()
        self._held_letters: dict[tuple[int, int], HeldLetter] = {}
        self._restore_strays_if_due()

    @property
    def is_replaying(self) -> bool:
        return self.offset < self._restored.emitted

    def held_events(self, exact: bool = False) -> int:
        """Unless `exact`, this counts expired entries whose space has not been taken back."""
        memory = self._memory
        return len(self._waiting) + (
            memory.count_live(watermark_seconds(self._watermark)) if exact else memory.used
        )

    def apply(self, message: Shuffle) -> Joined | None:
        """What the next message changes, or None if that was emitted before the checkpoint."""
        counts = np.zeros((2, len(OUTCOMES)), np.int64)
        self._sources.announce(message.partition_counts)
        impressions, clicks, invalid = self._sources.unseen(message)
        lost_offsets = self._sources.advance(message.parts)
        counts[:, INVALID] = np.bincount(invalid["stream"], minlength=2)
        if message.held_letters:
            unseen = set(clicks[["source", "offset"]].tolist())
            held = {(each.source, each.offset): each for each in message.held_letters}
            self._held_letters |= {origin: each for origin, each in held.items() if origin in unseen}

        impression_cells, released = self._admit(impressions, counts[IMPRESSIONS])
        click_cells, dead_letters = self._credit(released, clicks, counts[CLICKS])
        progress = self._sources.table["progress"]
        self._restart.note_rows(
            self.offset, impressions, impressions["time"] + impressions["window"] + EARLY, progress
        )
        self._restart.note_rows(self.offset, clicks, clicks["time"] + EARLY, progress)

        # After each message, and not each poll, so that a replay moves it at the same places.
        self._watermark = max(self._watermark, self._sources.watermark(message.lateness))
        orphans = self._waiting.take_before(self._watermark - EARLY)
        self._release_letters(orphans)
        counts[CLICKS, ORPHAN] += len(orphans)
        counts[CLICKS, WAITING] -= len(orphans)

        was_replaying, offset = self.is_replaying, self.offset
        self.offset += 1
        self._restart.note_position(self.offset, self._sources.table, self._watermark)
        if was_replaying:
            self._restore_strays_if_due()
            return None
        evidence = Evidence(
            shard=self.number,
            offset=offset,
            counts=counts,
            lost_offsets=lost_offsets,
            click_clock=self._sources.click_clock(message.lateness, message.outage),
            frontier=self._sources.frontier(message.lateness),
            impressions=combine(impression_cells, _IMPRESSION_SUMS),
            clicks=combine(click_cells, _CLICK_SUMS),
            names=message.names,
        )
        return Joined(evidence, dead_letters)

    def checkpoint(self) -> Checkpoint:
        """Valid once all evidence so far is durable, and not while replaying."""
        strays = self._restart.strays()
        entries, clicks = self._memory.entries[:0], np.empty(0, CLICK_ROW)
        if len(strays):
            entries = self._memory.entries[: self._memory.used][self._stray_entries(strays)]
            clicks = self._waiting.rows()[self._stray_clicks(strays)]
        letters = [
            self._held_letters[each] for each in clicks[clicks["reward"] < 0][["source", "offset"]].tolist()
        ]
        start, settled = self._restart.start, self._restart.settled
        return Checkpoint(start, self.offset, settled, strays, entries.astype(STORED_ENTRY), clicks, letters)

    def _admit(self, rows: Table, counts: Ints) -> tuple[Table, Table]:
        """The accepted rows' cells, and the clicks that were waiting for them."""
        memory = self._memory
        memory.reserve(len(rows), watermark_seconds(self._watermark))
        outcomes, cells = np.empty(len(rows), np.int64), np.empty(len(rows), IMPRESSION_CELL)
        memory.used = admit_impressions(
            memory.entries, memory.slots, memory.used, self._watermark, rows, outcomes, cells
        )
        counts += np.bincount(outcomes, minlength=len(OUTCOMES))
        in_time = rows[outcomes != LATE] if counts[LATE] else rows
        return cells[: counts[ACCEPTED]], self._waiting.take_for(in_time)

    def _credit(self, released: Table, new: Table, counts: Ints) -> tuple[Table, list[bytes]]:
        memory, rows = self._memory, concatenate([released, new], CLICK_ROW)
        memory.reserve(NOTES_PER_CLICK * len(rows), watermark_seconds(self._watermark))
        outcomes, cells = np.full(len(rows), WAITING), np.empty(len(rows), CLICK_CELL)
        outcomes[len(released) :][new["time"] < self._watermark] = LATE
        memory.used = credit_clicks(
            memory.entries, memory.slots, memory.used, self._watermark, rows, outcomes, cells
        )
        counts += np.bincount(outcomes, minlength=len(OUTCOMES))
        counts[WAITING] -= len(released)
        self._waiting.add(rows.take(np.flatnonzero(outcomes == WAITING)))
        dead_letters = []
        if self._held_letters:
            dead_letters = self._release_letters(rows[outcomes == INVALID])
            self._release_letters(rows[(outcomes != INVALID) & (outcomes != WAITING)])
        return cells[: counts[ACCEPTED]], dead_letters

    def _release_letters(self, clicks: Table) -> list[bytes]:
        if not self._held_letters:
            return []
        origins = clicks[clicks["reward"] < 0][["source", "offset"]].tolist()
        return [self._held_letters.pop(origin).letter for origin in origins]

    def _stray_entries(self, strays: Table) -> Bools:
        entries = self._memory.entries[: self._memory.used]
        return np.isin(np.where(entries["flags"] & NOTE, entries["arm"], entries["id_low"]), strays["id_low"])

    def _stray_clicks(self, strays: Table) -> Bools:
        return np.isin(self._waiting.rows()["id_low"], strays["id_low"])

    def _restore_strays_if_due(self) -> None:
        stored = self._restored
        if self.offset == stored.emitted and len(stored.strays):
            self._memory.replace(self._stray_entries(stored.strays), stored.stray_entries.astype(ENTRY))
            replayed = self._stray_clicks(stored.strays)
            self._release_letters(self._waiting.rows()[replayed])
            self._waiting.replace(replayed, stored.stray_clicks)
            self._held_letters |= {(each.source, each.offset): each for each in stored.stray_letters}
