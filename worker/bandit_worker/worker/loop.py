"""One worker's loop: it runs each stage for the partitions that the group gives it.

After a `LogError` a worker is thrown away, and a new one starts from what is stored. So a failed call
and a crash are the same thing, and there is one path of recovery.
"""

import logging
from collections import Counter
from functools import lru_cache, partial
from uuid import uuid4

from bandit_worker.config import Config
from bandit_worker.core.errors import LogError
from bandit_worker.core.units import NEVER
from bandit_worker.log.ports import Clock, Fetch, Log, Partition
from bandit_worker.log.schema_cache import SchemaCache
from bandit_worker.messages.status import Trouble
from bandit_worker.pipeline.formats.evidence import EVIDENCE, Configure, TroubleReport
from bandit_worker.pipeline.formats.fragments import as_records
from bandit_worker.pipeline.formats.inputs import topic_table
from bandit_worker.pipeline.formats.manifest import MANIFEST_KEY
from bandit_worker.pipeline.learn.learner import configure_record
from bandit_worker.worker.control import inherit_actions
from bandit_worker.worker.health import Health, Load
from bandit_worker.worker.ingest_task import IngestTask
from bandit_worker.worker.join_task import JoinTask
from bandit_worker.worker.learn_task import TROUBLE_REPORT_INTERVAL_S, LearnTask
from bandit_worker.worker.lineage import manifest_of, verify_lineage, with_new_sources
from bandit_worker.worker.memory_limit import check_memory
from bandit_worker.worker.pace import Pace

logger = logging.getLogger(__name__)

_REFRESH_INTERVAL_S, _PAUSED_REFRESH_INTERVAL_S = 1.0, 0.05
_SAVE_INTERVAL_S, _FIRST_SAVE_S = 10.0, 1.0
_TURNS_FOR_ROUND = 3  # in which it comes back from the shuffle topic
_CONFIG_GRACE_S = 180  # Kubernetes can take two minutes to bring a ConfigMap to every pod


