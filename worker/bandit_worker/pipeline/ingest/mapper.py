"""The fast path's middle: finds a mapping's events in a document, and the tokens of their fields."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Bytes, Ints, Table
from bandit_worker.columns.tokens import (
    INTEGER,
    LIST,
    NULL,
    TEXT,
    UNKNOWN,
    copy_tokens,
    make_tokens,
    owners_of,
)
from bandit_worker.config.mapping import EventMapping
from bandit_worker.config.paths import VIRTUAL_FIELDS, Path, parse_path
from bandit_worker.core.feature_values import FEATURE_HOLDERS, feature_field, holder_of
from bandit_worker.core.limits import MAX_ITEMS
from bandit_worker.messages.events import EVENT_MODELS, JsonSchema, Stream
from bandit_worker.pipeline.ingest.connect import may_have_schema
from bandit_worker.pipeline.ingest.constraints import Constraints
from bandit_worker.pipeline.ingest.document import Selection, is_selectable
from bandit_worker.pipeline.ingest.lists import beside
from bandit_worker.pipeline.ingest.numbers import read_numbers
from bandit_worker.pipeline.ingest.operators import FALSE, TRUE, UNDECIDED, choose, unknown_where
from bandit_worker.pipeline.ingest.queries import Place, Queries, take
from bandit_worker.pipeline.ingest.sketches import malformed_sketches
from bandit_worker.pipeline.ingest.times import DECLINED, INSTANT, is_plain, read_time_lists, read_times
from bandit_worker.pipeline.ingest.unset import UNSET_RULE, takes_zero, with_unset_replaced

NUMBER_FIELDS = ("position", "propensity", "policy_version", "reward")
_NUMBER_FEATURE = {"anyOf": [{"type": "number"}, {"type": "boolean"}]}


class Events(NamedTuple):
    """One row for each event, in the order of the records."""

    records: Ints
    items: Ints
    """Its place in the record's list, from 0."""
    tokens: Table
    """[event, leaf] The last leaf is always null, and stands for the fields that are not read."""
    text: Bytes
    is_deferred: Bools
    """To the slow path, since its tokens may not be valid."""
    eligible: tuple[Table, Table] | None = None
    """Each event's list of eligible arms, and the elements of them all."""


@cache
def _field_schemas(stream: Stream) -> dict[str, JsonSchema]:
    schemas: dict[str, JsonSchema] = EVENT_MODELS[stream].model_json_schema()["properties"]
    return schemas


def read_paths(mapping: EventMapping, features: Mapping[str, Path]) -> dict[str, tuple[Path, ...]]:
    """The fields that the worker looks at. One that holds features matters only if some are read from it."""
    unread = {*FEATURE_HOLDERS} - {
        holder_of(each)[0] for each in features.keys() - mapping.own_features.keys()
    }
    return {field: paths for field, paths in mapping.paths.items() if field not in unread}


