"""A selector's connection to Kafka: one thread follows the policies, and one for each topic delivers."""

import atexit
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from threading import Event, Lock, Thread
from typing import NamedTuple

from pydantic_core import PydanticSerializationError

from bandit_worker.client.crediting import Crediting
from bandit_worker.client.outgoing import EventWriter
from bandit_worker.client.policies import KnownPolicies
from bandit_worker.client.rewards import RewardRules
from bandit_worker.client.topic import TopicClient
from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError, SelectionError
from bandit_worker.core.limits import MAX_QUEUED_BYTES, MAX_SENT_EVENT_BYTES
from bandit_worker.kafka_common.errors import MissingTopicError, NotAuthorizedError, TooLargeError
from bandit_worker.kafka_common.publications import PublicationReader
from bandit_worker.messages.events import Click, Impression

logger = logging.getLogger(__name__)

_DELIVERY_INTERVAL_S, _RETRY_S = 0.02, 1.0
_FRESH_FOR_S = 10
_MOST_IN_BATCH = 2000


class Failure(NamedTuple):
    text: str
    is_refusal: bool
    """Whether Kafka is up, and the topic is missing or forbidden. Waiting will not fix that."""


class _Queue:
    """One topic's events, which stay in it until Kafka has them. One that is sent twice is counted once."""

    def __init__(self, topic: str) -> None:
        self.topic, self.events, self.size_bytes = topic, deque[bytes](), 0
        self.failure: Failure | None = None


class _Queues:
    """The queues of one process."""

    def __init__(self, topics: Iterable[str]) -> None:
        self.by_topic, self.lock = {topic: _Queue(topic) for topic in topics}, Lock()

    def count_events(self) -> int:
        return sum(len(queue.events) for queue in self.by_topic.values())


