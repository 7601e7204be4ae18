"""Writes to Kafka, and knows whether every write arrived."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import get_args

from kafka.errors import KafkaTimeoutError
from kafka.record import MemoryRecordsBuilder

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.kafka_common.errors import explained
from bandit_worker.log.kafka.letters import offer_of
from bandit_worker.log.kafka.private.producing import Delivery
from bandit_worker.log.kafka.private.throttling import Quota, throttled_until_s
from bandit_worker.log.kafka.producer import Producer, batches_of
from bandit_worker.log.kafka.retry_buffer import RetryBuffer
from bandit_worker.log.ports import Offer, Partition
from bandit_worker.messages.status import Trouble

_MOST_IN_FLIGHT, _MOST_BYTES_IN_FLIGHT = 20_000, 32 << 20
# A broker throttles in bursts, and the gaps between them are not the end of the trouble.
THROTTLE_MEMORY_S = 30.0


def _batches(values: Iterable[bytes]) -> Iterator[MemoryRecordsBuilder]:
    return batches_of((None, value, None) for value in values)


class KafkaWriter(AbstractContextManager["KafkaWriter"]):
    """Implements `Writer`."""

    def __init__(self, kafka: KafkaConfig, while_throttled: Callable[[], None] = lambda: None) -> None:
        """A quota can hold up a call for minutes. `while_throttled` is called every few seconds of that."""
        self._kafka, self._while_throttled = kafka, while_throttled
        self._producers: list[Producer] = []
        self._in_flight: deque[tuple[Producer, str, Delivery]] = deque()
        self._bytes_in_flight = 0
        self._retry_buffers: dict[str, RetryBuffer] = {}

    def __exit__(self, *_error: object) -> None:
        for producer in self._producers:
            producer.close()

    def look_up_own_topics(self) -> None:
        """The first send to each topic would otherwise block for 100 ms, while partitions wait."""
        kafka = self._kafka
        for topic in (kafka.evidence_topic, kafka.shuffle_topic, kafka.policies_topic, kafka.status_topic):
            is_public = topic in (kafka.policies_topic, kafka.status_topic)
            with explained(f"write to {topic}"):
                (self._public if is_public else self._internal).partitions(topic)

    def send(self, partition: Partition, value: bytes) -> None:
        self.send_together({partition: [value]})

    def send_together(self, messages: Mapping[Partition, list[bytes]]) -> None:
        self._enqueue(
            [(*partition, batch) for partition, values in messages.items() for batch in _batches(values)]
        )

    def send_batch(self, topic: str, partition: int, records: MemoryRecordsBuilder) -> None:
        self._enqueue([(topic, partition, records)])

    def send_letters(self, topic: str, letters: Sequence[bytes]) -> None:
        self._offer(topic, list(map(offer_of, letters)), are_letters=True)

    def offer(self, topic: str, offers: Sequence[Offer]) -> None:
        self._offer(topic, offers, are_letters=False)

    def publish(self, topic: str, value: bytes, key: bytes | None = None) -> None:
        with explained(f"write to {topic}"):
            partition = None if key is None else self._public.partition_of(topic, key)
        (batch,) = batches_of([(key, value, self._kafka.group)], compressed=True)
        self._enqueue([(topic, partition, batch)], self._public)

    def flush(self) -> None:
        # The library's own flush does not raise when a batch has failed.
        while self._in_flight:
            producer, topic, delivery = self._in_flight.popleft()
            if not delivery.succeeded():
                with explained(f"write to {topic}"):
                    if not producer.wait(delivery):
                        raise KafkaTimeoutError
                    for error in delivery.failures().values():
                        raise error
        for buffer in self._retry_buffers.values():
            buffer.flush()
        self._bytes_in_flight = 0

    def troubles(self) -> list[Trouble]:
        found = [trouble for buffer in self._retry_buffers.values() if (trouble := buffer.trouble())]
        client_id, since_s = self._kafka.group, time.monotonic() - THROTTLE_MEMORY_S
        if quotas := [each for each in get_args(Quota) if throttled_until_s(client_id, each) > since_s]:
            text = (
                f"A Kafka quota is slowing the client {client_id} down. Nothing is lost, but it may fall "
                f"behind. Raise {' and '.join(quotas)} for that client id or its user."
            )
            found.append(Trouble(kind="throttled", subject=client_id, text=text))
        return found

    def _offer(self, topic: str, offers: Sequence[Offer], are_letters: bool) -> None:
        if offers:
            self._make_room(sum(offer.size_bytes for offer in offers))
            if topic not in self._retry_buffers:
                self._retry_buffers[topic] = RetryBuffer(topic, self._public, are_letters)
            self._retry_buffers[topic].add(offers)

    def _enqueue(
        self, batches: list[tuple[str, int | None, MemoryRecordsBuilder]], producer: Producer | None = None
    ) -> None:
        if batches:
            producer = producer or self._internal
            self._make_room(sum(records.size_in_bytes() for *_, records in batches))
            for topic, partition, records in batches:
                with explained(f"write to {topic}"):
                    self._in_flight.append((producer, topic, producer.enqueue(topic, partition, records)))
            producer.wake()

    def _make_room(self, size_bytes: int) -> None:
        # The library's send never blocks, so nothing else bounds its memory.
        if len(self._in_flight) >= _MOST_IN_FLIGHT or self._bytes_in_flight >= _MOST_BYTES_IN_FLIGHT:
            self.flush()
        self._bytes_in_flight += size_bytes

    @cached_property
    def _internal(self) -> Producer:
        return self._open(is_public=False)

    @cached_property
    def _public(self) -> Producer:
        return self._open(is_public=True)

    def _open(self, is_public: bool) -> Producer:
        self._producers.append(Producer(self._kafka, is_public, self._while_throttled))
        return self._producers[-1]
