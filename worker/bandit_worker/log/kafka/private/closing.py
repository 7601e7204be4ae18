"""Frees a client's threads and files, which the library leaves open whenever the broker does not answer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from kafka import KafkaConsumer, KafkaProducer
from kafka.errors import KafkaError
from kafka.net.compat import KafkaNetClient

_FAILURES_PER_COLLECTION = 100
_failures = count(1)


class _Network(KafkaNetClient):  # type: ignore[misc]
    def close(self, node_id: int | None = None) -> None:
        """The library closes the sockets while its I/O thread may be reading them, and stops that after."""
        if node_id is None:
            self._net.stop()
        super().close(node_id)


@contextmanager
def closed_on_failure() -> Iterator[Any]:
    """Gives a value for the option `kafka_client`. A constructor that raises does not close what it made."""
    made = []

    def make(**options: Any) -> KafkaNetClient:
        made.append(_Network(**options))
        return made[-1]

    try:
        yield make
    except BaseException:
        for network in made:
            network.close()
        # Each leaves cycles that only a full collection frees, and an idle process may go hours without one.
        if next(_failures) % _FAILURES_PER_COLLECTION == 0 and gc.isenabled():
            gc.collect()
        raise


def close_producer(producer: KafkaProducer) -> None:
    """The library gives up closing if anything is still undelivered, and retries that for ever."""
    with suppress(KafkaError):
        producer.close(timeout=1)
    producer._closed = True
    producer._sender.force_close()


def close_consumer(consumer: KafkaConsumer) -> None:
    """The library gives up closing if it cannot leave the group."""
    with suppress(KafkaError):
        consumer.close(autocommit=False, timeout_ms=2000)
    consumer._client.close()
