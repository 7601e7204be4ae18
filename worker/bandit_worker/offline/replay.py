"""Runs the worker's logic over a recording."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from bandit_worker.config import Config
from bandit_worker.core.units import micros
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.status import Status
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.folder import RecordedInput, Recording
from bandit_worker.offline.recordings.joined import RowCollector
from bandit_worker.offline.recordings.order import SORTED_TOPIC, OrderCheck, SortBuffer
from bandit_worker.offline.recordings.readers.tables import RAGGED_REASON, RAGGED_ROW
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.ingest.records import Records, Rows

_ROUND_ROWS = 1 << 16


class Replay:
    def __init__(
        self,
        config: Config,
        recording: Recording,
        on_invalid: Callable[[DeadLetter], None],
        collector: RowCollector | None = None,
        learns: bool = True,
    ) -> None:
        """With a `collector` it keeps the joined rows. Unless it `learns`, it only counts."""
        self.config, self.recording = config, recording
        self._on_invalid, self._collector, self._learns = on_invalid, collector, learns
        self._now = time.time_ns() // 1000
        self._reported = {recorded.input_id: -1 for recorded in recording.inputs}
        self._start(Driver(config, recording.topics(config), learns, recording.find_schemas))

    def run(self, on_progress: OnProgress = ignore_progress) -> "Replay":
        """Files are streamed as partitions are, until one turns out to need sorting."""
        if not self._stream(on_progress if self.recording.is_partitioned else ignore_progress):
            self._sort_files(on_progress)
        for letter in chain.from_iterable(self._join_letters):
            self._on_invalid(letter)
        return self

    def status(self) -> Status:
        return self.driver.learner.status(self.driver.policy, self.driver.archive)

    @property
    def clicks_until(self) -> int | None:
        """The time up to which no click is missing, or None if none is at all."""
        return None if self.recording.metadata.complete else self.driver.click_clock

    def _start(self, driver: Driver) -> None:
        self.driver, self._join_letters = driver, list[Iterator[DeadLetter]]()
        if self._collector:
            self._collector.clear()
            driver.shard.ledger, driver.observer = self._collector.ledger, self._collector.details

    def _decode(self, recorded: RecordedInput, records: Records) -> Rows:
        rows, letters = self.driver.decode(recorded.mappings, recorded.input_id, records, self._now)
        reported = self._reported[recorded.input_id]
        self._reported[recorded.input_id] = max(reported, int(records.offsets[-1]))
        for letter in (each for each in letters if each.offset > reported):
            is_ragged = letter.value.data == RAGGED_ROW
            self._on_invalid(letter.model_copy(update={"reason": RAGGED_REASON}) if is_ragged else letter)
        if self._collector:
            self._collector.add(rows)
        return rows

    def _stream(self, on_progress: OnProgress) -> bool:
        """Always read the input that is furthest behind, so that the join holds little."""
        outbox, inputs = self.driver.outbox, self.recording.inputs
        unread, idle, waiting = {recorded.input_id: (recorded, recorded.read()) for recorded in inputs}, [], 0
        checks = {recorded.input_id: OrderCheck(micros(self.config.allowed_lateness)) for recorded in inputs}
        first, last = (sum(recorded.offsets[side] for recorded in inputs) for side in (0, 1))
        for recorded in inputs:
            outbox.add(recorded.input_id, Rows(), recorded.offsets[0])
        while unread:
            input_id = min(unread, key=lambda each: outbox.cursors[each].watermark.time)
            recorded, chunks = unread[input_id]
            if records := next(chunks, None):
                rows = self._decode(recorded, records)
                if not (self.recording.is_partitioned or checks[input_id].passes(rows)):
                    return False
                outbox.add(input_id, rows, int(records.offsets[-1]) + 1)
                waiting += len(records.values)
            else:
                del unread[input_id]
                outbox.add(input_id, Rows(), max(recorded.offsets[1], outbox.cursors[input_id].offset))
                outbox.note_end(input_id)
                # One that was cut short is not idle: the rest of it is only missing.
                idle += [input_id] * self.recording.metadata.ends_together
            if waiting >= _ROUND_ROWS or not unread:
                self._join_letters.append(self.driver.run_round(idle))
                waiting, reached = 0, sum(cursor.offset for cursor in outbox.cursors.values())
                on_progress("Replaying", (reached - first) / max(last - first, 1))
        return True

    def _sort_files(self, on_progress: OnProgress) -> None:
        with_clicks = [each for each in self.recording.inputs if each.mappings != ("impressions",)]
        topics = (SORTED_TOPIC, *replace(self.recording, inputs=with_clicks).topics(self.config))
        self._start(Driver(self.config, topics, self._learns, self.recording.find_schemas))
        buffer = SortBuffer()
        for recorded in self.recording.inputs:
            for records in recorded.read():
                buffer.add(self._decode(recorded, records))
        order = buffer.order(micros(self.config.allowed_lateness))
        if self._collector:
            self._collector.order = order[order < buffer.impressions]
        for start in range(0, max(len(order), 1), _ROUND_ROWS):
            self._join_letters.append(self.driver.run_batch(buffer.take(order[start : start + _ROUND_ROWS])))
            on_progress("Replaying", min((start + _ROUND_ROWS) / max(len(order), 1), 1))
