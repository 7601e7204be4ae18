"""`run`: connects a worker to Kafka, and keeps one running until told to stop."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from bandit_worker.bandits.policies.loading import load_policies
from bandit_worker.config import Config
from bandit_worker.config.changes import accepted_changes
from bandit_worker.config.watch import ConfigFile
from bandit_worker.core.errors import BanditError, LogError
from bandit_worker.log.kafka.member import KafkaMember
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Clock, Log
from bandit_worker.log.published import GroupConflictError, Published
from bandit_worker.worker.health import Health
from bandit_worker.worker.loop import Worker
from bandit_worker.worker.monitoring.follower import TopicFollower
from bandit_worker.worker.monitoring.server import serve_monitoring
from bandit_worker.worker.startup import prepare_cluster, require_calls
from bandit_worker.worker.warm_up import keep_freed_memory, warm_up, warm_up_decoder, warm_up_units

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_RELOAD_INTERVAL_S = 0.5


class Service:
    def __init__(self, config: Config, stopping: Event, file: ConfigFile | None = None) -> None:
        """With the `file` that the config came from, it follows changes to it."""
        self._file, self._revision, self._looked_s = file, file.revision if file else 0, 0.0
        self._config, self._stopping, self._clock = config, stopping, Clock()
        self._health = Health(self._clock)
        self._last_reason: str | None = None

    def run(self) -> None:
        """Raises if Kafka cannot be reached at first. Later failures of Kafka are waited out."""
        load_policies(self._config)
        keep_freed_memory()
        follower = TopicFollower(lambda: self._config, lambda: KafkaStore(self._config.kafka), self._health)
        with serve_monitoring(self._config.metrics, self._health, follower.overview):
            with KafkaStore(self._config.kafka) as store:
                require_calls(store)  # before compiling or waiting, which would be in vain
            warm_up(self._config)
            while not self._stopping.is_set():
                try:
                    with KafkaStore(self._config.kafka) as store:
                        self._work(store)
                except LogError as error:
                    self._health.note_release()
                    self._wait_out(f"{error} Starting again from what is stored.")
        logger.info("Stopped.")

    def _work(self, store: KafkaStore) -> None:
        if not (self._await_inputs(store) and self._await_other_groups(store)):
            return
        for warning in prepare_cluster(store, self._config.source_topics):
            logger.warning(warning)
        gc.collect()  # the worker before this one
        with self._open_log(store) as log:
            worker = Worker(self._config, self._revision, log, self._clock, self._health)
            while not self._stopping.is_set():
                was_learning = worker.is_learning
                worker.turn()
                if was_learning and not worker.is_learning:
                    gc.collect()  # a learner is large and has cycles, and full collections are rare
                if self._reload(store):
                    worker.configure(self._config, self._revision)
            self._health.note_not_ready("stopping")
            worker.stop()

    def _reload(self, store: KafkaStore) -> bool:
        if self._file is None or self._clock.seconds() < self._looked_s + _RELOAD_INTERVAL_S:
            return False
        self._looked_s = self._clock.seconds()
        try:
            if (config := self._file.changed()) is None:
                return False
            changes = accepted_changes(self._config, config)
            load_policies(config)
            warm_up_decoder(config)
            warm_up_units(config)
            if added := config.experiments.keys() - self._config.experiments.keys():
                Published(store, config.kafka.policies_topic).check_group_conflicts(config.kafka.group, added)
        except LogError:
            self._file.postpone()
            raise
        except BanditError as error:
            logger.error("The changed config is refused, and the old one stays. %s", error)
            self._health.is_config_refused = True
            return False
        # Not the file's time: since then, a worker that started again may have announced the old config.
        self._config, self._revision, self._health.is_config_refused = config, self._clock.wall(), False
        logger.info("Reloaded %s.", self._file.path)
        for change in changes:
            logger.info("%s", change)
        return True

    @contextmanager
    def _open_log(self, store: KafkaStore) -> Iterator[Log]:
        def stay_alive() -> None:
            member.stay_in_group()
            if self._health.is_stuck:
                self._health.note_not_ready("waiting out a Kafka quota (producer_byte_rate)")

        with (
            KafkaWriter(store.kafka, stay_alive) as writer,
            KafkaMember(store.kafka, self._config.source_topics) as member,
        ):
            writer.look_up_own_topics()
            yield Log(store, writer, member)

    def _await_inputs(self, store: KafkaStore) -> bool:
        names = self._config.consumed_topics
        while missing := sorted(set(names) - store.topics(names).keys()):
            what = f"topic {missing[0]} does" if len(missing) == 1 else f"topics {' and '.join(missing)} do"
            self._wait_out(
                f"The input {what} not exist. Waiting; create them, or check their names in the config."
            )
            if self._stopping.is_set():
                return False
        return True

    def _await_other_groups(self, store: KafkaStore) -> bool:
        """A group that was killed looks alive until its sessions run out, so it gets that long to go."""
        kafka = self._config.kafka
        deadline = time.monotonic() + kafka.session_timeout.total_seconds() + _RETRY_S
        policies = Published(store, kafka.policies_topic)
        while not self._stopping.is_set():
            try:
                policies.check_group_conflicts(kafka.group, self._config.experiments)
                return True
            except GroupConflictError:
                if time.monotonic() > deadline:
                    raise
                self._wait_out(f"Waiting for another group that publishes to {kafka.policies_topic} to stop.")
        return False

    def _wait_out(self, reason: str) -> None:
        if reason != self._last_reason or self._health.why_not_ready() is None:
            logger.warning(reason)
        self._last_reason = reason
        self._health.note_not_ready(reason)
        self._stopping.wait(_RETRY_S / 2)
