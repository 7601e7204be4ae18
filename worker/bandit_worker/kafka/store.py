"""Kafka's metadata, offsets and small topics."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.protocol.consumer import OffsetSpec, OffsetTimestamp

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.errors import LogError
from bandit_worker.kafka.clients import connect, explained
from bandit_worker.kafka.lazy import OnFirstUse
from bandit_worker.kafka.private import consuming
from bandit_worker.runtime.log import Commit, Partition, Record, TopicInfo

GROUP_HEADER = "bandit-worker-group"
PATIENCE_S = 20  # rides out a change of leader
_Result = TypeVar("_Result")


def patiently(doing: str, call: Callable[[], _Result]) -> _Result:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            with explained(doing):
                return call()
        except LogError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class KafkaStore:
    """Implements `Store`. It joins no group."""

    def __init__(self, kafka: KafkaConfig) -> None:
        self.kafka = kafka
        self.admin = connect(KafkaAdminClient, kafka)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if "_reader" in vars(self):
            self._reader.close(timeout_ms=1000)
        self.admin.close()

    def topics(self, names: Collection[str]) -> dict[str, TopicInfo]:
        def describe() -> dict[str, TopicInfo]:
            found = {}
            for topic in self.admin.describe_topics(list(names)):
                error = errors.for_code(topic["error_code"])
                if error is errors.NoError:
                    found[topic["name"]] = TopicInfo(topic.get("topic_id"), len(topic["partitions"]))
                elif error is not errors.UnknownTopicOrPartitionError:
                    raise error({topic["name"]})
            return found

        return patiently("describe the topics", describe)

    def starts(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.EARLIEST)

    def ends(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        # Past any open transaction, whose rows are still to come.
        return self._offsets(partitions, OffsetSpec.LATEST)

    def offsets_at(self, partitions: Collection[Partition], time_ms: int) -> dict[Partition, int]:
        """Of the first record from that time on, or the end if there is none."""
        ends, found = self.ends(partitions), self._offsets(partitions, OffsetTimestamp(time_ms))
        return {at: offset if offset >= 0 else ends[at] for at, offset in found.items()}

    def set_commits(self, commits: Mapping[Partition, Commit]) -> None:
        """Kafka allows it only while the group has no members."""
        offsets = {TopicPartition(*at): OffsetAndMetadata(*each, -1) for at, each in commits.items()}

        def alter() -> None:
            for error in self.admin.alter_group_offsets(self.kafka.group, offsets).values():
                if error is not errors.NoError:
                    raise error

        self._ask_coordinator(f"set the offsets of group {self.kafka.group}", alter)

    def commits(self) -> dict[Partition, Commit]:
        group = self.kafka.group
        offsets = self._ask_coordinator(
            f"read the offsets of group {group}", lambda: self.admin.list_group_offsets(group)
        )
        committed = offsets[group].items()
        return {
            Partition(*at): Commit(each.offset, each.metadata or "")
            for at, each in committed
            if each.offset >= 0
        }

    def read(self, partition: Partition, start: int) -> Iterator[Record]:
        end, reader, at = self.ends([partition])[partition], self._reader, TopicPartition(*partition)
        position = max(start, self.starts([partition])[partition])
        reader.assign([at])
        reader.seek(at, position)
        deadline = time.monotonic() + PATIENCE_S
        while position < end:
            with explained(f"read {partition.topic}"):
                records = reader.poll(timeout_ms=200).get(at, [])
                if (reached := reader.position(at, timeout_ms=200) or 0) > position:
                    position, deadline = reached, time.monotonic() + PATIENCE_S
                elif time.monotonic() > deadline:
                    raise errors.KafkaTimeoutError
            for record in records:
                group = dict(record.headers).get(GROUP_HEADER)
                yield Record(
                    record.offset, record.key, record.value, group.decode(errors="replace") if group else None
                )

    def trim(self, partition: Partition, before: int) -> None:
        if before:
            doing = f"delete old records from {partition.topic}"
            patiently(doing, lambda: self.admin.delete_records({TopicPartition(*partition): before}))

    def group_is_live(self, group: str) -> bool:
        return bool(self.describe_group(group)["members"])

    def describe_group(self, group: str) -> dict[str, Any]:
        def describe() -> dict[str, Any]:
            description: dict[str, Any] = self.admin.describe_groups([group])[group]
            if "Authorization" in (description["error"] or ""):
                raise errors.GroupAuthorizationFailedError
            if "Coordinator" in (description["error"] or ""):
                raise errors.NotCoordinatorError
            return description

        return self._ask_coordinator(f"describe group {group}", describe)

    def _ask_coordinator(self, doing: str, call: Callable[[], _Result]) -> _Result:
        def attempt() -> _Result:
            try:
                return call()
            except errors.KafkaError:
                consuming.forget_coordinators(self.admin)
                raise

        return patiently(doing, attempt)

    @OnFirstUse
    def _reader(self) -> KafkaConsumer:
        return connect(
            KafkaConsumer,
            self.kafka,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=5,
            retry_backoff_ms=5,  # the library sleeps this long whenever it turns to another topic
            max_poll_records=10_000,
            enable_incremental_fetch_sessions=False,
            metrics_enabled=False,
        )

    def _offsets(
        self, partitions: Collection[Partition], which: OffsetSpec | OffsetTimestamp
    ) -> dict[Partition, int]:
        wanted = {TopicPartition(*partition): which for partition in partitions}
        doing = f"list the offsets of {', '.join(sorted({partition.topic for partition in partitions}))}"
        found = patiently(doing, lambda: self.admin.list_partition_offsets(wanted)) if wanted else {}
        return {Partition(*at): each.offset for at, each in found.items()}
