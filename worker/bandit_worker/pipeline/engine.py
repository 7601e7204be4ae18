"""The worker's logic without Kafka, for mini-batches from Python."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from bandit_worker.config import Config
from bandit_worker.config.changes import accepted_changes
from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import ConfigError, ControlError, NoPolicyError
from bandit_worker.core.schemas import Answers, SchemaId
from bandit_worker.messages.action import Action
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import STREAMS
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Report
from bandit_worker.messages.status import EventCounts, Status
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.formats import inputs
from bandit_worker.pipeline.formats.evidence import Control
from bandit_worker.pipeline.ingest.frames import as_json, with_virtual_fields
from bandit_worker.pipeline.ingest.records import Records, Rows
from bandit_worker.pipeline.learn.control import check

logger = logging.getLogger(__name__)


class Engine:
    """Joins and learns in this process, as a worker with one partition for each topic would."""

    def __init__(self, config: Config) -> None:
        self._driver, self._rows_given = Driver(config, find_schemas=self._find_schemas), Counter[int]()
        self._policies: dict[str, Policy] = {}
        self._follow(config)

    def configure(self, config: Config) -> None:
        """Change the config, and log what each change does. Open windows keep their length."""
        unused = {"kafka": config.kafka, "metrics": config.metrics, "sources": config.sources}
        for change in accepted_changes(self._driver.config.model_copy(update=unused), config):
            logger.log(logging.INFO if change.effect == "harmless" else logging.WARNING, "%s", change)
        self._driver.configure(config)
        self._follow(config)

    def process(
        self, impressions: Any = None, clicks: Any = None, sources: Mapping[str, Any] | None = None
    ) -> list[DeadLetter]:
        """Count one mini-batch, and return its invalid rows.

        Each table is a list of dicts, or anything else that `polars.DataFrame` accepts. `sources` has a table
        for any of the config's sources. One that it leaves out reads the table that is given for its topic.
        A row may have a `_key` and `_headers`, or be a record's value in bytes.
        """
        config, sources = self._driver.config, sources or {}
        for name in sources.keys() - config.sources.keys():
            hint = suggestion(name, list(config.sources)) if config.sources else "add a table for it"
            raise ConfigError(f"The config has no [sources.{name}]; {hint}")
        tables = {"impressions": impressions, "clicks": clicks, **sources}
        given = {name: as_json(table) for name, table in tables.items()}
        readers = config.readers(given) if sources else self._stream_readers
        pieces, letters, now = defaultdict[int, list[Rows]](list), [], time.time_ns() // 1000
        for name, values in given.items():
            input_id = inputs.input_id_of(self._topic_ids[name])
            offsets = self._rows_given[input_id] + np.arange(len(values))
            self._rows_given[input_id] += len(values)
            records = Records.without_kafka(name, values, offsets)
            if not self._labelled.isdisjoint(readers[name]):
                records = with_virtual_fields(records)
            for chunk in records.chunks():
                rows, rejected = self._driver.decode(readers[name], input_id, chunk, now)
                pieces[input_id].append(rows)
                letters += rejected
        letters += self._driver.run_batch({at: Rows.merge(each) for at, each in pieces.items()})
        self._drop_changed()
        return letters

    def policy(self, experiment: str) -> Policy:
        """The current policy. Raises `NoPolicyError`, a `LookupError`, if there is none."""
        config = self._driver.config
        if not config.settings_of(experiment):
            hint = suggestion(experiment, list(config.experiments))
            raise NoPolicyError(f"The config has no experiment {experiment!r}; {hint}")
        if (policy := self._cached_policy(experiment) or self._driver.archive.last(experiment)) is None:
            raise NoPolicyError(
                f"{experiment!r} has no arm to serve yet. List its arms, or give it impressions."
            )
        return policy

    def control(self, experiment: str, action: str, **options: Any) -> Action:
        """Freeze, resume, rollback (`to`), ship (`arm`), exclude (`since`, `until`), reset or archive it.

        Returns the action as the policy lists it. Raises `ControlError`, a `ValueError`, if it is refused.
        """
        asked, learner = Action.of(action, **options), self._driver.learner
        check(asked, self.policy(experiment))
        learner.published = self._cached_policy
        learner.apply(Control(experiment, asked.model_dump_json()))
        self._driver.tick()
        if not learner.steered:
            raise ControlError(f"{experiment!r} is archived. Its next impression starts it again.")
        if (done := learner.steered.pop()[1]).refused:
            raise ControlError(done.outcome)
        return done

    def report(self, experiment: str) -> Report:
        """What the status page shows beside the policy. Raises as `policy` does."""
        version = self.policy(experiment).version
        assessment = self._driver.learner.fitter.assessment(experiment)
        if assessment is None:
            raise NoPolicyError(f"{experiment!r} is archived, so only its last policy is left.")
        return assessment.report(version).whole()

    @property
    def events(self) -> EventCounts:
        """What became of every row so far."""
        return self._driver.events

    def status(self, archived: bool = False) -> Status:
        """Every live experiment's policy, or the `archived` ones' too, and the counts."""
        return self._driver.learner.status(self._cached_policy, self._driver.archive if archived else ())

    def _find_schemas(self, ids: Sequence[SchemaId]) -> Answers:
        reason = "the record needs the schema registry, which an Engine never asks; give it deserialized"
        return dict.fromkeys(ids, reason) if self._driver.config.registry else {}

    def _follow(self, config: Config) -> None:
        self._labelled = {name for name, each in config.mappings.items() if each.reads_key_or_headers}
        """The two streams are given apart even where they share a topic."""
        by_topic = inputs.topic_ids(config) | {config.kafka.clicks_topic: inputs.CLICKS_TOPIC}
        ids = {name: by_topic[each.topic] for name, each in config.mappings.items()}
        self._topic_ids = ids = ids | {"impressions": inputs.IMPRESSIONS_TOPIC}
        self._stream_readers = config.readers(STREAMS)
        mappings = {topic_id: [name for name in ids if ids[name] == topic_id] for topic_id in ids.values()}
        self._driver.read_from(tuple(inputs.InputTopic.of(config, *each) for each in mappings.items()))
        self._driver.tick()

    def _cached_policy(self, experiment: str) -> Policy | None:
        """As on the policies topic, a policy keeps its version until its experiment changes."""
        self._drop_changed()
        if experiment not in self._policies and (policy := self._driver.policy(experiment)):
            self._policies[experiment] = policy
        return self._policies.get(experiment)

    def _drop_changed(self) -> None:
        for name in chain(*self._driver.learner.take_outdated()):
            self._policies.pop(name, None)
