"""Runs the learner, and publishes its policies."""

import logging
from collections.abc import Iterator
from uuid import uuid4

from bandit_worker.config import Config
from bandit_worker.core.units import to_datetime
from bandit_worker.log.ports import Clock, Fetch, Log, Partition
from bandit_worker.messages.status import Trouble
from bandit_worker.pipeline.formats.evidence import EVIDENCE, Tick, TroubleReport
from bandit_worker.pipeline.formats.gradual import GradualSnapshot, decode_snapshot
from bandit_worker.pipeline.formats.manifest import TALLY_KEY
from bandit_worker.pipeline.learn.learner import Learner
from bandit_worker.worker.health import LastPublished
from bandit_worker.worker.publication_queue import PublicationQueue
from bandit_worker.worker.publisher import Publisher
from bandit_worker.worker.snapshots import Draft, SnapshotStore

logger = logging.getLogger(__name__)

# Policies are published in slices, so that the loop keeps turning however many experiments there are.
_URGENT_SLICE_S, _OTHER_SLICE_S = 0.1, 0.04
# Learning and the urgent policies may take nine tenths of the worker's time, and the others a fifth. In a
# backlog all may take a twentieth, since reading on is the quickest way to a policy that is up to date.
_REST_OVER_URGENT_WORK, _REST_OVER_OTHER_WORK, _REST_OVER_WORK_IN_BACKLOG = 0.1, 4, 19
_LEAST_WORK_FOR_EXPERIMENT_S, _MOST_EXPERIMENTS_AT_ONCE = 0.001, 1000
_QUIET_S = 5
SECTION_BYTES = 4 << 20
_MOST_GIVEN_WAY_S = 1.0
_REST_OVER_SAVING, _MOST_REST_S = 19, 30  # a restart must learn again all that came since
_MOST_RESULTS_AT_ONCE = 200
_CATCHING_UP_S = 60  # by then a backlog has shown itself
TROUBLE_REPORT_INTERVAL_S = 30


