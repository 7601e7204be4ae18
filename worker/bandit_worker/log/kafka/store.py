"""Kafka's metadata, offsets and small topics."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.admin import ConfigResource
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.protocol.consumer import OffsetSpec, OffsetTimestamp

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.core.errors import BanditError, LogError
from bandit_worker.kafka_common.errors import explained
from bandit_worker.kafka_common.records import Record, group_in
from bandit_worker.log.kafka.clients import connect
from bandit_worker.log.kafka.private import consuming, probing
from bandit_worker.log.ports import Commit, Partition, TopicInfo, partitions_in

RETRY_FOR_S = 20  # rides out a change of leader
BROKEN_RULES = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)
_FINAL_ANSWERS = (errors.NoError, errors.TopicAlreadyExistsError, errors.TopicAuthorizationFailedError)
_Result = TypeVar("_Result")


class NewTopic(NamedTuple):
    partitions: int
    replicas: int
    settings: dict[str, str]


class Creation(NamedTuple):
    error: type[Exception]
    reason: str | None
    settings: dict[str, str]
    """All that the topic has or would have, if the broker says."""


def _values(described: Mapping[str, Any] | None) -> dict[str, str]:
    return {key: each["value"] for key, each in (described or {}).items() if each["value"] is not None}


class KafkaStore(AbstractContextManager["KafkaStore"]):
    """Implements `Store`. It joins no group."""

    def __init__(self, kafka: KafkaConfig) -> None:
        self.kafka = kafka
        self.admin = connect(KafkaAdminClient, kafka)

    def __exit__(self, *_error: object) -> None:
        if "_reader" in vars(self):
            self._reader.close(timeout_ms=1000)
        self.admin.close()

    def ask(self, doing: str, call: Callable[[], _Result]) -> _Result:
        """Makes a call of the admin client, again and again for as long as its failure may pass."""
        deadline = time.monotonic() + RETRY_FOR_S
        while True:
            try:
                with explained(doing):
                    return call()
            except LogError as error:
                if isinstance(cause := error.__cause__, errors.UnsupportedVersionError):
                    raise BanditError(
                        f"This Kafka lacks the call to {doing} ({cause}). See docs/kafka.md."
                    ) from None
                consuming.forget_coordinators(self.admin)
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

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

        return self.ask("describe the topics", describe)

    def settings(self, names: Collection[str]) -> dict[str, dict[str, str]] | None:
        """Of each topic; empty where an ACL forbids it. None if the service has no call for it."""
        if not self.supports("DescribeConfigs"):
            return None
        if not (resources := [ConfigResource("topic", name) for name in names]):
            return {}
        described = self.ask(
            "read the topics' settings", lambda: self.admin.describe_configs(resources, config_filter="all")
        )
        return {name: _values(described["topic"][name]) for name in names}

    def create(self, topics: Mapping[str, NewTopic], dry_run: bool = False) -> dict[str, Creation]:
        """Returns the answers that asking again would not change."""
        wanted = {
            name: {"num_partitions": partitions, "replication_factor": replicas, "configs": settings}
            for name, (partitions, replicas, settings) in topics.items()
        }

        def create() -> dict[str, Creation]:
            answers = {}
            for each in self.admin.create_topics(wanted, validate_only=dry_run, raise_errors=False)["topics"]:
                error = errors.for_code(each["error_code"])
                if error not in _FINAL_ANSWERS + BROKEN_RULES:
                    raise error({each["name"]})
                answers[each["name"]] = Creation(error, each["error_message"], _values(each.get("configs")))
            return answers

        return self.ask(f"create {', '.join(topics)}", create)

    def broker_count(self) -> int:
        return self.ask("describe the cluster", lambda: probing.broker_count(self.admin))

    def supports(self, call: str) -> bool:
        return probing.supports(self.admin, call)

    def try_joining(self) -> None:
        """Raises if the coordinator would turn a worker away. The group does not notice."""
        group, session_ms = self.kafka.group, int(self.kafka.session_timeout.total_seconds() * 1000)

        def join() -> None:
            try:
                probing.try_joining(self.admin, group, session_ms, RoundRobinPartitionAssignor.name)
            except errors.InconsistentGroupProtocolError:
                raise BanditError(
                    f"Another application is using group {group}. Choose another kafka.group."
                ) from None

        self.ask(f"join group {group}", join)

    def starts(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.EARLIEST)

    def ends(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        # Past any open transaction, whose rows are still to come.
        return self._offsets(partitions, OffsetSpec.LATEST)

    def spans(self, names: Collection[str]) -> dict[Partition, tuple[int, int]]:
        """The start and the end of each partition of the topics that exist."""
        partitions = partitions_in(self.topics(names))
        starts, ends = self.starts(partitions), self.ends(partitions)
        return {at: (starts[at], ends[at]) for at in partitions}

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

        self.ask(f"set the offsets of group {self.kafka.group}", alter)

    def commits(self) -> dict[Partition, Commit]:
        group = self.kafka.group
        offsets = self.ask(f"read the offsets of group {group}", lambda: self.admin.list_group_offsets(group))
        committed = ((at, each) for at, each in offsets[group].items() if each.offset >= 0)
        return {Partition(*at): Commit(each.offset, each.metadata or "") for at, each in committed}

    def read(self, partition: Partition, start: int) -> Iterator[Record]:
        end, reader, at = self.ends([partition])[partition], self._reader, TopicPartition(*partition)
        position = max(start, self.starts([partition])[partition])
        reader.assign([at])
        reader.seek(at, position)
        deadline = time.monotonic() + RETRY_FOR_S
        while position < end:
            with explained(f"read {partition.topic}"):
                records = reader.poll(timeout_ms=200).get(at, [])
                if (reached := reader.position(at, timeout_ms=200) or 0) > position:
                    position, deadline = reached, time.monotonic() + RETRY_FOR_S
                elif time.monotonic() > deadline:
                    raise errors.KafkaTimeoutError
            for record in records:
                yield Record(record.offset, record.key, record.value, group_in(record.headers))

    def trim(self, partition: Partition, before: int) -> None:
        if before:
            doing = f"delete old records from {partition.topic}"
            self.ask(doing, lambda: self.admin.delete_records({TopicPartition(*partition): before}))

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

        return self.ask(f"describe group {group}", describe)

    @cached_property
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
        found = self.ask(doing, lambda: self.admin.list_partition_offsets(wanted)) if wanted else {}
        return {Partition(*at): each.offset for at, each in found.items()}
