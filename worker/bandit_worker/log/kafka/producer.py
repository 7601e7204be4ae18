"""One connection for writing, which does not time out while a quota holds it back."""

import time
from collections.abc import Callable, Iterable, Iterator

from kafka import KafkaProducer, errors
from kafka.partitioner import murmur2
from kafka.record import MemoryRecordsBuilder

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.kafka_common.errors import REQUEST_TIMEOUT_MS
from bandit_worker.kafka_common.records import GROUP_HEADER
from bandit_worker.log.kafka.clients import connect
from bandit_worker.log.kafka.private import closing, producing
from bandit_worker.log.kafka.private.throttling import throttled_until_s

BATCH_BYTES = 256 << 10
DELIVERY_TIMEOUT_S = 3 * REQUEST_TIMEOUT_MS / 1000


def empty_batch(compressed: bool = False) -> MemoryRecordsBuilder:
    codec = 1 if compressed else 0  # gzip, or none
    return MemoryRecordsBuilder(magic=2, compression_type=codec, batch_size=BATCH_BYTES)


def batches_of(
    records: Iterable[tuple[bytes | None, bytes | None, str | None]], compressed: bool = False
) -> Iterator[MemoryRecordsBuilder]:
    """Each record is a key, a value, and the group for its header."""
    batch = empty_batch(compressed)
    for key, value, group in records:
        while not batch.append(None, key, value, [(GROUP_HEADER, group.encode())] if group else []):
            yield batch
            batch = empty_batch(compressed)
    if batch.next_offset():
        yield batch


class Producer:
    def __init__(self, kafka: KafkaConfig, is_public: bool, while_throttled: Callable[[], None]) -> None:
        """With `is_public`, for topics that others read, it uses gzip: every client has that codec.

        A retry may then write it twice, because one refusal would end an idempotent producer for good.
        """
        self._client_id, self._while_throttled = kafka.group, while_throttled
        self._client = connect(
            KafkaProducer,
            kafka,
            acks="all",
            enable_idempotence=not is_public,
            compression_type="gzip" if is_public else None,
            batch_size=BATCH_BYTES,
            linger_ms=2,
            max_request_size=64 << 20,
            delivery_timeout_ms=2**31 - 1,  # `wait` decides when to give up
            max_block_ms=REQUEST_TIMEOUT_MS,
            metrics_enabled=False,
        )
        producing.wait_without_spinning(self._client)
        producing.keep_order(self._client)

    def close(self) -> None:
        closing.close_producer(self._client)

    @property
    def is_connected(self) -> bool:
        return producing.is_connected(self._client)

    def partitions(self, topic: str) -> set[int]:
        while True:
            started_s = time.monotonic()
            try:
                return set(self._client.partitions_for(topic))
            except errors.KafkaTimeoutError:
                if self._throttled_until_s() < started_s:
                    if self.is_connected:
                        raise errors.UnknownTopicOrPartitionError(topic) from None
                    raise
                self._while_throttled()

    def partition_of(self, topic: str, key: bytes) -> int:
        """As Kafka's own clients choose it."""
        return int(murmur2(key) & 0x7FFFFFFF) % len(self.partitions(topic))

    def enqueue(self, topic: str, partition: int | None, batch: MemoryRecordsBuilder) -> producing.Delivery:
        """With no `partition`, to any that has a leader. Call `wake` after the last."""
        if partition is None:
            partition = producing.any_partition(self._client, topic, self.partitions(topic))
        else:
            self.partitions(topic)
        return producing.enqueue(self._client, topic, partition, batch)

    def wake(self) -> None:
        producing.wake(self._client)

    def wait(self, delivery: producing.Delivery) -> bool:
        """Whether Kafka answered, be it with a refusal."""
        started_s = time.monotonic()
        while not delivery.wait(min(DELIVERY_TIMEOUT_S, 1)):
            now_s, throttled_s = time.monotonic(), self._throttled_until_s()
            if now_s > max(started_s, throttled_s) + DELIVERY_TIMEOUT_S:
                return False
            if throttled_s > started_s - DELIVERY_TIMEOUT_S:
                self._while_throttled()
        return True

    def _throttled_until_s(self) -> float:
        return throttled_until_s(self._client_id, "producer_byte_rate")
