"""A selector's connection to Kafka: one thread follows the policies, and one delivers events."""

import atexit
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from threading import Event, Lock, Thread

from pydantic_core import PydanticSerializationError

from bandit_worker.config import Config
from bandit_worker.errors import BanditError, SelectionError
from bandit_worker.kafka.store import KafkaStore
from bandit_worker.kafka.writer import KafkaWriter
from bandit_worker.limits import MAX_QUEUED_BYTES, MAX_SENT_EVENT_BYTES
from bandit_worker.messages.events import Click, Impression
from bandit_worker.messages.policy import Policy
from bandit_worker.runtime.published import Published
from bandit_worker.serving.outgoing import EventWriter

logger = logging.getLogger(__name__)

_DELIVERY_INTERVAL_S, _RETRY_S = 0.02, 1.0
_FRESH_FOR_S = 10
_MOST_IN_BATCH = 2000


class _Queue:
    """Events stay in it until Kafka has them. One that is sent twice is counted once."""

    def __init__(self) -> None:
        self.events: deque[tuple[str, bytes]] = deque()
        self.size_bytes = 0
        self.lock = Lock()


class Link:
    def __init__(self, config: Config, on_policy: Callable[[Policy], None]) -> None:
        self._config, self._on_policy, self._writer = config, on_policy, EventWriter(config)
        self._is_closed = False
        self._read_s = -float("inf")
        self.dropped_events = 0
        self._queues: dict[int, _Queue] = {}
        self.revive_after_fork()
        atexit.register(self.close, 10)

    @property
    def has_read(self) -> bool:
        return self._read_s > -float("inf")

    @property
    def is_current(self) -> bool:
        """Whether the policies topic was read in the last few seconds."""
        return time.monotonic() - self._read_s < _FRESH_FOR_S

    @property
    def queued_events(self) -> int:
        return len(self.revive_after_fork().events)

    def revive_after_fork(self) -> _Queue:
        """A child inherits no threads. It gets its own, and leaves the parent's events to the parent."""
        if (queue := self._queues.get(process := os.getpid())) is None:
            fresh = _Queue()
            # Atomic without a lock, which another thread could have been holding at the fork.
            if (queue := self._queues.setdefault(process, fresh)) is fresh:
                self._first_read = Event()
                for work in (self._follow, lambda: self._deliver(fresh)):
                    Thread(
                        target=self._keep_trying, args=(work,), name="bandit-selector", daemon=True
                    ).start()
        return queue

    def await_first_read(self, timeout_s: float) -> None:
        self._first_read.wait(timeout_s)

    def send(self, events: list[Impression | Click]) -> bool:
        if self._is_closed:
            raise SelectionError("This selector is closed.")
        try:
            queue, records = self.revive_after_fork(), list(map(self._writer.encode, events))
        except PydanticSerializationError as error:
            raise SelectionError(f"The event cannot be written as JSON: {error}") from None
        sizes = [len(value) for _, value in records]
        if max(sizes, default=0) > MAX_SENT_EVENT_BYTES:
            raise SelectionError(
                f"An event may have at most {MAX_SENT_EVENT_BYTES:,} bytes. Send a smaller context."
            )
        with queue.lock:
            if queue.size_bytes + sum(sizes) <= MAX_QUEUED_BYTES:
                queue.events.extend(records)
                queue.size_bytes += sum(sizes)
                return True
            if not self.dropped_events:
                logger.error("Kafka is not taking events, and the queue is full. New ones are being dropped.")
            self.dropped_events += len(records)
            return False

    def close(self, timeout_s: float) -> None:
        queue, deadline = self._queues.get(os.getpid(), _Queue()), time.monotonic() + timeout_s
        while queue.events and not self._is_closed and time.monotonic() < deadline:
            time.sleep(_DELIVERY_INTERVAL_S)
        if queue.events and not self._is_closed:
            logger.error("%d events were not delivered to Kafka.", len(queue.events))
        self._is_closed = True
        atexit.unregister(self.close)

    def _keep_trying(self, work: Callable[[], None]) -> None:
        complaint = None
        while not self._is_closed:
            try:
                work()
            except Exception as error:  # the application must go on with the last good policy
                if complaint != (complaint := str(error)):
                    logger.warning("%s Trying again.", error, exc_info=not isinstance(error, BanditError))
                time.sleep(_RETRY_S)

    def _follow(self) -> None:
        kafka, pause_s = self._config.kafka, min(self._config.publish_interval.total_seconds() / 4, 1)
        with KafkaStore(kafka) as store:
            while not self._is_closed and not store.topics([kafka.policies_topic]):
                self._note_read()
                time.sleep(_RETRY_S / 2)
            published = Published(store, kafka.policies_topic)
            keys = set(published.highest)
            while not self._is_closed:
                for key in keys & published.highest.keys():
                    if key.decode(errors="replace") in self._config.experiments:
                        self._adopt(published.highest[key].value)
                self._note_read()
                time.sleep(pause_s)
                keys = published.refresh()

    def _note_read(self) -> None:
        self._read_s = time.monotonic()
        self._first_read.set()

    def _adopt(self, value: bytes) -> None:
        try:
            self._on_policy(Policy.model_validate_json(value))
        except ValueError:
            logger.error(
                "A policy cannot be read, so the one before it stays. Upgrade, if a newer release wrote it."
            )

    def _deliver(self, queue: _Queue) -> None:
        with KafkaWriter(self._config.kafka) as writer:
            while not self._is_closed:
                with queue.lock:
                    batch = list(islice(queue.events, _MOST_IN_BATCH))
                for topic in {topic for topic, _ in batch}:
                    writer.send_values(topic, (value for each, value in batch if each == topic))
                writer.flush()
                with queue.lock:
                    queue.size_bytes -= sum(len(queue.events.popleft()[1]) for _ in batch)
                if len(batch) < _MOST_IN_BATCH:
                    time.sleep(_DELIVERY_INTERVAL_S)
