"""A sample as the worker would decode it, with the way back from a row to its record."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Table
from bandit_worker.config import Config
from bandit_worker.config.paths import ITEM
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.schemas import FindSchemas, no_registry
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import STREAMS, Click, Impression
from bandit_worker.pipeline.formats.inputs import input_id_of, topic_id_of, topic_ids
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.records import Records, Rows
from bandit_worker.pipeline.ingest.validate import ParsedRecord
from bandit_worker.worker.checkup.join import JoinedSample
from bandit_worker.worker.checkup.rejections import Rejections
from bandit_worker.worker.checkup.sample import Sample

Root = dict[str, Any]
"""A record as paths see it."""


def events_of(mapping: str) -> str:
    return mapping if mapping in STREAMS else f"events of the source {mapping}"


class Reading(NamedTuple):
    """What one mapping makes of its topic."""

    valid: Table
    invalid_count: int
    rejections: Rejections


class SampledEvent(NamedTuple):
    root: Root
    event: Impression | Click
    record_bytes: int


class DecodedSample:
    def __init__(
        self, config: Config, sample: Sample, now: int, find_schemas: FindSchemas = no_registry
    ) -> None:
        self.config, self.sample, self._now = config, sample, now
        self._decoder, self._topic_ids = Decoder(config, find_schemas=find_schemas), topic_ids(config)

    @cached_property
    def rows(self) -> Rows:
        return Rows.merge([rows for rows, _ in self._topics.values()])

    @cached_property
    def arms(self) -> dict[str, dict[int, str]]:
        """For each experiment, its arms by key, in order of name."""
        arms = defaultdict[str, dict[int, str]](dict)
        for key, (experiment, arm) in sorted(self.rows.names.items(), key=lambda each: each[1]):
            arms[experiment][key] = arm
        return arms

    @cached_property
    def joined(self) -> JoinedSample | None:
        has_both = len(self.rows.impressions) and len(self.rows.clicks)
        return JoinedSample(self.config, self.rows, self.arms) if has_both else None

    @cached_property
    def readings(self) -> dict[str, Reading]:
        return {name: self._read(name) for name in self.config.mappings}

    def _read(self, name: str) -> Reading:
        mapping = self.config.mappings[name]
        rows, rejections = self._topics[mapping.topic]
        neighbours = self.config.mappings_on(mapping.topic)
        # Rows do not say which of a topic's mappings of rewards they came from.
        if name != "impressions" and len(set(neighbours) - {"impressions"}) > 1:
            streams = tuple(each for each in neighbours if each in STREAMS)
            rows, rejections = self._decode(mapping.topic, streams if name == "clicks" else (name,))
        unused = rows.invalid[rows.invalid["stream"] == STREAMS.index(mapping.stream)]
        valid = rows.impressions if name == "impressions" else rows.clicks
        return Reading(valid, int(np.sum(unused["is_skipped"] == 0)), rejections[mapping.stream])

    def record_count(self, topic: str) -> int:
        return sum(len(records) for _, records in self._chunks(topic))

    def skipped_count(self, topic: str) -> int:
        """Of the records that hold no event."""
        rows, _ = self._topics[topic]
        return int(np.count_nonzero(rows.invalid["is_skipped"])) - len(rows.unseen)

    def roots(self, topic: str, most: int, most_bytes: int) -> Iterator[tuple[ParsedRecord, int]]:
        """About that many of the newest records, from all partitions alike, each with its own time."""
        chunks = [records for _, records in self._chunks(topic)]
        if not chunks:
            return
        times = np.concatenate([each.times for each in chunks])
        sizes = np.concatenate([each.values.sizes for each in chunks]).clip(0)
        newest = np.argsort(times, kind="stable")[::-1][:most]
        is_taken = np.zeros(len(times), np.bool_)
        is_taken[newest[: sizes[newest].cumsum().searchsorted(most_bytes) + 1]] = True
        ends = np.cumsum(list(map(len, chunks)))
        for records, which in zip(chunks, np.split(is_taken, ends), strict=False):
            if len(taken := records.take(np.flatnonzero(which))):
                yield from zip(self._parsed(taken, topic), taken.times.tolist(), strict=True)

    def rejected(self, letter: DeadLetter) -> Root | None:
        """None if it cannot be read at all."""
        input_id = input_id_of(self._topic_ids[letter.topic], letter.partition)
        with suppress(InvalidRecordError):
            return self._parsed(self._record(input_id, letter.offset), letter.topic)[0].whole()
        return None

    def event(self, name: str, at: int) -> SampledEvent:
        """Of one of that mapping's valid rows, among which those of one record are in order."""
        mapping, rows = self.config.mappings[name], self.readings[name].valid
        input_id, offset = rows[["input_id", "offset"]][at].tolist()
        earlier = 0
        while earlier < at and rows[["input_id", "offset"]][at - earlier - 1].tolist() == (input_id, offset):
            earlier += 1
        records = self._record(input_id, offset)
        (parsed,) = self._parsed(records, mapping.topic)
        features = mapping.feature_paths(self.config.model_features)

        def valid_events() -> Iterator[SampledEvent]:
            for index, item in enumerate(parsed.items(mapping)):
                with suppress(InvalidRecordError):
                    event = parsed.event(mapping, features, index)
                    if isinstance(event, Click) or event.seen is not False:
                        yield SampledEvent(parsed.root | {ITEM: item}, event, int(records.values.sizes[0]))

        return list(islice(valid_events(), earlier + 1))[-1]

    @cached_property
    def _topics(self) -> dict[str, tuple[Rows, dict[str, Rejections]]]:
        return {topic: self._decode(topic, self.config.mappings_on(topic)) for topic in self._topic_ids}

    def _chunks(self, topic: str) -> Iterator[tuple[int, Records]]:
        for input_id, partition in self.sample.items():
            if topic_id_of(input_id) == self._topic_ids[topic]:
                yield from ((input_id, records) for records in partition.chunks)

    def _decode(self, topic: str, names: tuple[str, ...]) -> tuple[Rows, dict[str, Rejections]]:
        pieces, rejections = [Rows()], dict[str, Rejections]({stream: Rejections() for stream in STREAMS})
        for input_id, records in self._chunks(topic):
            rows, letters = self._decoder.decode(names, input_id, records, self._now)
            pieces.append(rows)
            for letter in letters:
                rejections[letter.stream].add(letter)
        return Rows.merge(pieces), rejections

    def _record(self, input_id: int, offset: int) -> Records:
        records = next(each for each in self.sample[input_id].chunks if each.offsets[-1] >= offset)
        return records.take(records.offsets.searchsorted([offset]))

    def _parsed(self, records: Records, topic: str) -> list[ParsedRecord]:
        payloads = self._decoder.payloads(self.config.mappings_on(topic)[0], records)
        return [ParsedRecord(records, at, payloads.parse) for at in range(len(records))]