class Worker:
    def __init__(self, config: Config, revision: int, log: Log, clock: Clock, health: Health) -> None:
        """Of the configs that the workers hold, the learner follows the one with the highest revision."""
        self._revision = revision
        self._config, self._log, self._clock, self._health = config, log, clock, health
        kafka = config.kafka
        names = (*kafka.all_topics, *config.source_topics)
        self._topics = log.store.topics(names)
        if missing := [name for name in names if name not in self._topics]:
            raise LogError(f"The topic {missing[0]} is missing.")
        manifest = (
            with_new_sources(kafka, log.store, config.source_topics)
            if verify_lineage(kafka, log.store, clock.sleep)
            else manifest_of(kafka, self._topics, config.source_topics)
        )
        if manifest:
            log.writer.publish(kafka.status_topic, manifest.model_dump_json().encode(), MANIFEST_KEY)
            log.writer.flush()
        self._shards = self._topics[kafka.shuffle_topic].partitions
        self._evidence = Partition(kafka.evidence_topic, 0)
        inherit_actions(kafka, log)
        self._ingest: IngestTask | None = None
        self._schema_cache_of = lru_cache(maxsize=1)(partial(SchemaCache.of, clock=clock))
        self._joins: dict[Partition, JoinTask] = {}
        self._learn: LearnTask | None = None
        self._saved_s: dict[Partition, float] = {}
        self._lags: dict[Partition, int] = {}
        self._measured_offsets = Counter[str]()
        self._refreshed_s = self._watched_s = -float("inf")
        self._turns_before_tick = 0
        self._announced: Configure | None = None
        self._config_in_force_s, self._pace = clock.seconds(), Pace(clock)
        self._name, self._reported, self._reported_s = uuid4().hex, list[Trouble](), 0.0

    @property
    def is_learning(self) -> bool:
        return self._learn is not None

    def turn(self) -> None:
        if self._log.member.is_rebalancing() or self._ingest is None:
            self._rejoin()
            return
        ingest, interval_s = self._ingest, self._config.publish_interval.total_seconds()
        ahead = ingest.too_far_ahead()
        self._log.member.pause_only(ahead | ingest.unwanted())
        is_waiting = self._turns_before_tick or self._pace.is_fetch_stale
        is_tick_next = self._learn is not None and self._learn.is_tick_due and not is_waiting
        timeout_s = self._pace.poll_timeout_s(interval_s, bool(ahead) or ingest.awaits_schemas)
        has_work = ingest.has_more or is_tick_next or (self._learn is not None and self._learn.has_more)
        self._pace.begin_poll()
        fetches = self._log.member.poll(0 if has_work else timeout_s)
        self._pace.end_poll()
        started_s, has_records = self._clock.seconds(), bool(fetches) or ingest.has_more

        # 1. Decode new input while the last turn's messages are in flight.
        ingest.decode([each for each in fetches if each.partition not in self._stateful()])
        since_refresh_s = self._clock.seconds() - self._refreshed_s
        if ingest.needs_metadata or since_refresh_s >= (
            _PAUSED_REFRESH_INTERVAL_S if ahead else _REFRESH_INTERVAL_S
        ):
            self._refresh_metadata(ingest)
        # 2. Make those messages durable, and only then commit the input that they cover.
        self._log.writer.flush()
        ingest.commit()
        # 3. Send the next round, and run the other two stages on what has come back.
        has_more = ingest.has_more or any(each.has_more for each in fetches)
        may_tick = self._send_round(ingest, fetches, has_more)
        self._join_and_learn(fetches)
        check_memory(self._config.max_memory, self._health.load.held_events)
        self._steer_learner(may_tick)
        # 4. Store one stage's state, so that the log behind it can go.
        self._save_one()
        self._health.note_work()
        if has_records:
            self._health.note_batch(self._clock.seconds() - started_s)
        if not has_more:
            self._log.writer.flush()  # so that the next fetch brings it to the next stage
        is_hurried = self._learn is not None and (self._learn.has_more or self._learn.is_ticking)
        self._pace.end_turn(interval_s, has_records, has_more, may_rest=not is_hurried)

    def configure(self, config: Config, revision: int) -> None:
        self._config, self._revision = config, revision
        for task in (self._ingest, self._learn):
            if task:
                task.configure(config)
        self._announce_config(revision)

    def stop(self) -> None:
        """Hand over with as little as possible to be read again."""
        self._settle_ingest()
        for task in self._stateful().values():
            if task.snapshots.unsaved:
                task.save()
        while self._learn and self._learn.save_more():
            pass

    def _stateful(self) -> dict[Partition, JoinTask | LearnTask]:
        return {**self._joins, **({self._evidence: self._learn} if self._learn else {})}

    def _send_round(self, ingest: IngestTask, fetches: list[Fetch], has_more: bool) -> bool:
        """Returns whether a tick may follow. It lets a last round go ahead, whose events it then includes."""
        if self._turns_before_tick:
            is_back = any(each.partition in self._joins for each in fetches)
            self._turns_before_tick = 0 if is_back else self._turns_before_tick - 1
        elif has_more:
            ingest.send_round(least_interval_s=1)
        elif self._learn and self._learn.is_tick_due:
            if self._pace.is_fetch_stale:
                return False
            self._turns_before_tick = _TURNS_FOR_ROUND * ingest.send_round(least_interval_s=0)
        else:
            ingest.send_round(min(self._config.publish_interval.total_seconds() / 4, 1))
            return False
        return not self._turns_before_tick

    def _join_and_learn(self, fetches: list[Fetch]) -> None:
        evidence = [
            each
            for fetch in fetches
            if fetch.partition in self._joins
            for each in self._joins[fetch.partition].apply(fetch, self._config)
        ]
        self._log.writer.send_together({self._evidence: evidence})
        for fetch in fetches:
            if self._learn and fetch.partition == self._evidence:
                self._learn.apply(fetch)
            if fetch.partition in self._stateful():
                self._lags[fetch.partition] = fetch.lag

    def _settle_ingest(self) -> None:
        """Send and commit all that has been decoded."""
        if ingest := self._ingest:
            self._ingest = None
            self._log.writer.flush()
            ingest.commit()
            ingest.send_round(least_interval_s=0)
            self._log.writer.flush()
            ingest.commit(wait=True)

    def _rejoin(self) -> None:
        self._health.note_release()
        self._settle_ingest()
        assignment = self._log.member.rejoin()
        if assignment is None:
            self._health.note_not_ready("waiting for the consumer group to settle")
            return
        config, log, kafka = self._config, self._log, self._config.kafka
        self._joins = {
            partition: self._joins.get(partition) or JoinTask(kafka, log, partition)
            for partition in sorted(assignment)
            if partition.topic == kafka.shuffle_topic
        }
        if self._evidence not in assignment:
            self._learn = None
        elif self._learn is None:
            self._learn = LearnTask(config, log, self._clock, self._shards)
        else:
            self._learn.resume()
        for partition, task in self._stateful().items():
            log.member.seek(partition, task.snapshots.offset)
            # Soon, or under frequent restarts nothing would ever be saved, and the logs would grow.
            self._saved_s.setdefault(partition, self._clock.seconds() - _SAVE_INTERVAL_S + _FIRST_SAVE_S)
        inputs = sorted(partition for partition in assignment if partition.topic in config.consumed_topics)
        self._ingest = IngestTask(config, log, self._clock, self._shards, inputs, self._schema_cache_of)
        self._measured_offsets, self._lags = self._ingest.offsets(), {}
        self._refresh_metadata(self._ingest)
        if self._announced is None:
            # A worker that is alone has nobody to disagree with, so even an old file holds.
            is_alone = (
                len(assignment)
                == sum(self._topics[name].partitions for name in config.consumed_topics) + self._shards + 1
            )
            self._announce_config(self._clock.wall() if is_alone else self._revision)
        self._config_in_force_s = self._clock.seconds()
        logger.info(
            "Working on %d input partitions and %d of %d join shards%s.",
            *(len(inputs), len(self._joins), self._shards, ", and learning" if self._learn else ""),
        )

    def _refresh_metadata(self, ingest: IngestTask) -> None:
        topics = self._log.store.topics(self._topics)
        for name, info in self._topics.items():
            if name not in topics or topics[name].id != info.id:
                raise LogError(f"The topic {name} was deleted.")
        ingest.refresh_metadata(
            topic_table(self._config, {name: info.partitions for name, info in topics.items()})
        )
        self._refreshed_s = self._clock.seconds()
        self._measure(ingest)
        self._report_troubles(ingest)

    def _measure(self, ingest: IngestTask) -> None:
        offsets, lag = ingest.offsets(), Counter[str]()
        self._health.note_consumed(
            {topic: offsets[topic] - self._measured_offsets[topic] for topic in offsets}
        )
        self._measured_offsets = offsets
        for partition, each in (dict.fromkeys(self._stateful(), 0) | self._lags | ingest.lag()).items():
            lag[partition.topic] += each
        shards = [task.shard for task in self._joins.values()]
        watermark = min((shard.watermark for shard in shards), default=NEVER)
        self._health.load = Load(lag, sum(shard.held_events for shard in shards), watermark)

    def _steer_learner(self, may_tick: bool) -> None:
        if self._learn:
            if self._clock.seconds() >= self._watched_s + _REFRESH_INTERVAL_S:
                self._learn.watch()
                self._settle_config(self._learn.learner.configured)
                self._watched_s = self._clock.seconds()
            self._learn.publish_more()
            if may_tick and self._learn.is_tick_due:
                self._learn.tick()
            self._health.last_published = self._learn.last_published if self._learn.is_current else None

    def _announce_config(self, revision: int) -> None:
        self._announced = configure_record(self._config, revision)
        self._send_to_learner(self._announced)
        self._config_in_force_s = self._clock.seconds()

    def _settle_config(self, in_force: Configure) -> None:
        """A newer file elsewhere is on its way here too. If it never comes, it was rolled back."""
        if self._announced and in_force.experiments == self._announced.experiments:
            self._config_in_force_s = self._clock.seconds()
        elif self._clock.seconds() > self._config_in_force_s + _CONFIG_GRACE_S:
            logger.warning(
                "Another worker's config differs from this one's, which takes over. "
                "Give all workers the same file."
            )
            self._announce_config(max(self._clock.wall(), in_force.revision))

    def _save_one(self) -> None:
        if self._learn:
            self._learn.save_if_idle()
        for partition, task in self._stateful().items():
            is_due = self._clock.seconds() >= self._saved_s[partition] + _SAVE_INTERVAL_S
            if is_due and task.snapshots.unsaved and task.is_worth_saving:
                task.save()
                self._saved_s[partition] = self._clock.seconds()
                return

    def _report_troubles(self, ingest: IngestTask) -> None:
        """The learner publishes every worker's troubles, so that `status` has them."""
        now_s, own = self._clock.seconds(), self._log.writer.troubles() + ingest.troubles()
        if own != self._reported or (own and now_s >= self._reported_s + TROUBLE_REPORT_INTERVAL_S):
            self._send_to_learner(
                TroubleReport(self._name, [(each.kind, each.subject, each.text) for each in own])
            )
            self._reported, self._reported_s = own, now_s
        troubles = own + (self._learn.learner.tally().troubles if self._learn else [])
        before, now = (
            {(each.kind, each.subject): each for each in some} for some in (self._health.troubles, troubles)
        )
        for key in now.keys() - before.keys():
            logger.error("%s", now[key].text)
        for kind, subject in before.keys() - now.keys():
            logger.info("The trouble with %s (%s) is over.", subject, kind)
        self._health.troubles = list(now.values())

    def _send_to_learner(self, message: Configure | TroubleReport) -> None:
        self._log.writer.send_together({self._evidence: as_records(EVIDENCE.encode(message))})
