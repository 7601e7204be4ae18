"""Runs the learner, and publishes its policies."""

import logging
from datetime import datetime
from functools import partial
from uuid import uuid4

from bandit_worker.config import Config
from bandit_worker.core.units import to_datetime
from bandit_worker.log.ports import Clock, Fetch, Log, Partition
from bandit_worker.log.published import Message, Published
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Report
from bandit_worker.messages.status import Tally, Trouble
from bandit_worker.pipeline.formats.evidence import EVIDENCE, Tick, TroubleReport
from bandit_worker.pipeline.formats.manifest import TALLY_KEY
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.learn.learner import Learner
from bandit_worker.worker.health import LastPublished
from bandit_worker.worker.reporter import Reporter
from bandit_worker.worker.snapshots import SnapshotStore

logger = logging.getLogger(__name__)

# Publishing may take at most a quarter of the worker's time, however many experiments there are. In a
# backlog it may take a twentieth, since reading on is the quickest way to a policy that is up to date.
_REST_OVER_WORK, _REST_OVER_WORK_IN_BACKLOG = 3, 19
_LEAST_WORK_FOR_EXPERIMENT_S = 0.001
TROUBLE_REPORT_INTERVAL_S = 30


class LearnTask:
    is_worth_saving = True

    def __init__(self, config: Config, log: Log, clock: Clock, shards: int) -> None:
        self._config, self._log, self._clock = config, log, clock
        kafka = config.kafka
        self._evidence = Partition(kafka.evidence_topic, 0)
        self.snapshots = SnapshotStore(log, Partition(kafka.snapshots_topic, 0), self._evidence)
        self.learner = Learner(shards, *map(SNAPSHOT.decode, self.snapshots.load()))
        self.learner.allow_policies_of(config)
        self._trouble_reports: dict[str, tuple[float, list[Trouble]]] = {}
        self._policies = Published(log.store, kafka.policies_topic)
        self._tallies = Published(log.store, kafka.status_topic)
        self._reporter = Reporter(self._policies)
        self.learner.observer = self._reporter.observe
        self._published_offset = self._current_from = 0
        self._author = uuid4().hex
        self._is_tick_wanted, self._is_tick_pending = True, False
        self._next_tick_s = self._published_s = clock.seconds()
        self._work_s, self._was_complete = 0.0, True
        self.last_published: LastPublished | None = None

    @property
    def is_current(self) -> bool:
        """Whether this has published all that any other worker has. If not, counters would fall."""
        return self._published_offset >= self._current_from

    def resume(self) -> None:
        """Call after a rebalance, during which another worker may have had the evidence for a while."""
        end = self._log.store.ends([self._evidence])[self._evidence]
        if end > self._published_offset:
            self._current_from, self._is_tick_wanted = end, True

    def configure(self, config: Config) -> None:
        """The experiments' settings come through the log instead, so that every worker sees the same."""
        self._config = config
        self.learner.allow_policies_of(config)

    def apply(self, fetch: Fetch) -> None:
        for value in self.snapshots.messages(fetch):
            record, started_s = EVIDENCE.decode(value), self._clock.seconds()
            self.learner.apply(record)
            while self.learner.experiments.fresh_starts:
                logger.warning("%s: %s", *self.learner.experiments.fresh_starts.pop(0))
            while self.learner.stops:
                logger.warning("%s", self.learner.stops.pop(0))
            if isinstance(record, Tick) and record.author == self._author:
                # The first policy is from before any new input, so it is as stale as one from a backlog.
                self._was_complete = self.learner.is_input_complete and self.last_published is not None
                self._publish()
                self._published_s = self._clock.seconds()
                self._work_s = self._published_s - started_s
                self._is_tick_pending = False
            elif isinstance(record, Tick):
                self._is_tick_wanted = True  # its author may have died before publishing
            elif isinstance(record, TroubleReport):
                fields = (dict(zip(Trouble.model_fields, each, strict=True)) for each in record.troubles)
                self._trouble_reports[record.author] = (started_s, list(map(Trouble.model_validate, fields)))

    def tick_if_due(self) -> None:
        now_s = self._clock.seconds()
        if (
            self._is_tick_pending
            or not (self._is_tick_wanted or self.learner.has_news)
            or now_s < self._due_s()
        ):
            return
        published = (self._policies.highest.get(name.encode()) for name in self._experiment_names())
        least_version = 1 + max((each.version for each in published if each), default=0)
        self._log.writer.send(self._evidence, EVIDENCE.encode(Tick(self._author, least_version)))
        self._is_tick_wanted, self._is_tick_pending = False, True
        self._next_tick_s = now_s + self._config.publish_interval.total_seconds()

    def watch(self) -> None:
        """Publish again wherever another writer, such as a worker that was frozen, had the last word."""
        touched, group = self._policies.refresh(), self._config.kafka.group
        self._tallies.refresh()
        if self.last_published is None:
            return
        ours = self.last_published.policies
        self._policies.check_group_conflicts(
            group, [name for name in ours if name.encode() in touched], before_us=True
        )
        for name, policy in ours.items():
            last, highest = self._policies.last.get(name.encode()), self._policies.highest.get(name.encode())
            if not last or last != highest or (last.version, last.group) != (policy.version, group):
                self.learner.changed.add(name)
                self._is_tick_wanted = True
        if self._tally().troubles != self.last_published.tally.troubles:
            self._is_tick_wanted = True
        tally = self._tallies.last.get(TALLY_KEY)
        if tally != self._tallies.highest.get(TALLY_KEY) or (
            tally and tally.version != self.last_published.tally.version
        ):
            self._is_tick_wanted = True

    def save(self) -> None:
        self.snapshots.save(SNAPSHOT.encode(self.learner.snapshot()))

    def _due_s(self) -> float:
        if self.learner.is_input_complete:
            # A policy from the middle of a backlog is out of date, so the one at its end does not wait.
            rested_s = self._published_s + _REST_OVER_WORK * self._work_s
            return max(self._next_tick_s, rested_s) if self._was_complete else self._published_s
        # The last publication may have had no data to work on.
        work_s = max(self._work_s, _LEAST_WORK_FOR_EXPERIMENT_S * len(self._config.experiments))
        return max(self._next_tick_s, self._published_s + _REST_OVER_WORK_IN_BACKLOG * work_s)

    def _experiment_names(self) -> set[str]:
        return {*self._config.experiments, *self.learner.configured.experiments}

    def _tally(self) -> Tally:
        """With the troubles of every worker that has reported lately. One that has not has gone."""
        tally, oldest_s = self.learner.tally(), self._clock.seconds() - 3 * TROUBLE_REPORT_INTERVAL_S
        self._trouble_reports = {
            author: each for author, each in self._trouble_reports.items() if each[0] > oldest_s
        }
        others = (trouble for _, troubles in self._trouble_reports.values() for trouble in troubles)
        return tally.model_copy(update={"troubles": list(dict.fromkeys([*tally.troubles, *others]))})

    def _assess(self, name: str, now: datetime) -> tuple[Policy, Report] | None:
        if (assessment := self.learner.assessment(name)) is None:
            return None
        policy, report = (
            assessment.policy(name, self.learner.version, now),
            assessment.report(self.learner.version),
        )
        return policy, self._reporter.complete(policy, report)

    def _publish(self) -> None:
        learner, now, before = self.learner, to_datetime(self._clock.wall()), self.last_published
        policies, reports = (dict(before.policies), dict(before.reports)) if before else ({}, {})
        fresh = {}
        for name in sorted(learner.changed):
            if assessed := learner.in_isolation(name, partial(self._assess, name, now)):
                policies[name], reports[name] = assessed
                fresh[name.encode()] = policies[name]
            elif name in policies and not learner.has_failed(name):
                del policies[name], reports[name]
                self._reporter.forget(name)
        learner.changed.clear()
        self._policies.write(self._log.writer, self._config.kafka.group, fresh)
        # The counts after the policies, so that whoever sees the counts can find policies that include them.
        tally = self._tally()
        due: dict[bytes, Message] = {**self._reporter.take_due(), TALLY_KEY: tally}
        self._tallies.write(self._log.writer, self._config.kafka.group, due)
        self.last_published = LastPublished(policies, reports, tally, self._clock.seconds())
        self._published_offset = self.snapshots.offset
        self._is_tick_wanted |= self._reporter.has_more or not self.is_current
        if not before or tally.lost_offsets > before.tally.lost_offsets or not before.tally.warnings():
            for warning in tally.warnings():
                logger.error(warning)
