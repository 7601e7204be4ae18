"""One shard of the join: a pure function of its shuffle partition."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from bandit_worker.columns.kernel import Ints, concatenate, stack
from bandit_worker.core.outcomes import CLICKS, INVALID, SKIPPED
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.formats.checkpoint import (
    ENTRIES,
    INPUT,
    Checkpoint,
    JournalRows,
    ShardPosition,
    UnitState,
    entries_from_version_1,
)
from bandit_worker.pipeline.formats.evidence import PAIRED_OUTCOME, Evidence, Samples
from bandit_worker.pipeline.formats.shuffle import (
    BY_IMPRESSION,
    BY_NEITHER,
    BY_UNIT,
    IMPRESSION_ROW,
    ArmNames,
    Shuffle,
    letters_of,
)
from bandit_worker.pipeline.join.attribution import watermark_seconds
from bandit_worker.pipeline.join.by_impression import ImpressionJoin
from bandit_worker.pipeline.join.by_unit import UnitJoin
from bandit_worker.pipeline.join.changes import Changes
from bandit_worker.pipeline.join.crediting import Step
from bandit_worker.pipeline.join.early import EarlyImpressions
from bandit_worker.pipeline.join.inputs import Inputs
from bandit_worker.pipeline.join.ledger import Ledger
from bandit_worker.pipeline.join.memory import SHARD_SPARE_ENTRIES, Memory
from bandit_worker.pipeline.join.refusals import DueLetter, HeldLetters

_Numbers = TypeVar("_Numbers", int, Ints)
_BEGINNING = Checkpoint(ShardPosition(0, NEVER, np.empty(0, INPUT)))
ENTRIES_IN_SECTION = 1 << 17
_ENTRIES_IN_BLOCK = 1 << 14  # stay in the cache until they are packed


class Joined(NamedTuple):
    evidence: Evidence
    dead_letters: list[DueLetter]


class Shard:
    """Feed it the partition's messages in order."""

    def __init__(
        self, number: int, checkpoints: Sequence[Checkpoint] = (), spare_entries: int = SHARD_SPARE_ENTRIES
    ) -> None:
        """`checkpoints` is a whole one and those after it, which are used up."""
        self.number, last = number, checkpoints[-1] if checkpoints else _BEGINNING
        self.offset, self._watermark = last.start.offset, last.start.watermark
        self._inputs, self._early = Inputs(last.start), EarlyImpressions(last)
        self._memory, self._held = Memory(spare_entries), HeldLetters()
        self._memory.watched = last.watched
        self._impressions = ImpressionJoin(last.waiting, self._held)
        self._held.add(last.letters, last.waiting)
        self._units = UnitJoin([each.units for each in checkpoints or [last]], self._watermark, self._held)
        self.ledger: Ledger | None = None
        self.stored_rows = sum(map(_rows_besides_entries, checkpoints))
        """In all checkpoints since the last whole one."""
        self._memory.reserve(last.live_entries, self._live_from)
        for checkpoint in checkpoints:
            checkpoint.entries.reverse()
            while checkpoint.entries:
                block = ENTRIES.decode(checkpoint.entries.pop())
                self._memory.restore(block, self._live_from)
                self.stored_rows += len(block.table)
        self._replayed = last if last.needs_replay else None
        self._finish_replay_if_due()

    @property
    def watermark(self) -> int:
        return self._watermark

    @property
    def held_events(self) -> int:
        """With the expired entries whose space has not been taken back."""
        return len(self._impressions.waiting) + len(self._units) + len(self._early.held) + self._memory.used

    def live_rows(self) -> int:
        """That a whole checkpoint would hold."""
        return self.held_events - int((~self._memory.live(self._live_from)).sum())

    def apply(self, message: Shuffle) -> Joined | None:
        """What the next message changes, or None if a checkpoint says that this was sent before."""
        changes = Changes()
        self._inputs.announce(message.topics, message.parts)
        message = self._inputs.unseen(message)
        lost_offsets = self._inputs.advance(message.parts, message.last_clicks)
        unused = np.bincount(2 * message.invalid["stream"] + message.invalid["is_skipped"], minlength=4)
        changes.counts[:, [INVALID, SKIPPED]] = unused.reshape(2, 2)
        if message.held_letters:
            self._held.add(message.held_letters, message.clicks)
        if message.rules:
            self._memory.add_watched(message.rules.values())
        message = self._with_early(message, changes)
        step = Step(self._memory, self._watermark, changes, self.ledger, message.is_version_1)
        self._join(step, message)

        # After each message, and not each poll, so that a replay moves it at the same places.
        self._watermark = max(self._watermark, self._inputs.watermark(message.lateness, message.outage))
        self._units.end_message(step, len(message.impressions) + len(message.clicks), self._watermark)
        self._impressions.expire(step._replace(watermark=self._watermark))

        self.offset += 1
        if self._replayed:
            self._finish_replay_if_due()
            return None
        click_clock, metric_clocks = self._inputs.click_clocks(message.lateness, message.outage)
        evidence = Evidence(
            shard=self.number,
            offset=self.offset - 1,
            counts=changes.counts,
            lost_offsets=lost_offsets,
            click_clock=click_clock,
            metric_clocks=metric_clocks,
            reached_time=self._inputs.reached_time,
            watermark=self._watermark,
            max_event_time=self._inputs.max_event_time(),
            impressions=changes.impressions(),
            clicks=changes.clicks(),
            samples=Samples.merge(changes.samples),
            names=message.names,
            is_input_complete=self._inputs.is_input_complete,
            paired=concatenate(changes.paired, PAIRED_OUTCOME),
            traces=changes.traces(),
            categories=message.categories,
        )
        return Joined(evidence, changes.dead_letters)

    def checkpoint(
        self, is_whole: bool, store_early: Callable[[Checkpoint], None] | None = None
    ) -> Checkpoint:
        """Unless whole, it has only the entries that changed since the last one.

        So that a large one is never held at once, `store_early` gets most of them, as ones to go before it.
        """
        is_live, is_unsaved = self._memory.live(self._live_from), self._memory.take_unsaved()
        places = np.flatnonzero(is_live if is_whole else is_live & is_unsaved)
        start, left = (
            ShardPosition(self.offset, self._watermark, self._inputs.table, self._inputs.last_clicks),
            places,
        )
        while store_early and len(left) > ENTRIES_IN_SECTION:
            store_early(Checkpoint(start, self._export(left[:ENTRIES_IN_SECTION])))
            left = left[ENTRIES_IN_SECTION:]
        checkpoint = Checkpoint(
            start=start,
            entries=self._export(left),
            live_entries=int(is_live.sum()),
            waiting=self._impressions.waiting.rows(),
            letters=list(self._held.by_origin.values()),
            early=self._early.held,
            given_up=dict(self._early.given_up),
            rules=self._early.rules,
            watched=self._memory.watched,
            units=self._units.changes(is_whole),
        )
        self.stored_rows = self.stored_rows * (not is_whole) + len(places) + _rows_besides_entries(checkpoint)
        return checkpoint

    def hand_over(self, shards: int, keeps_inputs: bool) -> Iterator[Checkpoint]:
        """Checkpoints from which that many new shards, with empty logs, go on from here.

        Without `keeps_inputs` the new shards read other partitions, and only the ids and the watermark
        stop an event counting twice.
        """
        memory, units = self._memory, self._units.changes(is_whole=True)
        buffered = (self._impressions.waiting.rows(), units.clicks.rows, units.repeats.rows, units.postponed)
        live = np.flatnonzero(memory.live(self._live_from))
        start = ShardPosition(0, self._watermark, self._inputs.table[:0])
        if keeps_inputs:
            start.inputs, start.last_clicks = self._inputs.table, self._inputs.last_clicks
        for shard in range(shards):
            places = live[memory.entries["id_high"][live] % shards == shard]
            waiting, clicks, repeats, postponed = (
                each[each["id_high"] % shards == shard] for each in buffered
            )
            held = {
                each.origin: each
                for rows in (waiting, clicks)
                for each in letters_of(rows, self._held.by_origin)
            }
            for rows in (waiting, clicks, postponed):
                rows["input_id"], rows["offset"] = _handed_over(
                    rows["input_id"], rows["offset"], keeps_inputs
                )
            letters = [replace(each) for each in held.values()]
            for each in letters:
                each.input_id, each.offset = _handed_over(*each.origin, keeps_inputs)
                if each.has_unit:
                    each.drop_bytes()
            journals = (
                JournalRows(repeats, units.repeats.next_serial),
                JournalRows(clicks, units.clicks.next_serial),
            )
            yield Checkpoint(
                *(start, self._export(places), len(places), waiting, letters),
                watched=memory.watched,
                units=UnitState(*journals, postponed=postponed),
            )

    @property
    def _live_from(self) -> int:
        return watermark_seconds(self._watermark)

    def _export(self, places: Ints) -> list[bytes]:
        blocks = (places[at : at + _ENTRIES_IN_BLOCK] for at in range(0, len(places), _ENTRIES_IN_BLOCK))
        return [ENTRIES.encode(self._memory.export(block)) for block in blocks]

    def _with_early(self, message: Shuffle, changes: Changes) -> Shuffle:
        """Adds the early impressions whose experiment is now known."""
        settled = self._early.settle(message.early, message.rules, self._inputs.confirmed, changes)
        if settled is None:
            return message
        return replace(
            message,
            impressions=concatenate([settled.rows, message.impressions], IMPRESSION_ROW),
            contexts=stack([np.empty((len(settled.rows), 0)), message.contexts]),
            names=ArmNames.of(message.names.decode() | settled.names),
        )

    def _join(self, step: Step, message: Shuffle) -> None:
        shown, contexts, clicks = message.impressions, message.contexts, message.clicks
        is_exposure, routes = shown["unit_experiment"] != 0, clicks["route"]
        if is_exposure.any() or routes.any():
            exposures, their_contexts = (each.compress(is_exposure, axis=0) for each in (shown, contexts))
            self._units.apply(step, exposures, their_contexts, clicks.compress(routes == BY_UNIT))
            self._held.release(unwanted := clicks.compress(routes == BY_NEITHER))
            step.changes.counts[CLICKS, SKIPPED] += len(unwanted)
            shown, contexts = (each.compress(~is_exposure, axis=0) for each in (shown, contexts))
            clicks = clicks.compress(routes == BY_IMPRESSION)
        is_accepted = self._impressions.apply(step, shown, contexts, clicks)
        if self.ledger:
            self.ledger.note_impressions(is_exposure, is_accepted)

    def _finish_replay_if_due(self) -> None:
        if not (stored := self._replayed) or self.offset < stored.emitted:
            return
        memory, ids, self._replayed = self._memory, stored.future_ids["id_low"], None
        memory.entries["expiry_s"][: memory.used][memory.belonging_to(ids)] = 0
        memory.restore(entries_from_version_1(stored.future_entries, stored.future_contexts), self._live_from)
        waiting = self._impressions.waiting
        is_future = np.isin(waiting.rows()["id_low"], ids)
        self._held.release(waiting.rows()[is_future])
        waiting.replace(is_future, stored.future_clicks)
        self._held.add(stored.future_letters, stored.future_clicks)


def _handed_over(input_id: _Numbers, offset: _Numbers, keeps_inputs: bool) -> tuple[_Numbers, _Numbers]:
    """An origin below zero, which no record to come can have. Only one with its input can be read again."""
    return input_id if keeps_inputs else ~input_id, ~offset


def _rows_besides_entries(stored: Checkpoint) -> int:
    return len(stored.waiting) + len(stored.early) + len(stored.units)
