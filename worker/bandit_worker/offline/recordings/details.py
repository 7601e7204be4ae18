"""Reads the fields of valid impressions that the live worker has no use for."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Bools, Ints, Table
from bandit_worker.columns.tokens import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NULL,
    OBJECT,
    TEXT,
    UNKNOWN,
    owners_of,
    texts_of,
)
from bandit_worker.config import Config
from bandit_worker.config.mapping import EventMapping
from bandit_worker.config.paths import ITEM, Keys, Path, parse_path
from bandit_worker.core.feature_values import as_category, as_number, feature_field
from bandit_worker.messages.events import ID_PART_SEPARATOR, as_name
from bandit_worker.offline.recordings.series import as_text, json_text
from bandit_worker.pipeline.ingest.connect import decimal_or_same, may_have_schema
from bandit_worker.pipeline.ingest.document import Selection
from bandit_worker.pipeline.ingest.event_decoder import Chunk
from bandit_worker.pipeline.ingest.mapper import Events, Mapper
from bandit_worker.pipeline.ingest.numbers import read_numbers
from bandit_worker.pipeline.ingest.queries import Place, Queries, Value, take
from bandit_worker.pipeline.ingest.validate import search

SAMPLE_WEIGHT = "sample_weight"
"""How many impressions one stands for, in a log that was sampled."""

_encode = msgspec.json.Encoder(enc_hook=str).encode


def feature_column(name: str) -> str:
    return feature_field(name)


def watched_column(metric: str) -> str:
    return f"watch.{metric}"


def _texts(queries: Queries, tokens: Table) -> tuple[pl.Series, Bools]:
    """As `as_category` spells them, and which are left for it to spell."""
    texts, kinds = pl.Series([], dtype=pl.String).clear(len(tokens)), tokens["kind"]
    for kind, dtype in ((TEXT, None), (INTEGER, np.int64), (FLOAT, np.float64), (BOOLEAN, np.bool_)):
        if len(rows := np.flatnonzero(kinds == kind)):
            if kind == TEXT:
                found = pl.Series(texts_of(tokens.take(rows), queries.text).tolist(), dtype=pl.Binary)
            else:
                values = tokens["value"][rows]
                found = pl.Series(values.view(dtype) if kind == FLOAT else values.astype(dtype))
            texts = as_text(found) if len(rows) == len(tokens) else texts.scatter(rows, as_text(found))
    return texts, ~np.isin(kinds, (NULL, TEXT, INTEGER, FLOAT, BOOLEAN))


class _Impressions:
    """The valid ones of a chunk. Each method gives a column of what a path finds in them."""

    def __init__(self, mapping: EventMapping, chunk: Chunk, events: Events, kept: Ints) -> None:
        self._mapping, self._chunk, self._events, self._kept = mapping, chunk, events, kept
        self._queries = chunk.queries

    def numbers(self, path: Path) -> pl.Series:
        tokens = self._queries.tokens(self._evaluate(path))
        if TEXT in tokens["kind"]:
            read_numbers(tokens, self._queries.text, may_have_schema(path))
        kinds, values = tokens["kind"], tokens["value"]
        numbers = np.where(kinds == FLOAT, values.view(np.float64), np.where(kinds == NULL, np.nan, values))
        others = np.flatnonzero(~np.isin(kinds, (NULL, INTEGER, FLOAT, BOOLEAN)))
        numbers[others] = [
            as_number(decimal_or_same(root, path, search(path, root))) for root in self._roots(others)
        ]
        return pl.Series(np.where(np.isfinite(numbers), numbers, np.nan), nan_to_null=True)

    def positive_numbers(self, path: Path) -> pl.Series:
        return self._unless_unset(self.numbers(path), 0)

    def integers(self, path: Path) -> pl.Series:
        """Exact, where a float would round a large one."""
        tokens = self._queries.tokens(self._evaluate(path))
        absent = np.flatnonzero(tokens["kind"] != INTEGER)
        if len(absent) == np.count_nonzero(tokens["kind"] == NULL):
            values = pl.Series(tokens["value"].copy())
            return values.scatter(absent, None) if len(absent) else values
        exact = self.texts(path).cast(pl.Int64, strict=False)
        return exact.fill_null(self.numbers(path).cast(pl.Int64, strict=False))

    def texts(self, path: Path) -> pl.Series:
        texts, is_left = _texts(self._queries, self._queries.tokens(self._evaluate(path)))
        return self._completed(texts, is_left, path, as_category)

    def filled_texts(self, path: Path) -> pl.Series:
        return self._unless_unset(self.texts(path), "")

    def categories(self, path: Path) -> pl.Series:
        return self.texts(path).cast(pl.Categorical)

    def names(self, path: Path) -> pl.Series:
        """A list of them, as JSON."""
        heads, elements = self._queries.lists(self._evaluate(path))
        names, is_odd = _texts(self._queries, self._queries.tokens(elements))
        owners, is_left = owners_of(heads), heads["kind"] == UNKNOWN
        is_left[owners[is_odd]] = True
        texts = names.clear(len(heads))
        if LIST in heads["kind"]:
            lists = pl.DataFrame({"row": owners, "name": names}).set_sorted("row").group_by("row").agg("name")
            texts.scatter(np.flatnonzero(heads["kind"] == LIST), "[]")
            texts.scatter(lists["row"], lists.select(json_text(pl.col("name"))).to_series())
        texts = self._completed(
            texts, is_left, path, lambda found: _encode(list(map(as_name, found))).decode()
        )
        return self._unless_unset(texts, "[]").cast(pl.Categorical)

    def objects(self, path: Path) -> pl.Series:
        """As JSON. No token holds an object, so the records that have one are read again."""
        kinds = self._queries.tokens(self._evaluate(path))["kind"]
        texts, is_left = pl.Series([], dtype=pl.String).clear(len(kinds)), kinds != NULL
        if path.keys and path.keys[0] != ITEM and len(rows := np.flatnonzero(kinds == OBJECT)):
            values = self._queries.records.values.take(self._events.records[self._kept[rows]])
            with suppress(ValueError, msgspec.DecodeError, RecursionError):  # unless they are plain JSON
                found = pl.Series(_json_at(path.keys)(values), dtype=pl.Binary).cast(pl.String)
                texts, is_left[rows] = found if len(rows) == len(kinds) else texts.scatter(rows, found), False
        return self._completed(texts, is_left, path, lambda found: _encode(found).decode())

    def _evaluate(self, path: Path) -> Value:
        return take(self._queries.evaluate(path.tree, Place((), self._events.records)), self._kept)

    def _unless_unset(self, column: pl.Series, zero: object) -> pl.Series:
        """`zero` is what Protobuf gives for a field that was left out."""
        if (omits_zeros := self._queries.omits_zeros) is None:
            return column
        is_unset = column.eq_missing(zero) & pl.Series(omits_zeros[self._events.records[self._kept]])
        return column.scatter(is_unset.arg_true(), None)

    def _roots(self, rows: Ints) -> Iterable[dict[str, Any]]:
        events = self._kept[rows]
        records, items = self._events.records[events].tolist(), self._events.items[events].tolist()
        for record, item in zip(records, items, strict=True):
            yield self._chunk.parsed(record).with_item(self._mapping, item)

    def _completed(
        self, texts: pl.Series, is_left: Bools, path: Path, spell: Callable[[Any], str | None]
    ) -> pl.Series:
        if not len(rows := np.flatnonzero(is_left)):
            return texts
        found = (search(path, root) for root in self._roots(rows))
        spelled = [None if each is None else spell(each) for each in found]
        return texts.scatter(rows, pl.Series(spelled, dtype=pl.String))


@cache
def _json_at(keys: Keys) -> Callable[[Iterable[bytes]], list[bytes]]:
    """For JSON records that are known to have a value there. The slow path takes far longer."""
    kind: Any = Any
    for key in reversed(keys):
        kind = msgspec.defstruct("Parent", [("child", kind)], rename={"child": key}, gc=False)
    decode, descend = msgspec.json.Decoder(kind).decode, attrgetter(".".join(["child"] * len(keys)))
    return lambda records: list(map(_encode, map(descend, map(decode, records))))


class DetailReader:
    """Watches a decoder, so that a record is read once for both."""

    def __init__(self, config: Config, features: Mapping[str, bool], in_full: bool) -> None:
        """`features` says which are numbers. With `in_full`, also the ids, version and whole objects."""
        self.mapping = config.mappings["impressions"]
        paths, feature_paths = self.mapping.paths, self.mapping.feature_paths(features)
        self._columns: dict[str, tuple[tuple[Path, ...], Callable[[_Impressions, Path], pl.Series]]] = {
            "propensity": (paths["propensity"], _Impressions.positive_numbers),
            SAMPLE_WEIGHT: ((parse_path(SAMPLE_WEIGHT),), _Impressions.positive_numbers),
            "eligible": (paths["eligible"], _Impressions.names),
            "eligible_sketch": (paths["eligible_sketch"], _Impressions.filled_texts),
        }
        for name, is_number in features.items():
            parts = (feature_paths[name],) if name in feature_paths else ()
            read = _Impressions.numbers if is_number else _Impressions.categories
            self._columns[feature_column(name)] = (parts, read)
        if in_full:
            self._columns |= {
                "impression_id": (paths["impression_id"], _Impressions.texts),
                "unit_id": (paths["unit_id"], _Impressions.texts),
                "policy_version": (paths["policy_version"], _Impressions.integers),
                "context": (paths["context"], _Impressions.objects),
                "arm_features": (paths["arm_features"], _Impressions.objects),
            }
        self._frames: list[pl.DataFrame] = []
        self._empty = self._plan(Selection())

    def select(self, selection: Selection) -> None:
        self._plan(selection)

    def read(self, chunk: Chunk, events: Events, kept: Ints) -> None:
        if len(kept):
            self._frames.append(self._frame(_Impressions(self.mapping, chunk, events, kept)))

    def take(self) -> pl.DataFrame:
        """One row for each impression that was decoded since the last call."""
        frames, self._frames = self._frames, []
        return pl.concat(frames or [self._empty])

    def _plan(self, selection: Selection) -> pl.DataFrame:
        chunk = Chunk.planning(selection)
        events = Mapper(self.mapping, {}, selection).find(chunk.queries)
        return self._frame(_Impressions(self.mapping, chunk, events, events.records))

    def _frame(self, impressions: _Impressions) -> pl.DataFrame:
        columns = []
        for name, (parts, read) in self._columns.items():
            first, *others = (read(impressions, path) for path in parts or [parse_path("`null`")])
            for part in others:
                first = first + ID_PART_SEPARATOR + part
            columns.append(first.alias(name))
        return pl.DataFrame(columns)