class LearnTask:
    def __init__(self, config: Config, log: Log, clock: Clock, shards: int) -> None:
        self._config, self._log, self._clock = config, log, clock
        kafka = config.kafka
        self._evidence = Partition(kafka.evidence_topic, 0)
        self.snapshots = SnapshotStore(log, Partition(kafka.snapshots_topic, 0), self._evidence)
        self.learner = Learner(shards, decode_snapshot(self.snapshots.load()))
        self.learner.allow_policies_of(config)
        self._trouble_reports: dict[str, tuple[float, list[Trouble]]] = {}
        self._publisher, self._queue = Publisher(kafka, log, self.learner), PublicationQueue()
        self._is_urgent, self._has_caught_up, self._started_s = False, False, clock.seconds()
        self._version: int | None = None
        """Of the last tick, if that was this worker's. Each experiment is published once under it."""
        self._published_offset = self._current_from = self._backlog_end = 0
        self._saving: tuple[GradualSnapshot, Draft] | None = None
        self._saving_s = self._section_s = self._next_save_s = 0.0
        self._author = uuid4().hex
        self._is_tick_wanted, self._is_tick_pending = True, False
        self._next_tick_s = self._ticked_s = self._rested_s = self._news_s = clock.seconds()
        self._work_s, self._was_complete, self._has_ticked = 0.0, True, False
        self.last_published: LastPublished | None = None

    @property
    def is_current(self) -> bool:
        """Whether this has published all that any other worker has. If not, counters would fall."""
        return self._published_offset >= self._current_from

    @property
    def has_more(self) -> bool:
        """Whether `publish_more` has work that should not wait."""
        return self._may_go_on and (self._queue.has_urgent or self._is_catching_up)

    @property
    def is_tick_due(self) -> bool:
        is_wanted = not self._is_tick_pending and (self._is_tick_wanted or self.learner.has_news)
        return is_wanted and (self._is_urgent or self._clock.seconds() >= self._due_s())

    @property
    def is_ticking(self) -> bool:
        """Whether a tick is due, or on its way through the log."""
        return self._is_tick_pending or self.is_tick_due

    @property
    def is_worth_saving(self) -> bool:
        return self._saving is None and self._clock.seconds() >= self._next_save_s

    def resume(self) -> None:
        """Call after a rebalance, during which another worker may have had the evidence for a while."""
        end = self._log.store.ends([self._evidence])[self._evidence]
        if end > self._published_offset:
            self._current_from = end
            self._await_own_tick()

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
            while self.learner.steered:
                name, action = self.learner.steered.pop(0)
                logger.info("%r: %s by %r. %s", name, action.action, action.author, action.outcome)
                self._is_urgent = True
            if isinstance(record, Tick) and record.author == self._author:
                self._begin_version(started_s)
            elif isinstance(record, Tick):
                self._await_own_tick()  # its author may have died before publishing
            elif isinstance(record, TroubleReport):
                fields = (dict(zip(Trouble.model_fields, each, strict=True)) for each in record.troubles)
                self._trouble_reports[record.author] = (started_s, list(map(Trouble.model_validate, fields)))

    def publish_more(self) -> None:
        """Go on with what the last tick left to publish."""
        if self._may_go_on and self._publish_slices():
            self._publish_counts(is_tick=False)

    def tick(self) -> None:
        """Call when `is_tick_due`."""
        least_version = self._publisher.least_version(self._config.experiments)
        self._log.writer.send(self._evidence, EVIDENCE.encode(Tick(self._author, least_version)))
        self._is_tick_wanted, self._is_urgent, self._is_tick_pending = False, False, True
        self._next_tick_s = self._clock.seconds() + self._config.publish_interval.total_seconds()

    def watch(self) -> None:
        """Publish again wherever the topics are not as this worker left them."""
        if self.last_published is None:
            self._publisher.read_on()
            return
        if self._clock.seconds() > self._started_s + _CATCHING_UP_S:
            self._has_caught_up |= self.learner.is_input_complete
        if outdated := self._publisher.find_outdated(self._has_caught_up):
            self.learner.changed |= outdated
            self._is_tick_wanted = True
        if self._troubles() != self.last_published.tally.troubles:
            self._is_tick_wanted = True
        tally = self._publisher.status.last.get(TALLY_KEY)
        if tally != self._publisher.status.highest.get(TALLY_KEY) or (
            tally and tally.version != self.last_published.tally.version
        ):
            self._is_tick_wanted = True

    def save(self) -> None:
        """Begins a snapshot. A large one is finished by `save_more`."""
        if len(self.learner.endings) > _MOST_RESULTS_AT_ONCE and self._may_go_on:
            return  # the slices are storing them, which does not stall the loop
        if not self._publisher.store_results(to_datetime(self._clock.wall())):
            return  # the evidence stays, so that a restart would find them again
        self._saving, self._saving_s = (self.learner.gradual_snapshot(), self.snapshots.draft()), 0.0
        self.save_more()

    def save_if_idle(self) -> None:
        """Go on with a snapshot, unless clicks are waiting."""
        if self._saving and self._has_turn(self._section_s):
            self.save_more()

    def save_more(self) -> bool:
        """Writes one section, and returns whether more are left."""
        if self._saving is None:
            return False
        (snapshot, draft), started_s = self._saving, self._clock.seconds()
        messages = snapshot.take(SECTION_BYTES)
        self.snapshots.save_section(draft, messages, is_last=snapshot.is_taken)
        self._section_s = self._clock.seconds()
        self._saving_s += self._section_s - started_s
        if snapshot.is_taken:
            self._saving, self._next_save_s = (
                None,
                started_s + min(_REST_OVER_SAVING * self._saving_s, _MOST_REST_S),
            )
        return self._saving is not None

    @property
    def _may_go_on(self) -> bool:
        """In a backlog, each tick has one slice."""
        is_complete = self._was_complete and self.learner.is_input_complete
        return bool(self._queue) and self._version is not None and is_complete

    @property
    def _is_catching_up(self) -> bool:
        """After a backlog, and once the traffic has stopped, what is left is published without rest."""
        return self._published_offset < self._backlog_end or self._clock.seconds() > self._news_s + _QUIET_S

    def _has_turn(self, due_s: float) -> bool:
        """Work that can wait gives way to a tick and to the urgent policies, though not for ever."""
        is_in_the_way = self._queue.has_urgent or self._is_tick_pending
        return self._clock.seconds() >= due_s + _MOST_GIVEN_WAY_S * is_in_the_way

    def _due_s(self) -> float:
        if self.learner.is_input_complete:
            # A policy from the middle of a backlog is out of date, so the one at its end does not wait.
            rested_s = self._ticked_s + (1 + _REST_OVER_URGENT_WORK) * self._work_s
            # A click waits for the next tick and then for its work, so many experiments bring that forward.
            interval_s = self._config.publish_interval.total_seconds()
            is_crowded = len(self.learner.experiments) > _MOST_EXPERIMENTS_AT_ONCE
            next_s = self._next_tick_s - is_crowded * interval_s / 2
            return max(next_s, rested_s) if self._was_complete else self._ticked_s
        # The last publication may have had no data to work on.
        experiments = min(len(self.learner.experiments), _MOST_EXPERIMENTS_AT_ONCE)
        work_s = max(self._work_s, _LEAST_WORK_FOR_EXPERIMENT_S * experiments)
        return max(self._next_tick_s, self._ticked_s + (1 + _REST_OVER_WORK_IN_BACKLOG) * work_s)

    def _troubles(self) -> list[Trouble]:
        """Of every worker that has reported lately. One that has not has gone."""
        oldest_s = self._clock.seconds() - 3 * TROUBLE_REPORT_INTERVAL_S
        self._trouble_reports = {
            author: each for author, each in self._trouble_reports.items() if each[0] > oldest_s
        }
        others = (trouble for _, troubles in self._trouble_reports.values() for trouble in troubles)
        return list(dict.fromkeys([*self.learner.tally().troubles, *others]))

    def _await_own_tick(self) -> None:
        self._version, self._is_tick_wanted = None, True
        self._queue.forget_tallies()

    def _begin_version(self, started_s: float) -> None:
        learner, offset = self.learner, self.snapshots.offset
        # The first policy is from before any new input, so it is as stale as one from a backlog.
        is_complete = learner.is_input_complete and self._has_ticked
        if is_complete and not self._was_complete:
            self._backlog_end = offset
        self._was_complete, self._has_ticked = is_complete, True
        self._version, self._is_tick_pending = learner.version, False
        self._queue.add(offset, outdated := learner.take_outdated(), learner.tally())
        self._news_s = started_s if any(outdated) else self._news_s
        self._ticked_s, self._work_s = started_s, self._clock.seconds() - started_s
        self._publish_slices()
        self._publish_counts(is_tick=True)
        if not is_complete:
            self._work_s = self._clock.seconds() - started_s
            self._is_tick_wanted |= bool(self._queue)

    def _publish_slices(self) -> bool:
        """Returns whether there was anything to do."""
        waiting = len(self._queue)
        if self._queue.has_urgent:
            self._work_s += self._publish_slice(_URGENT_SLICE_S, only_urgent=True)
        if self._queue and (self._has_turn(self._rested_s) or self._is_catching_up):
            work_s = self._publish_slice(_OTHER_SLICE_S, only_urgent=False)
            self._rested_s = self._clock.seconds() + _REST_OVER_OTHER_WORK * work_s
        return len(self._queue) < waiting

    def _publish_slice(self, length_s: float, only_urgent: bool) -> float:
        """Returns how long it took."""
        started_s = self._clock.seconds()

        def names() -> Iterator[str]:
            while name := self._queue.take(only_urgent):
                yield name
                if self._clock.seconds() >= started_s + length_s:
                    return

        assert self._version is not None
        self._publisher.publish(names(), self._version, to_datetime(self._clock.wall()))
        return self._clock.seconds() - started_s

    def _publish_counts(self, is_tick: bool) -> None:
        """After the policies, so that whoever sees the counts can find policies that include them."""
        before, newer = self.last_published, self._queue.take_tally()
        if newer:
            self._published_offset, tally = newer
        elif before:
            tally = before.tally
        else:
            return
        tally = tally.model_copy(update={"troubles": self._troubles()}) if newer or is_tick else tally
        highest = self._publisher.status.highest.get(TALLY_KEY)
        if newer or (is_tick and not (highest and highest.version > tally.version)):
            self._publisher.publish_counts(tally)
        self.last_published = LastPublished(*self._publisher.live, tally, self._clock.seconds())
        self._is_tick_wanted |= self._publisher.reporter.has_more or not self.is_current
        if not before or tally.lost_offsets > before.tally.lost_offsets or not before.tally.warnings():
            for warning in tally.warnings():
                logger.error(warning)