class KafkaConnection:
    def __init__(self, config: Config, policies: KnownPolicies) -> None:
        self._config, self._policies, self._writer = config, policies, EventWriter(config)
        for problem in self._writer.problems:
            logger.warning("%s", problem)
        self.identify = self._writer.ids.identify if self._writer.ids.shared else None
        """Makes a new impression's id fit a composite one, where that is needed."""
        self.rewards = RewardRules(config)
        policies.on_crediting = self._follow_crediting
        self._is_closed = self._has_overflowed = False
        self._read_s = -float("inf")
        self.dropped_events = 0
        self._queues: dict[int, _Queues] = {}
        self.ensure_started()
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
        return self.ensure_started().count_events()

    @property
    def failures(self) -> dict[str, Failure | None]:
        """For each input topic, why its events are not being delivered."""
        return {topic: queue.failure for topic, queue in self.ensure_started().by_topic.items()}

    def ensure_started(self) -> _Queues:
        """A child inherits no threads. It gets its own, and leaves the parent's events to the parent."""
        if (queues := self._queues.get(process := os.getpid())) is None:
            fresh = _Queues(self._config.kafka.input_topics)
            # Atomic without a lock, which another thread could have been holding at the fork.
            if (queues := self._queues.setdefault(process, fresh)) is fresh:
                self._first_read = Event()
                self._start(self._config.kafka.policies_topic, self._follow)
                for topic, queue in fresh.by_topic.items():
                    self._start(topic, partial(self._deliver, queue, fresh.lock))
        return queues

    def await_first_read(self, timeout_s: float) -> None:
        self._first_read.wait(timeout_s)

    def as_seen(self, shown: Impression) -> Impression:
        """Timed now, so that its attribution window opens at the view, unless its id holds its time."""
        if not isinstance(shown, Impression):
            raise SelectionError("`seen` takes the impressions themselves, and not their ids.")
        is_fixed = "timestamp" in self._writer.ids.shared.values()
        return shown.model_copy(
            update={"seen": True} | ({} if is_fixed else {"timestamp": datetime.now(UTC)})
        )

    def send(self, events: list[Impression | Click]) -> bool:
        if self._is_closed:
            raise SelectionError("This selector is closed.")
        try:
            queues, records = self.ensure_started(), list(map(self._writer.encode, events))
        except PydanticSerializationError as error:
            raise SelectionError(f"The event cannot be written as JSON: {error}") from None
        sizes = [len(value) for _, value in records]
        room_bytes = MAX_QUEUED_BYTES - sum(sizes)
        if max(sizes, default=0) > MAX_SENT_EVENT_BYTES:
            raise SelectionError(
                f"An event may have at most {MAX_SENT_EVENT_BYTES:,} bytes. Send a smaller context."
            )
        with queues.lock:
            # Each has its own room, or a topic that takes nothing would crowd out the other.
            if all(queues.by_topic[topic].size_bytes <= room_bytes for topic, _ in records):
                for topic, value in records:
                    queue = queues.by_topic[topic]
                    queue.events.append(value)
                    queue.size_bytes += len(value)
                return True
            if not self._has_overflowed:
                logger.error("Kafka is not taking events, and the queue is full. New ones are being dropped.")
            self._has_overflowed = True
            self.dropped_events += len(records)
            return False

    def close(self, timeout_s: float) -> None:
        queues, deadline = self._queues.get(os.getpid(), _Queues(())), time.monotonic() + timeout_s
        while queues.count_events() and not self._is_closed and time.monotonic() < deadline:
            time.sleep(_DELIVERY_INTERVAL_S)
        for queue in queues.by_topic.values():
            if queue.events and not self._is_closed:
                cause = queue.failure.text if queue.failure else "Kafka did not take them in time."
                logger.error("%d events were not delivered to %s. %s", len(queue.events), queue.topic, cause)
        self._is_closed = True
        atexit.unregister(self.close)

    def _start(self, topic: str, work: Callable[[TopicClient], None]) -> None:
        Thread(target=self._keep_trying, args=(topic, work), name="bandit-selector", daemon=True).start()

    def _keep_trying(self, topic: str, work: Callable[[TopicClient], None]) -> None:
        last_warning = None
        with closing(TopicClient(self._config.kafka, topic)) as client:
            while not self._is_closed:
                try:
                    work(client)
                except Exception as error:  # the application must go on with the last good policy
                    if last_warning != (last_warning := str(error)):
                        logger.warning("%s Trying again.", error, exc_info=not isinstance(error, BanditError))
                    time.sleep(_RETRY_S)

    def _follow(self, topic: TopicClient) -> None:
        try:
            published = PublicationReader(topic)
        except MissingTopicError:  # no worker has run yet
            self._note_read()
            time.sleep(_RETRY_S / 2)
            return
        keys: set[bytes] | None = None
        while not self._is_closed:
            if keys is None or keys:
                self._policies.follow(published.highest, keys)
            self._note_read()
            time.sleep(min(self._config.publish_interval.total_seconds() / 4, 1))
            keys = published.refresh()

    def _note_read(self) -> None:
        self._read_s = time.monotonic()
        self._first_read.set()

    def _follow_crediting(self, tables: Mapping[str, Crediting]) -> None:
        self._writer.tables = tables
        self.rewards.follow(tables)

    def _deliver(self, queue: _Queue, lock: Lock, topic: TopicClient) -> None:
        try:
            while not self._is_closed:
                with lock:
                    batch = list(islice(queue.events, _MOST_IN_BATCH))
                self._deliver_batch(queue, lock, topic, batch)
                if len(queue.events) < _MOST_IN_BATCH:
                    time.sleep(_DELIVERY_INTERVAL_S)
        except BanditError as error:
            queue.failure = Failure(str(error), isinstance(error, MissingTopicError | NotAuthorizedError))
            raise

    def _deliver_batch(self, queue: _Queue, lock: Lock, topic: TopicClient, batch: list[bytes]) -> None:
        """`batch` is the head of the queue."""
        most = len(batch)
        while batch:
            try:
                count = topic.write(batch[:most])
            except TooLargeError as error:
                if most := most // 2:
                    continue
                logger.error("An event was dropped. %s", error)  # it would hold up all the others for ever
                count, most = 1, len(batch)
                with lock:
                    self.dropped_events += 1
            with lock:
                queue.size_bytes -= sum(len(queue.events.popleft()) for _ in range(count))
            batch = batch[count:]
            if queue.failure:
                logger.info("Events are being delivered to %s again.", queue.topic)
                queue.failure = None
