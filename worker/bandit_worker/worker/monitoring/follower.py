"""Reads what the learner published, so that any worker can serve the status page."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import filterfalse
from threading import Lock
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bandit_worker.config import Config
from bandit_worker.config.templates import is_template
from bandit_worker.core.errors import BanditError
from bandit_worker.log.ports import Store
from bandit_worker.log.published import Published, follow_status
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Report
from bandit_worker.messages.status import Tally
from bandit_worker.pipeline.formats.manifest import TALLY_KEY, report_key
from bandit_worker.worker.health import Health
from bandit_worker.worker.monitoring.overview import Overview, overview_of
from bandit_worker.worker.status import live_policies

_REFRESH_INTERVAL_S = 0.5
_Message = TypeVar("_Message", bound=BaseModel)


class TopicFollower:
    """It has a client of its own, which it opens when someone first looks, and never touches the loop's."""

    def __init__(
        self,
        config: Callable[[], Config],
        connect: Callable[[], AbstractContextManager[Store]],
        health: Health,
    ) -> None:
        self._config, self._connect, self._health = config, connect, health
        self._refreshing, self._connection = Lock(), ExitStack()
        self._is_connected, self._refreshed_s = False, -float("inf")
        self._status: Published | None = None
        self._policies: Published | None = None
        self._problem: str | None = None

    def overview(self, find: str) -> Overview:
        # While Kafka is slow, one request waits for it, and the others get what is known.
        if self._refreshing.acquire(timeout=1):
            try:
                self._refresh()
            finally:
                self._refreshing.release()
        problems = [f"What is shown may be out of date. {self._problem}"] if self._problem else []
        if reason := self._health.why_not_ready():
            problems.append(f"This worker is not ready: {reason}")
        if self._health.is_config_refused:
            problems.append("This worker refused the changed config file. Its log says why.")
        tally = _parse(self._status, TALLY_KEY, Tally) or Tally()
        return overview_of(self._names(), find, self._look_up, tally, problems)

    def _names(self) -> list[str]:
        """The config's own, and then the others, of which those that changed last come first."""
        config = self._config()
        published = self._policies.highest if self._policies else {}
        live = live_policies(config, published)
        newest = sorted(live, key=lambda name: -live[name].version)
        return list(dict.fromkeys([*filterfalse(is_template, config.experiments), *newest]))

    def _look_up(self, name: str) -> tuple[Policy | None, Report | None]:
        policy = _parse(self._policies, name.encode(), Policy)
        report = _parse(self._status, report_key(name), Report)
        return policy if policy and policy.has_results else None, report

    def _refresh(self) -> None:
        clock, kafka = self._health.clock, self._config().kafka
        if clock.seconds() < self._refreshed_s + _REFRESH_INTERVAL_S:
            return
        try:
            if self._is_connected and self._status and self._policies:
                self._status.refresh()
                self._policies.refresh()
            else:
                self._connection.close()
                store, topics = self._connection.enter_context(self._connect()), kafka.all_topics
                # Until a worker has made the topics, there are no partitions to follow.
                self._is_connected = len(store.topics(topics)) == len(topics)
                self._status = follow_status(store, kafka.status_topic)
                self._policies = Published(store, kafka.policies_topic)
            self._problem = None
        except BanditError as error:
            self._is_connected, self._problem = False, str(error)
        self._refreshed_s = clock.seconds()


def _parse(published: Published | None, key: bytes, model: type[_Message]) -> _Message | None:
    found = published.highest.get(key) if published else None
    try:
        return model.model_validate_json(found.value) if found else None
    except ValidationError:  # the learner publishes over whatever else was written there
        return None
