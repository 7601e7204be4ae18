"""Keeps the policies and status topics in step with the learner's experiments, as they come and go."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial

from pydantic import ValidationError

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.config.templates import is_template, table_of
from bandit_worker.log.ports import Log, Offer
from bandit_worker.log.published import Message, Published, follow_status
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Report
from bandit_worker.messages.status import Tally
from bandit_worker.pipeline.formats.manifest import REPORT_PREFIX, TALLY_KEY, report_key, result_key
from bandit_worker.pipeline.learn.learner import Learner
from bandit_worker.worker.reporter import Reporter


class Publisher:
    def __init__(self, kafka: KafkaConfig, log: Log, learner: Learner) -> None:
        self._group, self._writer, self._learner = kafka.group, log.writer, learner
        self._policies = Published(log.store, kafka.policies_topic)
        self.status = follow_status(log.store, kafka.status_topic)
        self._is_group_new = TALLY_KEY not in self.status.highest
        self.reporter = Reporter(self._policies)
        learner.published, learner.observer = self._published, self.reporter.observe
        self.live: tuple[dict[str, Policy], dict[str, Report]] = {}, {}
        """Replaced whole, since other threads read them."""
        self._versions: dict[str, int] = {}  # of all that this worker has published and not ended
        self._unverified: set[str] = set()
        self._unstored_results: dict[bytes, Offer] = {}
        self._tables: dict[str, str] | None = None
        self._highest_version, self._has_caught_up = 0, False

    def least_version(self, own_tables: Iterable[str]) -> int:
        """For the next tick. The worker's `own_tables` may not have reached the learner yet."""
        if self._tables is not self._learner.configured.experiments:
            tables = {*own_tables, *self._learner.configured.experiments}
            self._note_versions(self._policies.highest, tables)
        return self._highest_version + 1

    def publish(self, names: Iterable[str], version: int, now: datetime) -> None:
        learner, fresh, ended = self._learner, dict[bytes, Message | None](), list[Policy]()
        policies, reports = self.live = dict(self.live[0]), dict(self.live[1])
        unreported: dict[bytes, Message | None] = {}
        for name in names:
            key = name.encode()
            ended += learner.take_archived(now, only=name)
            policy, report = learner.fitter.in_isolation(name, partial(self._assess, name, version, now)) or (
                None,
                None,
            )
            if policy is None and learner.fitter.has_failed(name):
                continue
            if policy := policy or self._farewell(name, version, now):
                fresh[key], self._versions[name] = policy, policy.version
                self._unverified.add(name)
            elif self._is_left_over(key):
                fresh[key] = None
                self._unverified.add(name)
            if policy is None:
                self._versions.pop(name, None)
            if policy and policy.is_live:
                policies[name] = policy
            else:
                policies.pop(name, None)
                self.reporter.forget(name)
                unreported |= {report_key(name): None} if report_key(name) in self.status.highest else {}
            reports.pop(name, None)
            reports |= {name: report} if report else {}
        # The results first, so that whoever sees that an experiment has ended can find them.
        self._store(ended, unreported)
        self._policies.write(self._writer, self._group, fresh)

    def publish_counts(self, tally: Tally) -> None:
        self.status.write(self._writer, self._group, {**self.reporter.take_due(), TALLY_KEY: tally})
        self._is_group_new = False

    def store_results(self, now: datetime) -> bool:
        """Returns whether all are durable, so that a snapshot may forget their experiments."""
        self._store(self._learner.take_archived(now), {})
        return not self._unstored_results

    def read_on(self) -> None:
        """Before the first publication, when nothing can be judged yet."""
        self._policies.refresh()
        self.status.refresh()

    def find_outdated(self, has_caught_up: bool) -> set[str]:
        """The names for which another writer, such as a worker that was frozen, had the last word.

        Also those that have ended and are still on the topics, as after a crash or a change of the config.
        Once it `has_caught_up`, those that an earlier group's template started have ended too.
        """
        touched, reported = self._policies.refresh(), self.status.refresh()
        tables = self._learner.configured.experiments
        theirs = [name for key in touched if (name := _name(key)) in self._versions]
        self._policies.check_group_conflicts(self._group, theirs, before_us=True)
        if self._tables is not tables or has_caught_up != self._has_caught_up:
            self._tables, self._has_caught_up = tables, has_caught_up
            touched, reported = set(self._policies.highest), set(self.status.highest)
        self._note_versions(touched, tables)
        suspects = {*self._unverified, *map(_name, touched)}
        self._unverified = {name for name in suspects if not self._has_last_word(name)}
        names = (_name(key.removeprefix(REPORT_PREFIX)) for key in reported if key.startswith(REPORT_PREFIX))
        ended = (name for name in names if not self._is_running(name))
        return self._unverified | {name for name in ended if report_key(name) in self.status.highest}

    def _assess(self, name: str, version: int, now: datetime) -> tuple[Policy, Report | None] | None:
        if found := self._learner.fitter.publication(name, version, now):
            policy, assessment = found
            return policy, self.reporter.complete(policy, assessment.report(version)) if assessment else None
        if self._wants_starting_policy(name) and (
            start := self._learner.fitter.starting_policy(name, version, now)
        ):
            return start, None
        return None

    def _wants_starting_policy(self, name: str) -> bool:
        """Running applications can only learn from the topic that an experiment was added, or is back."""
        if is_template(name):
            return True
        if (published := self._published(name)) is None:
            return not self._is_group_new and name in self._learner.configured.experiments
        return not published.is_live

    def _farewell(self, name: str, version: int, now: datetime) -> Policy | None:
        """The last policy of a table that has left the config."""
        if not self._needs_farewell(name.encode()) or (published := self._published(name)) is None:
            return None
        if published.state == "archived":  # a stale writer has come after it
            return published
        return published.model_copy(update={"state": "archived", "version": version, "published_at": now})

    def _needs_farewell(self, key: bytes) -> bool:
        found, name = self._policies.highest.get(key), _name(key)
        return (
            found is not None
            and found.group == self._group
            and found.template in (None, name)
            and not table_of(name, self._learner.configured.experiments)
            and not (found.is_archived and self._policies.last.get(key) == found)
        )

    def _is_left_over(self, key: bytes) -> bool:
        """Whether it is of a template's experiment that has ended, or would keep one from starting."""
        name, tables = _name(key), self._learner.configured.experiments
        if (found := self._policies.highest.get(key)) is None or name in tables or is_template(name):
            return False
        if found.group != self._group and not (self._has_caught_up and found.template in tables):
            return False
        return not self._is_running(name) and bool(found.template or table_of(name, tables))

    def _is_running(self, name: str) -> bool:
        learner = self._learner
        return name in learner.experiments and table_of(name, learner.configured.experiments) is not None

    def _has_last_word(self, name: str) -> bool:
        key = name.encode()
        if self._is_left_over(key) or (self._needs_farewell(key) and self._published(name)):
            return False
        if name not in self._versions or not table_of(name, self._learner.configured.experiments):
            return True
        last, ours = self._policies.last.get(key), (self._versions[name], self._group)
        return last is not None and last == self._policies.highest.get(key) and last[:2] == ours

    def _note_versions(self, keys: Iterable[bytes], tables: Collection[str]) -> None:
        for key in keys:
            found = self._policies.highest.get(key)
            if found and (found.group == self._group or table_of(_name(key), tables)):
                self._highest_version = max(self._highest_version, found.version)

    def _store(self, results: list[Policy], more: dict[bytes, Message | None]) -> None:
        messages = {result_key(each): each for each in results}
        offers = (
            self.status.write(self._writer, self._group, {**messages, **more}) if messages or more else []
        )
        waiting = self._unstored_results | {each.key: each for each in offers if each.key in messages}
        self._unstored_results = {key: each for key, each in waiting.items() if not each.written}

    def _published(self, name: str) -> Policy | None:
        found = self._policies.highest.get(name.encode())
        with suppress(ValidationError):  # anyone may have written to the topic
            return Policy.model_validate_json(found.value) if found else None
        return None


def _name(key: bytes) -> str:
    return key.decode(errors="replace")
