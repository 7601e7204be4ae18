"""Runs the ingest stage for the input partitions that this worker owns."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bandit_worker.config import Config
from bandit_worker.config.registry import RegistryConfig
from bandit_worker.core.errors import LogError
from bandit_worker.core.schemas import no_registry
from bandit_worker.core.units import MINUTE, NEVER, micros
from bandit_worker.log.ports import Clock, Commit, Fetch, Log, Partition
from bandit_worker.log.schema_cache import SchemaCache
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.status import Trouble
from bandit_worker.pipeline.formats.fragments import as_records
from bandit_worker.pipeline.formats.inputs import InputTopic, all_inputs, input_id_of, topic_ids
from bandit_worker.pipeline.formats.shuffle import SHUFFLE
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.outbox import Outbox
from bandit_worker.pipeline.ingest.records import Records, Rows
from bandit_worker.pipeline.ingest.round import most_bytes_for_row
from bandit_worker.pipeline.ingest.watermark import PartitionWatermark
from bandit_worker.worker.fetch_queue import FetchQueue
from bandit_worker.worker.lookups import LookupPendingError, Lookups
from bandit_worker.worker.resuming import resume_inputs
from bandit_worker.worker.stalls import Stalls

logger = logging.getLogger(__name__)

# Messages are measured by a bound that is about twice their real size, so most fit one 900 KB record.
MESSAGE_BYTES = 1_500_000
# In memory. Large rounds spread the cost of each message over many rows. With its last chunk, one still
# fits a block that the heap reuses.
ROUND_BYTES = 14_800_000
_LETTERS_PER_TURN, _LETTER_BYTES_PER_TURN = 10_000, 8 << 20
# An idle partition trails the highest by max_outage, so pausing at just that distance would deadlock.
_PAUSE_MARGIN = 5 * MINUTE
_WARNING_INTERVAL_S = 60


class _Progress(NamedTuple):
    watermark: int = NEVER
    offset: int = 0


class IngestTask:
    def __init__(
        self,
        config: Config,
        log: Log,
        clock: Clock,
        shards: int,
        owned: list[Partition],
        cache_of: Callable[[RegistryConfig], SchemaCache],
    ) -> None:
        """`cache_of` outlives this task, so that a rebalance needs nothing of the registry."""
        self._cache_of = cache_of
        self._log, self._clock, self._context_width = log, clock, 0
        self._topic_ids = topic_ids(config)
        self._inputs = {partition: self._input_id(partition) for partition in owned}
        self._outbox = Outbox(resume_inputs(log, self._inputs), config, shards)
        self._stalls = Stalls()
        self._queue = FetchQueue(clock, self._stalls)
        self._in_flight: dict[Partition, Commit] = {}
        self._acknowledged: dict[Partition, Commit] = {}
        self._peers: dict[int, _Progress] = {}
        self._ends: dict[Partition, int] = {}
        self._topics: tuple[InputTopic, ...] = ()
        self._refreshed_watermark = NEVER
        self._last_round_s = self._warned_s = -float("inf")
        self._was_complete = True
        self._goals: dict[Partition, tuple[int, int]] = {}
        """An offset, and the watermark that the partition may be given once it has been read that far."""
        self.configure(config)

    def configure(self, config: Config) -> None:
        find = Lookups(self._cache_of(config.registry), self._clock).find if config.registry else no_registry
        self._config, self._decoder = config, Decoder(config, is_live=True, find_schemas=find)
        self._queue.forget_lookups()
        self._outbox.configure(config)
        self._context_width = max(self._context_width, self._decoder.context_width)

    @property
    def has_more(self) -> bool:
        """Whether fetched records can be decoded now."""
        return self._queue.first_ready() is not None

    @property
    def awaits_schemas(self) -> bool:
        return bool(self._queue.held)

    @property
    def needs_metadata(self) -> bool:
        """Whether event time has moved so far that a partition added meanwhile must be known of first."""
        return (
            self._outbox.highest_watermark()
            > self._refreshed_watermark + micros(self._config.allowed_lateness) // 2
        )

    def offsets(self) -> Counter[str]:
        """How far the owned partitions have been read, summed for each topic."""
        offsets = Counter(dict.fromkeys(self._topic_ids, 0))
        for partition, input_id in self._inputs.items():
            offsets[partition.topic] += self._outbox.cursors[input_id].offset
        return offsets

    def lag(self) -> dict[Partition, int]:
        """Against the ends at the last refresh."""
        cursors = self._outbox.cursors
        return {at: max(end - cursors[self._inputs[at]].offset, 0) for at, end in self._ends.items()}

    def decode(self, fetches: list[Fetch]) -> None:
        """Decode a round's worth, and send the dead letters. The rest waits for the next turn."""
        self._queue.extend(each._replace(chunks=self._within_a_message(each.chunks)) for each in fetches)
        outbox, letters, letter_bytes = self._outbox, list[bytes](), 0
        while (fetch := self._queue.first_ready()) and self._fullness() < 1:
            if len(letters) >= _LETTERS_PER_TURN or letter_bytes >= _LETTER_BYTES_PER_TURN:
                break
            input_id = self._inputs[fetch.partition]
            try:
                records = self._queue.take(fetch)
            except LogError as error:
                self._queue.set_aside(fetch.partition, str(error))
                self._log.member.seek(fetch.partition, outbox.cursors[input_id].offset)
                continue
            if records:
                for each in self._decode_chunk(fetch.partition, records):
                    letters.append(each.model_dump_json().encode())
                    letter_bytes += len(letters[-1])
                continue
            if outbox.cursors[input_id].offset < fetch.end:  # transaction markers take offsets too
                outbox.add(input_id, Rows(), fetch.end)
            if not fetch.lag:
                outbox.note_end(input_id)
        self._log.writer.send_letters(self._config.kafka.dead_letters_topic, letters)

    def refresh_metadata(self, topics: tuple[InputTopic, ...]) -> None:
        """Learn how far every partition is, and let those with nothing to read keep up."""
        self._topics = topics
        if not self._inputs:
            return
        # Watermarks first and ends second: a record that comes after those ends is then past max_outage.
        commits = self._log.store.commits()
        self._peers = {
            self._input_id(partition): _Progress(
                PartitionWatermark.from_metadata(commit.metadata).time, commit.offset
            )
            for partition, commit in commits.items()
            if partition.topic in self._topic_ids
        }
        highest = max(
            self._outbox.highest_watermark(), max(self._peers.values(), default=_Progress()).watermark
        )
        self._ends = self._log.store.ends(self._inputs)
        self._keep_up(highest - micros(self._config.max_outage))
        self._refreshed_watermark = self._outbox.highest_watermark()
        if any(commits.get(partition) != commit for partition, commit in self._acknowledged.items()):
            self._log.member.commit(self._acknowledged, wait=False)

    def too_far_ahead(self) -> set[Partition]:
        """Reading these would only fill the join's memory until the slowest partition caught up."""
        limit, cursors = (
            self._slowest().watermark + micros(self._config.max_outage) + _PAUSE_MARGIN,
            self._outbox.cursors,
        )
        return {at for at, input_id in self._inputs.items() if cursors[input_id].watermark.time > limit}

    def unwanted(self) -> set[Partition]:
        return self._queue.unwanted()

    def troubles(self) -> list[Trouble]:
        return list(self._stalls.troubles(self._clock.seconds()))

    def commit(self, wait: bool = False) -> None:
        """Call after a flush: every shard then has the last round."""
        if self._in_flight or wait:
            self._acknowledged |= self._in_flight
            self._in_flight = {}
            self._log.member.commit(self._acknowledged, wait)

    def send_round(self, least_interval_s: float) -> bool:
        """Call after `commit`. A round must not overtake a lost one, or the shards would skip its rows.

        Returns whether one was sent.
        """
        outbox, now = self._outbox, self._clock.seconds()
        is_complete = all(cursor.is_complete for cursor in outbox.cursors.values())
        is_urgent = self._fullness() >= 0.5 or (is_complete and not self._was_complete)
        if not outbox or not (is_urgent or now >= self._last_round_s + least_interval_s):
            return False
        self._last_round_s, self._was_complete = now, is_complete
        topic = self._config.kafka.shuffle_topic
        messages = outbox.take_round(self._topics)
        self._log.writer.send_together(
            {
                Partition(topic, shard): as_records(SHUFFLE.encode(message))
                for shard, message in enumerate(messages)
            }
        )
        cursors = ((partition, outbox.cursors[input_id]) for partition, input_id in self._inputs.items())
        self._in_flight = {
            partition: Commit(each.offset, each.watermark.to_metadata()) for partition, each in cursors
        }
        return True

    def _decode_chunk(self, partition: Partition, records: Records) -> list[DeadLetter]:
        input_id, now = self._inputs[partition], self._clock.wall()
        try:
            rows, rejected = self._decoder.decode_topic(input_id, records, now)
        except LookupPendingError as pending:
            self._queue.hold(partition, records, pending.lookup)
            if (cursor := self._outbox.cursors[input_id]).is_complete:
                self._outbox.add(input_id, Rows(), cursor.offset)  # or its clicks pass for misses
            return []
        self._stalls.end_registry_wait(partition)
        self._outbox.add(input_id, rows, int(records.offsets[-1]) + 1, now)
        if rows.early and self._may_warn():
            early = rows.early[0].experiment
            logger.warning("The config lacks the experiment %r. Its impressions wait for it.", early)
        if rejected:
            self._warn_of(rejected[0])
        return rejected

    def _slowest(self) -> _Progress:
        known = self._peers | {
            input_id: _Progress(cursor.watermark.time, cursor.offset)
            for input_id, cursor in self._outbox.cursors.items()
        }
        return min(known.get(input_id, _Progress()) for input_id in all_inputs(self._topics))

    def _keep_up(self, least_watermark: int) -> None:
        """No partition may hold the others back for over `max_outage`, whatever it carries or lacks.

        One that waits for the registry may, since its records are sound and would otherwise all be late.
        """
        outbox, now_s, unread = self._outbox, self._clock.seconds(), {}
        paused, slowest = self.too_far_ahead(), self._slowest()
        for partition, end in self._ends.items():
            input_id = self._inputs[partition]
            offset = outbox.cursors[input_id].offset
            if offset >= end:
                outbox.note_end(input_id, least_watermark)
                continue
            if partition in self._queue.held:
                continue
            # A busy partition is never found at its end, and may have no valid row to tell the time by.
            # So it earns a watermark by reading as far as the end was when that watermark applied.
            goal, earned = self._goals.get(partition, (0, NEVER))
            if offset >= goal:
                outbox.keep_up(input_id, earned)
                self._goals[partition] = (end, least_watermark)
            elif (
                partition not in paused
                and self._stalls.seconds(partition, now_s) > self._config.max_outage.total_seconds()
            ):
                outbox.keep_up(input_id, least_watermark)
            if not (self._queue.held and partition in paused):  # then the registry is the trouble to name
                # With its offset, since one that has only skipped records gets on without a watermark.
                unread[partition] = (offset, slowest if partition in paused else None)
        self._stalls.note(unread, now_s)

    def _fullness(self) -> float:
        waiting = self._outbox.round
        return max(
            waiting.most_message_bytes(self._context_width) / MESSAGE_BYTES,
            waiting.memory_bytes / ROUND_BYTES,
        )

    def _within_a_message(self, chunks: Iterator[Records]) -> Iterator[Records]:
        for records in chunks:
            most = max(MESSAGE_BYTES // most_bytes_for_row(self._context_width), 1)
            yield from records.chunks(most) if len(records) > most else [records]

    def _input_id(self, partition: Partition) -> int:
        return input_id_of(self._topic_ids[partition.topic], partition.partition)

    def _may_warn(self) -> bool:
        if is_due := self._clock.seconds() >= self._warned_s + _WARNING_INTERVAL_S:
            self._warned_s = self._clock.seconds()
        return is_due

    def _warn_of(self, letter: DeadLetter) -> None:
        topic = self._config.kafka.dead_letters_topic
        if self._may_warn():
            logger.warning(
                "Invalid records are going to %s, such as offset %d of %s (partition %d): %r",
                *(topic, letter.offset, letter.topic, letter.partition, letter.reason),
            )