class Mapper:
    def __init__(
        self,
        mapping: EventMapping,
        features: Mapping[str, Path],
        selection: Selection,
        numbers: Collection[str] = (),
    ) -> None:
        """Adds what it needs to the selection. `numbers` are the features that are only ever numbers."""
        self._mapping, schemas = mapping, dict(_field_schemas(mapping.stream))
        paths = read_paths(mapping, features)
        for name, path in features.items():
            paths[feature_field(name)] = (path,)
            scalar = schemas["context"]["anyOf"][0]["additionalProperties"]
            schemas[feature_field(name)] = _NUMBER_FEATURE if name in numbers else scalar
        if mapping.each and "position" in paths:
            paths["position"] = paths["position"] or (parse_path("`null`"),)
        numeric = [each for each in (*NUMBER_FIELDS, *map(feature_field, numbers)) if paths.get(each)]
        # A token is respelled where it is, so no other field may have the same one.
        uses = Counter(path.keys for parts in paths.values() for path in parts)
        self._shared = {
            field for field in (*numeric, "timestamp") for path in paths[field] if uses[path.keys] > 1
        }
        # A plain path is a column of the records' own table. The others are computed, and go before those.
        self._computed = [
            (field, path)
            for field, parts in paths.items()
            for path in parts
            if not self._is_column(field, path)
        ]
        self.leaves = {
            field: [
                len(self._computed) + selection.column(path.keys)
                if self._is_column(field, path)
                else self._computed.index((field, path))
                for path in parts
            ]
            for field, parts in paths.items()
        }
        """The leaves of each field: none, one, or the parts of a composite id."""
        self._numbers = {self.leaves[field][0]: may_have_schema(paths[field][0]) for field in numeric}
        absent = {"type": "null"}  # a required field that is absent is found later
        self._constraints = Constraints(
            (leaf, {"anyOf": [schemas[field], absent]})
            for field, leaves in self.leaves.items()
            for leaf in leaves
        )
        self._arm_names = Constraints([(0, _field_schemas("impressions")["arm"])])
        self._unset = np.array(list(self._unset_rules()), UNSET_RULE)
        self.find(Queries.planning(selection))

    def find(self, queries: Queries, count_slowly: Callable[[int], int] = int) -> Events:
        """`count_slowly` tells how many events a record has, where that is undecided here."""
        mapping, table, queries.item = self._mapping, queries.tables[()], None
        records = np.arange(len(table))
        items, is_deferred = np.zeros_like(records), queries.records.values.sizes <= 0
        if mapping.where or mapping.each:
            records, items, is_undecided = self._select(queries, count_slowly)
            is_deferred = is_undecided | is_deferred.take(records)
        root = Place((), records)
        if mapping.where or mapping.each or self._computed:
            columns = [self._compute(queries, root, items, *each) for each in self._computed]
            table = beside(columns, table, records)
        if queries.omits_zeros is not None:
            table = with_unset_replaced(table, queries.omits_zeros.take(records), self._unset)
        is_violated = self._constraints.violated(table, queries.text)
        if is_violated.any() and (has_texts := [at for at in self._numbers if TEXT in table["kind"][:, at]]):
            table = copy_tokens(table)  # other mappings read the same one
            for leaf in has_texts:
                read_numbers(table[:, leaf], queries.text, self._numbers[leaf])
            is_violated = self._constraints.violated(table, queries.text)
        is_deferred |= is_violated
        for path, leaf in zip(mapping.paths["timestamp"], self.leaves["timestamp"], strict=True):
            if not len(table) or mapping.time_format or not is_plain(table[:, leaf], queries.text):
                table = copy_tokens(table)
                is_deferred |= self._read_times(queries, root, path, table[:, leaf])
        for leaf in self.leaves.get("eligible_sketch", ()):
            is_deferred |= malformed_sketches(table, leaf, queries.text)
        eligible = None
        for path, leaf in zip(
            mapping.paths.get("eligible", ()), self.leaves.get("eligible", ()), strict=True
        ):
            if not len(table) or (table["kind"][:, leaf] == LIST).any():
                heads, elements = queries.lists(queries.evaluate(path.tree, root))
                eligible = heads, queries.tokens(elements)
                is_bad = self._arm_names.violated(eligible[1].reshape(-1, 1), queries.text)
                is_deferred[owners_of(heads)[is_bad]] = True
        return Events(records, items, table, queries.text, is_deferred, eligible)

    def _unset_rules(self) -> Iterator[tuple[int, bool, int]]:
        """A leaf that two fields share may be absent for only one, which the slow path can tell."""
        used = [leaf for leaves in self.leaves.values() for leaf in leaves]
        for field, leaves in self.leaves.items():
            if field in self._mapping.paths and len(leaves) == 1:
                kind = NULL if used.count(leaves[0]) == 1 else UNKNOWN
                yield leaves[0], takes_zero(self._mapping, field), kind

    def _is_column(self, field: str, path: Path) -> bool:
        is_adjusted = field == "position" and (self._mapping.each or self._mapping.first_position != 1)
        is_read = (
            bool(path.keys) and all(map(is_selectable, path.keys)) and path.keys[0] not in VIRTUAL_FIELDS
        )
        return is_read and not is_adjusted and field not in self._shared

    def _read_times(self, queries: Queries, root: Place, path: Path, tokens: Table) -> Bools:
        """Makes each an INSTANT, and returns which of them cannot be."""
        times = read_times(tokens, queries.text, self._mapping.time_format)
        if not len(tokens) or LIST in tokens["kind"]:
            heads, elements = queries.lists(queries.evaluate(path.tree, root))
            times = np.maximum(times, read_time_lists(heads, queries.tokens(elements)))
        is_given: Bools = tokens["kind"] != NULL
        tokens["kind"][is_given], tokens["value"] = INSTANT, times
        is_declined: Bools = is_given & (times == DECLINED)
        return is_declined

    def _select(self, queries: Queries, count_slowly: Callable[[int], int]) -> tuple[Ints, Ints, Bools]:
        """Each event's record and place in it, and whether the slow path found it."""
        mapping, root = self._mapping, Place((), np.arange(len(queries.records)))
        answers = np.full(len(root.rows), TRUE)
        if mapping.where:
            answers = queries.truth(mapping.where.tree, root)
        counts, is_undecided = (answers == TRUE).astype(np.int64), answers == UNDECIDED
        if mapping.each:
            found = queries.evaluate(mapping.each.tree, root)
            heads, elements = queries.lists(found)
            is_odd = (queries.tokens(found)["kind"] != LIST) | (heads["size"] > MAX_ITEMS)
            is_undecided |= is_odd & (answers != FALSE)
            counts *= heads["size"]
        undecided = np.flatnonzero(is_undecided)
        counts[undecided] = list(map(count_slowly, undecided.tolist()))
        records = np.repeat(root.rows, counts)
        items = np.arange(len(records)) - (np.cumsum(counts) - counts)[records]
        is_undecided = is_undecided[records]
        if mapping.each:
            queries.item = take(elements, np.where(is_undecided, -1, heads["value"][records] + items))
        return records, items, is_undecided

    def _compute(self, queries: Queries, root: Place, items: Ints, field: str, path: Path) -> Table:
        tokens = queries.tokens(queries.evaluate(path.tree, root))
        if field != "position":
            return tokens
        if queries.omits_zeros is not None:
            rules = np.array([(0, takes_zero(self._mapping, field), NULL)], UNSET_RULE)
            tokens = with_unset_replaced(tokens.reshape(-1, 1), queries.omits_zeros[root.rows], rules)[:, 0]
        if TEXT in tokens["kind"]:
            read_numbers(tokens := copy_tokens(tokens), queries.text, may_have_schema(path))
        tokens = unknown_where((tokens["kind"] != INTEGER) & (tokens["kind"] != NULL), tokens)
        tokens["value"] += (1 - self._mapping.first_position) * (tokens["kind"] == INTEGER)
        if self._mapping.each:
            return choose(tokens["kind"] == NULL, make_tokens(len(items), INTEGER, items + 1), tokens)
        return tokens
