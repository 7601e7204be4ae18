"""Writes to Kafka, and knows whether every write arrived."""

from collections import deque
from contextlib import suppress
from typing import Any, Self

from kafka import KafkaProducer
from kafka.errors import KafkaError

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.kafka.clients import REQUEST_TIMEOUT_MS, connect, explained
from bandit_worker.kafka.lazy import OnFirstUse
from bandit_worker.kafka.store import GROUP_HEADER
from bandit_worker.runtime.log import Partition

_DELIVERY_TIMEOUT_MS = 3 * REQUEST_TIMEOUT_MS
_MOST_IN_FLIGHT, _MOST_BYTES_IN_FLIGHT = 20_000, 32 << 20


class KafkaWriter:
    """Implements `Writer`."""

    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka, self._signature = kafka, [(GROUP_HEADER, kafka.group.encode())]
        self._producers: list[KafkaProducer] = []
        self._in_flight: deque[tuple[str, Any]] = deque()
        self._bytes_in_flight = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        for producer in self._producers:
            with suppress(KafkaError):
                producer.close(timeout=1)

    def send(
        self, partition: Partition, value: bytes, key: bytes | None = None, time_ms: int | None = None
    ) -> None:
        """A time of None is now, and -1 is no time at all."""
        topic, number = partition
        self._write(self._plain, topic, value, key=key, partition=number, timestamp_ms=time_ms)

    def publish(self, topic: str, value: bytes, key: bytes | None = None) -> None:
        self._write(self._gzipped, topic, value, key=key, headers=self._signature)

    def flush(self) -> None:
        # The library's own flush does not raise when a batch has failed.
        while self._in_flight:
            topic, future = self._in_flight.popleft()
            if not future.succeeded():
                with explained(f"write to {topic}"):
                    future.get(timeout=_DELIVERY_TIMEOUT_MS / 1000 + 5)
        self._bytes_in_flight = 0

    def _write(self, producer: KafkaProducer, topic: str, value: bytes, **options: Any) -> None:
        # The library's send never blocks, so nothing else bounds its memory.
        if len(self._in_flight) >= _MOST_IN_FLIGHT or self._bytes_in_flight >= _MOST_BYTES_IN_FLIGHT:
            self.flush()
        with explained(f"write to {topic}"):
            self._in_flight.append((topic, producer.send(topic, value, **options)))
        self._bytes_in_flight += len(value)

    @OnFirstUse
    def _plain(self) -> KafkaProducer:
        return self._open(None)

    @OnFirstUse
    def _gzipped(self) -> KafkaProducer:
        return self._open("gzip")  # the one codec that every client reads without an extra library

    def _open(self, compression: str | None) -> KafkaProducer:
        producer = connect(
            KafkaProducer,
            self._kafka,
            acks="all",
            enable_idempotence=True,
            compression_type=compression,
            batch_size=256 << 10,
            linger_ms=2,
            max_request_size=64 << 20,  # applies before compression
            delivery_timeout_ms=_DELIVERY_TIMEOUT_MS,
            max_block_ms=REQUEST_TIMEOUT_MS,
            metrics_enabled=False,
        )
        self._producers.append(producer)
        return producer
