"""One mapping's events become rows: on the fast path where it can, and else on the slow one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from pydantic_core import to_json

from bandit_worker.columns.kernel import Bools, Ints, Table
from bandit_worker.columns.numbering import Numbering
from bandit_worker.columns.slices import Slices
from bandit_worker.config import Config
from bandit_worker.config.fields import ClickFields, ImpressionFields
from bandit_worker.config.mapping import EventMapping
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.feature_values import FEATURE_HOLDERS
from bandit_worker.core.limits import CONFIG_WAIT, MAX_ARMS_IN_ALL
from bandit_worker.core.units import from_datetime, to_datetime
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import STREAMS, Click, Impression, Stream
from bandit_worker.pipeline.formats.shuffle import INVALID_ROW, EarlyImpression, HeldLetter
from bandit_worker.pipeline.ingest import extract
from bandit_worker.pipeline.ingest.codecs.json import JsonCodec
from bandit_worker.pipeline.ingest.document import Selection
from bandit_worker.pipeline.ingest.experiments import Experiments
from bandit_worker.pipeline.ingest.extract import Extracted, Extractor
from bandit_worker.pipeline.ingest.features import plain_features
from bandit_worker.pipeline.ingest.headers import decode_headers
from bandit_worker.pipeline.ingest.mapper import Events, Mapper
from bandit_worker.pipeline.ingest.queries import Queries
from bandit_worker.pipeline.ingest.records import Records, Rows
from bandit_worker.pipeline.ingest.validate import ParsedRecord

Decoded = tuple[Rows, list[DeadLetter]]


class Chunk(NamedTuple):
    """Some records of one partition, read once for all the mappings of their topic."""

    input_id: int
    queries: Queries
    parsed: Callable[[int], ParsedRecord]
    now: int
    is_claimed: Bools
    """Whether any mapping so far has found an event in each record."""

    @classmethod
    def planning(cls, selection: Selection) -> Self:
        """With no records, so that what is asked of it is only selected."""
        nothing: Callable[[int], Any] = [].__getitem__
        return cls(0, Queries.planning(selection), nothing, 0, np.empty(0, np.bool_))


class Observer(Protocol):
    """Reads more of each valid impression than its row holds."""

    def select(self, selection: Selection) -> None: ...

    def read(self, chunk: Chunk, events: Events, kept: Ints) -> None: ...


def rejected(
    stream: Stream, input_id: int, records: Records, reasons: Mapping[int, str], id_highs: Ints
) -> Decoded:
    """A record gets one dead letter, however many of its events are invalid."""
    invalid = np.zeros(len(reasons), INVALID_ROW)
    invalid["id_high"], invalid["offset"] = id_highs, records.offsets[list(reasons)]
    invalid["input_id"], invalid["stream"] = input_id, STREAMS.index(stream)
    firsts = {records.offsets.item(index): index for index in sorted(reasons, reverse=True)}
    letters = [_dead_letter(stream, records, index, reasons[index]) for index in reversed(firsts.values())]
    return Rows(invalid=invalid), letters


def _dead_letter(stream: Stream, records: Records, index: int, reason: str) -> DeadLetter:
    origin = (records.topic, records.partition, int(records.offsets[index]))
    headers = decode_headers(records.headers_at(index))
    return DeadLetter.of(stream, origin, records.key_at(index), records.values[index], reason, headers)


def _held(input_id: int, records: Records, reward_path: str = "reward") -> list[HeldLetter]:
    keys = repeat(None) if records.keys is None else map(records.key_at, range(len(records)))
    return [
        HeldLetter(
            input_id, offset, bytes(value), key, records.topic, records.partition, reward_path, headers
        )
        for offset, value, key, headers in zip(
            records.offsets.tolist(), records.values, keys, records.headers or repeat(b""), strict=False
        )
    ]


def _plain_json(event: Impression | Click, config: Config) -> bytes:
    """A valid event, spelled so that the fast path takes it."""
    fields = event.model_dump(exclude={"timestamp", *FEATURE_HOLDERS})
    if event.timestamp is not None:
        fields["timestamp"] = to_datetime(min(from_datetime(event.timestamp), 10**17))
    if (
        isinstance(event, Impression)
        and (event.context or event.arm_features)
        and (settings := config.settings_of(event.experiment or config.untagged_experiment or ""))
    ):
        fields["context"] = plain_features(event.context or {}, settings.used_features)
        fields["arm_features"] = plain_features(event.arm_features or {}, settings.used_arm_features)
    return to_json(fields)


class EventDecoder:
    def __init__(
        self,
        config: Config,
        mapping: EventMapping,
        selection: Selection,
        experiments: Experiments,
        is_live: bool,
        observer: Observer | None,
    ) -> None:
        self._observer = observer if mapping.stream == "impressions" else None
        if self._observer:
            self._observer.select(selection)
        self._config, self._mapping, self._is_live = config, mapping, is_live
        self._features = mapping.feature_paths(
            config.declared_features if observer else config.model_features
        )
        self._numbers = config.number_features
        self._mapper = Mapper(mapping, self._features, selection, self._numbers)
        self._extractor = Extractor(mapping, self._mapper.leaves, experiments)
        # What the slow path accepts is spelled plainly and read again, so rows are made in one place.
        plain = EventMapping.of(ImpressionFields() if mapping.stream == "impressions" else ClickFields(), "")
        self._plain_selection = Selection()
        self._plain_mapper = Mapper(plain, plain.feature_paths(self._features), self._plain_selection)
        self._plain_codec = JsonCodec(self._plain_selection)
        self._plain_extractor = Extractor(mapping, self._plain_mapper.leaves, experiments)
        self._forget_arms()

    def decode(self, chunk: Chunk) -> Decoded:
        if len(self._names) > MAX_ARMS_IN_ALL:
            self._forget_arms()
        mapping, input_id, records = self._mapping, chunk.input_id, chunk.queries.records
        events = self._mapper.find(chunk.queries, lambda index: self._count_slowly(chunk, index))
        chunk.is_claimed[events.records] = True
        if mapping.where or mapping.each:
            records = records.take(events.records)
        table, statuses, contexts, _, categories = fast = self._extract(
            self._extractor, chunk, records, events
        )
        rows, letters = Rows(), list[DeadLetter]()
        if statuses.any():
            reasons = self._take_slow_path(chunk, records, events, fast)
            is_unseen = statuses == extract.UNSEEN
            for index in np.flatnonzero((statuses > extract.DEFERRED) & ~is_unseen).tolist():
                reasons[index] = extract.REASONS[statuses[index]]
            is_recent = table["time"] > chunk.now - CONFIG_WAIT
            is_early = (statuses == extract.UNKNOWN_EXPERIMENT) & is_recent & self._is_live
            early = self._early(chunk, records, events, table, np.flatnonzero(is_early))
            reasons = {index: reason for index, reason in reasons.items() if not is_early[index]}
            # The clock or the config may judge a record differently when it is read again. It must go
            # to the same shard either way, or it could be counted in two.
            id_highs = table["id_high"][list(reasons)]
            rows, letters = rejected(mapping.stream, input_id, records, reasons, id_highs)
            if is_unseen.any():
                rows.skip_unseen(table.compress(is_unseen))
            rows.early, kept = early, np.flatnonzero(statuses == extract.VALID)
            table, contexts, records = table.take(kept), contexts.take(kept, axis=0), records.take(kept)
        if self._observer:
            self._observer.read(chunk, events, np.flatnonzero(statuses == extract.VALID))
        if mapping.stream == "impressions":
            rows.impressions, rows.contexts, rows.names = table, contexts, self._names
            rows.categories = categories
        else:
            rows.clicks, rows.held_letters = table, self._hold(input_id, records, table)
        return rows, letters

    def _count_slowly(self, chunk: Chunk, index: int) -> int:
        """A record that cannot be read is one invalid event, of the first mapping that may want it."""
        with suppress(InvalidRecordError):
            return len(chunk.parsed(index).items(self._mapping))
        return int(not chunk.is_claimed[index])

    def _event(self, chunk: Chunk, events: Events, index: int) -> Impression | Click:
        record = chunk.parsed(events.records.item(index))
        return record.event(self._mapping, self._features, events.items.item(index), self._numbers)

    def _early(
        self, chunk: Chunk, records: Records, events: Events, table: Table, indexes: Ints
    ) -> list[EarlyImpression]:
        early, lettered = [], set()
        for index, letter in zip(indexes.tolist(), _held(chunk.input_id, records.take(indexes)), strict=True):
            event, row = self._event(chunk, events, index), list(table[index].tolist())
            assert isinstance(event, Impression)
            is_first = (key := (letter.offset, event.experiment)) not in lettered
            lettered.add(key)
            early.append(
                EarlyImpression(event.experiment or "", event.arm, row, letter if is_first else None)
            )
        return early

    def _hold(self, input_id: int, records: Records, clicks: Table) -> list[HeldLetter]:
        refusable = np.flatnonzero(clicks["refused_by"])
        if self._is_live:  # the click's own row is all that it takes to read the record again
            refusable = refusable[clicks["unit"][refusable] == 0]
        if not len(refusable):
            return []
        refusable = refusable[np.diff(clicks["offset"][refusable], prepend=-1) != 0]
        return _held(input_id, records.take(refusable), self._mapping.reward_path)

    def _take_slow_path(
        self, chunk: Chunk, records: Records, events: Events, fast: Extracted
    ) -> dict[int, str]:
        """Fill in the deferred rows that pydantic accepts, and return why it refused the others."""
        reasons, respelled = {}, {}
        for index in np.flatnonzero(fast.statuses == extract.DEFERRED).tolist():
            try:
                respelled[index] = _plain_json(self._event(chunk, events, index), self._config)
            except InvalidRecordError as error:
                reasons[index] = str(error)
        if respelled:
            indexes = np.array(list(respelled))
            plain = replace(records.take(indexes), values=Slices.of(list(respelled.values())))
            queries = Queries(self._plain_selection, self._plain_codec.read(plain), plain)
            slow = self._extract(self._plain_extractor, chunk, plain, self._plain_mapper.find(queries))
            for whole, part in zip(fast[:-1], slow[:-1], strict=True):
                whole[indexes] = part
            fast.categories.update(slow.categories)
        return reasons

    def _extract(self, extractor: Extractor, chunk: Chunk, records: Records, events: Events) -> Extracted:
        """Also notes the names of the arms that are new."""
        extracted, known = extractor.extract(chunk.input_id, records, events, chunk.now), len(self._arms)
        numbers = self._arms.number(extracted.arms)
        if len(self._arms) > known:
            examples, new = np.empty(len(self._arms) - known, np.int64), np.flatnonzero(numbers >= known)
            examples[numbers[new] - known] = new
            names = extractor.names(events.tokens.take(examples, axis=0), events.text)
            self._names.update(zip(self._arms.keys[known:].tolist(), names, strict=True))
        return extracted

    def _forget_arms(self) -> None:
        self._arms, self._names = Numbering(), dict[int, tuple[str, str]]()
        self._arms.number(np.zeros(1, np.int64))  # which stands for no arm
