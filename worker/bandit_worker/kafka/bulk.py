"""Writes whole batches, which spares kafka-python its work for each record.

The library has no public way to do so, so this reaches into the producer of 3.0.13. Checksums, sequence
numbers, retries and the splitting of a batch that is too large stay with the library.
"""

from collections.abc import Iterable
from secrets import choice
from typing import Any

from kafka import TopicPartition
from kafka.producer.future import FutureRecordMetadata
from kafka.producer.producer_batch import ProducerBatch
from kafka.record import MemoryRecordsBuilder

from bandit_worker.kafka.clients import explained
from bandit_worker.kafka.writer import KafkaWriter

BATCH_BYTES = 256 << 10


class BulkWriter(KafkaWriter):
    """Nothing bounds the batches in flight, so `flush` often."""

    def send_values(self, topic: str, values: Iterable[bytes]) -> None:
        """To any partitions, timed now."""
        records = _empty_batch()
        for value in values:
            while not records.append(None, None, value):
                self.send_batch(topic, None, records)
                records = _empty_batch()
        if records.next_offset():
            self.send_batch(topic, None, records)

    def send_batch(self, topic: str, partition: int | None, records: Any) -> None:
        """With no `partition`, to any that has a leader."""
        with explained(f"write to {topic}"):
            producer = self._plain
            partitions, accumulator = producer.partitions_for(topic), producer._accumulator
        if partition is None:
            partition = choice(list(producer._metadata.available_partitions_for_topic(topic) or partitions))
        records._batch_size = records._builder._batch_size = 0  # full: sent at once, and never added to
        batch = ProducerBatch(TopicPartition(topic, partition), records)
        futures = batch._record_futures = _Futures(batch)
        with accumulator._tp_lock(batch.topic_partition):
            accumulator._batches[batch.topic_partition].append(batch)
            accumulator._incomplete.add(batch)
        producer._sender.wakeup()
        self._in_flight.append((topic, futures))


def batch_of(body: memoryview, count: int, first_time_ms: int, latest_time_ms: int) -> Any:
    """From records that are already in message format 2."""
    records = _empty_batch()
    builder = records._builder
    builder._buffer += body
    builder._first_timestamp, builder._max_timestamp = first_time_ms, latest_time_ms
    builder._num_records, builder._last_offset, records._next_offset = count, count - 1, count
    return records


def _empty_batch() -> Any:
    return MemoryRecordsBuilder(magic=2, compression_type=0, batch_size=BATCH_BYTES)


class _Futures:
    """Stands for a batch's list of futures, and waits as one does. Only the first record's is made, unless
    the library splits the batch and asks for the others."""

    def __init__(self, batch: Any) -> None:
        self._whole, self._count, self._made = batch.produce_future, int(batch.record_count), dict[int, Any]()
        self._first = self[0]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if index not in self._made:
            self._made[index] = FutureRecordMetadata(self._whole, index, None, None, -1, -1, -1)
        return self._made[index]

    def succeeded(self) -> bool:
        return bool(self._first.succeeded()) and all(each.succeeded() for each in self._made.values())

    def get(self, timeout: float) -> None:
        self._first.get(timeout)  # by then the others have been made
        for each in self._made.values():
            each.get(timeout)
