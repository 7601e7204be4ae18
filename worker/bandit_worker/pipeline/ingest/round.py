"""The rows that will travel together: one shuffle message for every shard."""

from collections.abc import Iterator
from itertools import islice

import msgspec
import numpy as np

from bandit_worker.columns.grouping import Splitter
from bandit_worker.columns.kernel import Floats, Ints, Table, stack
from bandit_worker.columns.numbering import Numbering, distinct
from bandit_worker.pipeline.formats.categories import Spellings, spellings_in
from bandit_worker.pipeline.formats.inputs import InputTopic
from bandit_worker.pipeline.formats.shuffle import (
    CLICK_ROW,
    IMPRESSION_ROW,
    INVALID_ROW,
    ArmNames,
    EarlyImpression,
    HeldLetter,
    Origin,
    Rules,
    Shuffle,
    letters_of,
)
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.pipeline.ingest.routes import one_row_for_each_route, with_copies_for_units

# A bound on one row in a message, and on what an arm or a category takes besides its text.
_ROW_BYTES = 72
_NAME_OVERHEAD_BYTES = 16


def most_bytes_for_row(context_width: int) -> int:
    """In the evidence, a context comes with its impression and again with its clicks."""
    return _ROW_BYTES + 16 * context_width


class Round:
    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._impressions, self._clicks, self._invalid = (
            Splitter(row, "id_high", shards) for row in (IMPRESSION_ROW, CLICK_ROW, INVALID_ROW)
        )
        self._contexts: list[tuple[Ints, Floats]] = []
        self._arms, self._names = Numbering(), list[tuple[str, str]]()
        self._categories: Spellings = {}
        self._held: dict[Origin, HeldLetter] = {}
        self._early: list[list[EarlyImpression]] = [[] for _ in range(shards)]
        self._text_bytes = 0
        self.memory_bytes = 0

    def add(self, rows: Rows) -> None:
        self._clicks.add(one_row_for_each_route(rows.clicks))
        self._invalid.add(rows.invalid)
        self._held |= {each.origin: each for each in rows.held_letters}
        self._text_bytes += sum(map(len, map(msgspec.msgpack.encode, rows.held_letters)))
        for each in with_copies_for_units(rows.early):
            self._early[each.get("id_high") % self._shards].append(each)
            self._text_bytes += len(msgspec.msgpack.encode(each))
        self.memory_bytes += sum(
            each.nbytes for each in (rows.impressions, rows.contexts, rows.clicks, rows.invalid)
        )
        if len(rows.impressions):
            self._impressions.add(rows.impressions)
            self._contexts.append((rows.impressions["id_high"], rows.contexts))
            self._arms.number(rows.impressions["arm"])
            new_names = list(map(rows.names.__getitem__, self._arms.keys[len(self._names) :].tolist()))
            self._names += new_names
            self._text_bytes += len(msgspec.msgpack.encode(new_names)) + _NAME_OVERHEAD_BYTES * len(new_names)
            self._add_categories(rows.categories)

    def _add_categories(self, categories: Spellings) -> None:
        known = len(self._categories)
        self._categories |= categories
        if new := list(islice(reversed(self._categories.values()), len(self._categories) - known)):
            self._text_bytes += len(msgspec.msgpack.encode(new)) + _NAME_OVERHEAD_BYTES * len(new)

    def most_message_bytes(self, context_width: int) -> int:
        """That one shard's message, or the evidence from it, can hold."""
        rows = self._impressions.counts + self._clicks.counts + self._invalid.counts
        return int(rows.max()) * most_bytes_for_row(context_width) + self._text_bytes

    def messages(
        self,
        topics: tuple[InputTopic, ...],
        lateness: int,
        outage: int,
        parts: Table,
        last_clicks: Table,
        rules: Rules | None,
    ) -> Iterator[Shuffle]:
        names = ArmNames(self._arms.keys, msgspec.msgpack.encode(self._names))
        tables = (
            self._impressions.parts(),
            self._split_contexts(),
            self._clicks.parts(),
            self._invalid.parts(),
        )
        for impressions, contexts, clicks, invalid, early in zip(*tables, self._early, strict=True):
            yield Shuffle(
                *(lateness, outage, parts, impressions, contexts, clicks, invalid),
                names=names if len(impressions) >= len(self._names) else self._names_of(impressions),
                held_letters=letters_of(clicks, self._held),
                topics=topics,
                last_clicks=last_clicks,
                early=early,
                rules=rules,
                categories=spellings_in(contexts, self._categories) if self._shards > 1 else self._categories,
            )

    def _names_of(self, impressions: Table) -> ArmNames:
        """Of a catalogue's arms, a shard has only some."""
        keys, _ = distinct(impressions["arm"])
        names = list(map(self._names.__getitem__, self._arms.number(keys).tolist()))
        return ArmNames(keys, msgspec.msgpack.encode(names))

    def _split_contexts(self) -> list[Floats]:
        if not any(each.size for _, each in self._contexts):
            return [np.empty((count, 0)) for count in self._impressions.counts]
        id_highs, pieces = zip(*self._contexts, strict=True)
        homes, contexts = np.concatenate(id_highs) % self._shards, stack(list(pieces))
        return [contexts.compress(homes == shard, axis=0) for shard in range(self._shards)]
