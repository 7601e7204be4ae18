"""Reads the topics between fixed offsets, without joining a group."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError, LogError
from bandit_worker.log.kafka.reader import BatchReader
from bandit_worker.log.kafka.store import RETRY_FOR_S, KafkaStore
from bandit_worker.log.ports import Fetch, Partition
from bandit_worker.log.schema_cache import open_registry
from bandit_worker.messages.events import STREAMS
from bandit_worker.offline.recordings.folder import Recording
from bandit_worker.offline.recordings.metadata import POLICIES, SHARED, Metadata, TopicSpan
from bandit_worker.pipeline.ingest.records import Records


def partitions_of(*topics: TopicSpan) -> dict[Partition, tuple[int, int]]:
    return {Partition(each.name, number): span for each in topics for number, span in enumerate(each.offsets)}


def topic_spans(config: Config, store: KafkaStore, with_policies: bool = False) -> dict[str, TopicSpan]:
    """The offsets that each topic holds now, by its role. That of a source's topic is the source's name."""
    inputs = (SHARED,) if store.kafka.shares_one_topic else STREAMS
    roles = dict[str, str](zip(inputs, store.kafka.input_topics, strict=True))
    roles |= {min(config.mappings_on(topic)): topic for topic in config.source_topics}
    roles |= {POLICIES: store.kafka.policies_topic} if with_policies else {}
    found = store.topics(roles.values())
    for name in config.consumed_topics:
        if name not in found:
            raise BanditError(
                f"The topic {name} does not exist. Create it, or correct its name in the config."
            )
    return {
        role: TopicSpan(name=name, id=found[name].id, offsets=list(store.spans([name]).values()))
        for role, name in roles.items()
        if name in found
    }


class SpanReader:
    """Each partition can be read at its own pace. At most one fetch of each waits in memory."""

    def __init__(self, reader: BatchReader, spans: Mapping[Partition, tuple[int, int]]) -> None:
        self._reader = reader
        self._ends = {at: end for at, (start, end) in spans.items() if start < end}
        self._unfetched = set(self._ends)
        self._fetched: dict[Partition, deque[Fetch]] = {at: deque() for at in spans}
        if self._ends:
            reader.assign({at: spans[at][0] for at in self._ends})

    def read(self, partition: Partition) -> Iterator[Records]:
        waiting = self._fetched[partition]
        while waiting or partition in self._unfetched:
            self._await(partition)
            for records in waiting.popleft().chunks:
                count = int(records.offsets.searchsorted(self._ends[partition]))
                if count:
                    yield records.take(slice(count))

    def _await(self, partition: Partition) -> None:
        deadline = time.monotonic() + RETRY_FOR_S
        while not self._fetched[partition]:
            paused = [at for at in self._ends if self._fetched[at] or at not in self._unfetched]
            self._reader.pause_only(paused)
            for fetch in self._reader.poll(0.2):
                self._fetched[fetch.partition].append(fetch)
                if fetch.end >= self._ends[fetch.partition]:
                    self._unfetched.discard(fetch.partition)
            if time.monotonic() > deadline and not self._fetched[partition]:
                raise LogError(
                    f"{partition.topic} (partition {partition.partition}) gave nothing for {RETRY_FOR_S} "
                    "seconds. Its broker may be down, or a producer's transaction still open. Try again."
                )


@contextmanager
def open_topics(config: Config) -> Iterator[Recording]:
    """The input topics as they stand."""
    with KafkaStore(config.kafka) as store:
        metadata = Metadata(source="Kafka", topics=topic_spans(config, store))
    with BatchReader(config.kafka) as batches:
        reader = SpanReader(batches, partitions_of(*metadata.topics.values()))
        yield Recording.of_partitions(
            config,
            metadata,
            lambda role, number: reader.read(Partition(metadata.topics[role].name, number)),
            open_registry(config.registry),
        )
