"""This worker's place in the consumer group."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from threading import Event

import numpy as np
from kafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.errors import KafkaError

from bandit_worker.columns.kernel import Ints
from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.core.errors import LogError
from bandit_worker.kafka_common.errors import explained
from bandit_worker.log.kafka.private import consuming
from bandit_worker.log.kafka.reader import BatchReader
from bandit_worker.log.ports import Commit, Fetch, Partition
from bandit_worker.pipeline.ingest.records import Records

_JOIN_TIMEOUT_MS = 3_000
_COMMIT_TIMEOUT_MS = 2_000
_REREAD_TIMEOUT_S = 10


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Runs on the library's I/O thread, where any real work would hold up heartbeats."""

    def __init__(self, changed: Event) -> None:
        self._changed = changed

    def on_partitions_revoked(self, _partitions: object) -> None:
        self._changed.set()

    on_partitions_assigned = on_partitions_lost = on_partitions_revoked


class KafkaMember(BatchReader):
    """Implements `Member`. It joins the group at the first `rejoin`."""

    def __init__(self, kafka: KafkaConfig, source_topics: Collection[str] = ()) -> None:
        session_ms = int(kafka.session_timeout.total_seconds() * 1000)
        super().__init__(
            kafka,
            group_id=kafka.group,
            # Spreads each topic evenly. The shuffle makes it needless to keep any partitions together.
            partition_assignment_strategy=[RoundRobinPartitionAssignor],
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=session_ms // 10,
            max_poll_interval_ms=90_000,
            metadata_max_age_ms=5_000,  # how soon a new partition is noticed
        )
        self._kafka, self._changed = kafka, Event()
        self._changed.set()
        topics = [*kafka.input_topics, *source_topics, kafka.shuffle_topic, kafka.evidence_topic]
        self._consumer.subscribe(topics, listener=_Listener(self._changed))

    def __exit__(self, *error: object) -> None:
        if "_rereader" in vars(self):
            self._rereader.__exit__(*error)
        super().__exit__(*error)

    def is_rebalancing(self) -> bool:
        return self._changed.is_set() or consuming.needs_rejoin(self._consumer)

    def rejoin(self) -> set[Partition] | None:
        with explained(f"join group {self._kafka.group}"):
            consuming.await_metadata(self._consumer, _JOIN_TIMEOUT_MS)
            if not consuming.join_group(self._consumer, _JOIN_TIMEOUT_MS):
                return None
        self._changed.clear()
        return {Partition(*partition) for partition in self._consumer.assignment()}

    def poll(self, timeout_s: float) -> list[Fetch]:
        # A rebalance may start and end inside a poll. What that returns is from positions nobody set.
        try:
            fetches = super().poll(timeout_s)
        except LogError:
            if not self._changed.is_set():
                raise
        return [] if self._changed.is_set() else fetches

    def read_again(self, partition: Partition, offsets: Ints) -> Iterator[Records]:
        while len(offsets):
            self._rereader.assign({partition: int(offsets[0])})
            deadline = time.monotonic() + _REREAD_TIMEOUT_S
            while not (fetches := self._rereader.poll(0.2)):
                if time.monotonic() > deadline:
                    raise LogError(f"{partition.topic} gave nothing for {_REREAD_TIMEOUT_S} seconds")
            self.stay_in_group()
            for fetch in fetches:
                for records in fetch.chunks:
                    yield records.take(np.flatnonzero(np.isin(records.offsets, offsets)))
                offsets = offsets[offsets >= fetch.end]

    @cached_property
    def _rereader(self) -> BatchReader:
        return BatchReader(self._kafka)

    def stay_in_group(self) -> None:
        """Call while the worker is held up for a good reason, or the group takes its partitions away."""
        consuming.note_poll(self._consumer)

    def commit(self, commits: Mapping[Partition, Commit], wait: bool) -> None:
        offsets = {TopicPartition(*at): OffsetAndMetadata(*commit, -1) for at, commit in commits.items()}
        # After a rebalance the new generation would let us commit partitions that are no longer ours.
        if offsets and not self._changed.is_set():
            with suppress(KafkaError):
                if wait:
                    self._consumer.commit(offsets, timeout_ms=_COMMIT_TIMEOUT_MS)
                else:
                    self._consumer.commit_async(offsets)
