"""Runs the stages in a row in one process: decode, join, learn and publish."""

import logging
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime

import numpy as np

from bandit_worker.config import Config
from bandit_worker.core.schemas import FindSchemas, no_registry
from bandit_worker.core.units import NEVER, micros
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.status import EventCounts
from bandit_worker.pipeline.archive import Archive
from bandit_worker.pipeline.formats.evidence import Evidence, Tick
from bandit_worker.pipeline.formats.inputs import CLICKS_TOPIC, IMPRESSIONS_TOPIC, InputTopic, all_inputs
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.event_decoder import Decoded, Observer
from bandit_worker.pipeline.ingest.outbox import Outbox
from bandit_worker.pipeline.ingest.records import Records, Rows
from bandit_worker.pipeline.join.refusals import DueLetter
from bandit_worker.pipeline.join.shard import Shard
from bandit_worker.pipeline.learn.learner import Learner, configure_record

logger = logging.getLogger(__name__)

# Here one shard does the work of many, so it gets more room between sweeps.
_SPARE_ENTRIES = 1 << 22


class Driver:
    """Ingest's outbox, one shard of the join and the learner, with no log between them."""

    def __init__(
        self,
        config: Config,
        topics: tuple[InputTopic, ...] = (),
        learns: bool = True,
        find_schemas: FindSchemas = no_registry,
    ) -> None:
        """Unless it `learns`, it only counts."""
        self._learns, self.outbox = learns, Outbox({}, config)
        self._find_schemas, self._places = find_schemas, dict[int, tuple[str, int]]()
        streams = (
            InputTopic(IMPRESSIONS_TOPIC, 1),
            InputTopic(CLICKS_TOPIC, 1, tuple(sorted(config.reward_metrics))),
        )
        self.read_from(topics or streams)
        self.shard, self.learner = Shard(0, spare_entries=_SPARE_ENTRIES), Learner(shards=1)
        self.archive, self.click_clock = Archive(), NEVER
        """The event time up to which clicks have arrived."""
        self.observer: Observer | None = None
        """Set it before the first record is decoded."""
        self.configure(config)

    def configure(self, config: Config) -> None:
        if self._learns:  # counting needs no policy class, so a missing one must not stop it
            self.learner.allow_policies_of(config)  # first, since it may refuse
        self.config = config
        self.outbox.configure(config)
        self._decoder: Decoder | None = None  # built on first use, since a simulation may never decode
        self.learner.apply(configure_record(config, revision=0))

    def read_from(self, topics: tuple[InputTopic, ...]) -> None:
        self._topics = topics
        self.outbox.follow(all_inputs(topics))

    def decode(self, mappings: tuple[str, ...], input_id: int, records: Records, now: int) -> Decoded:
        """`now` is the wall clock."""
        if self._decoder is None:
            self._decoder = Decoder(self.config, find_schemas=self._find_schemas, observer=self.observer)
        rows, letters = self._decoder.decode(mappings, input_id, records, now)
        self._places[input_id] = records.topic, records.partition
        if not self._learns:
            rows.contexts, rows.categories = np.empty((len(rows.impressions), 0)), {}
        return rows, letters

    def run_batch(self, rows_by_input: Mapping[int, Rows]) -> Iterator[DeadLetter]:
        """One round for rows that are all there is for now. None is late against another of the batch."""
        for input_id, rows in rows_by_input.items():
            self.outbox.add(input_id, rows, end=0)  # nothing is read twice, so no offsets are needed
        return self.run_round(idle=self.outbox.cursors)

    def run_round(self, idle: Collection[int]) -> Iterator[DeadLetter]:
        """Join what is in the outbox, and learn from it. The `idle` inputs have nothing more for now.

        Returns the dead letters of the rows that only the join finds invalid.
        """
        outbox = self.outbox
        for input_id in idle:
            outbox.note_end(input_id)
        least_progress = outbox.highest_watermark() - micros(self.config.max_outage)
        for input_id in idle:
            outbox.note_end(input_id, least_progress)
        (message,) = outbox.take_round(self._topics)
        joined = self.shard.apply(message)
        assert joined is not None
        self.learn(joined.evidence)
        return map(self._letter, joined.dead_letters)

    def learn(self, evidence: Evidence) -> None:
        if not self._learns:
            evidence.impressions, evidence.clicks = evidence.impressions[:0], evidence.clicks[:0]
        self.click_clock = evidence.click_clock
        self.learner.apply(evidence)
        self.tick()

    def tick(self) -> None:
        """Bring the models up to date, under a new version."""
        self.learner.apply(Tick(author="", least_version=0))
        self.archive.add(self.learner.take_archived(datetime.now(UTC)))
        while self.learner.stops:
            logger.warning("%s", self.learner.stops.pop(0))

    def policy(self, experiment: str) -> Policy | None:
        return self.learner.policy(experiment, datetime.now(UTC))

    @property
    def events(self) -> EventCounts:
        return self.learner.tally().events

    def _letter(self, due: DueLetter) -> DeadLetter:
        if not (record := due.record).topic:
            record.topic, record.partition = self._places[record.input_id]
        return due.letter()
