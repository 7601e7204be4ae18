"""An input is one partition of a topic that is read. Its id is stored with every row, so it never changes."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config

IMPRESSIONS_TOPIC, CLICKS_TOPIC = 0, 1
"""A group never changes these two, so they go by their roles. A shared topic is the first."""

PARTITION_BITS = 20
_NAME_HASHES = 1 << 42


class InputTopic(NamedTuple):
    id: int
    partitions: int
    metrics: tuple[str, ...] = ()
    """Those that it can have, and that some experiment wants."""

    @classmethod
    def of(cls, config: Config, topic_id: int, mappings: Collection[str], partitions: int = 1) -> Self:
        """`mappings` names those that read it."""
        metrics = {each for name in mappings for each in config.metrics_from(name)}
        return cls(topic_id, partitions, tuple(sorted(metrics)))


def named_topic_id(name: str) -> int:
    """Of a source's topic, or file."""
    return CLICKS_TOPIC + 1 + hash_text(name) % _NAME_HASHES


def topic_ids(config: Config) -> dict[str, int]:
    by_role = dict(zip(config.kafka.input_topics, (IMPRESSIONS_TOPIC, CLICKS_TOPIC), strict=False))
    return by_role | {name: named_topic_id(name) for name in config.source_topics}


def topic_table(config: Config, partitions: Mapping[str, int]) -> tuple[InputTopic, ...]:
    return tuple(
        InputTopic.of(config, topic_id, config.mappings_on(name), partitions[name])
        for name, topic_id in topic_ids(config).items()
    )


def input_id_of(topic_id: int, partition: int = 0) -> int:
    return topic_id << PARTITION_BITS | partition


def topic_id_of(input_id: int) -> int:
    return input_id >> PARTITION_BITS


def all_inputs(topics: Iterable[InputTopic]) -> list[int]:
    return [input_id_of(topic.id, partition) for topic in topics for partition in range(topic.partitions)]


def inputs_from_version_1(numbers: Ints) -> Ints:
    """There were two topics at most, whose partitions were numbered in turn."""
    return numbers % 2 << PARTITION_BITS | numbers // 2
