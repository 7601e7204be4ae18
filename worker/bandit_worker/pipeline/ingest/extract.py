"""The fast path's last step: events' tokens become rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import (
    Bytes,
    Floats,
    Ints,
    Row,
    Table,
    inlined,
    kernel,
    table_type,
)
from bandit_worker.columns.numbering import distinct
from bandit_worker.columns.tokens import NULL, TEXT, number_of
from bandit_worker.config.mapping import EventMapping
from bandit_worker.core.feature_values import feature_field
from bandit_worker.core.limits import MAX_ID_PARTS
from bandit_worker.core.units import MINUTE
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.shuffle import (
    BY_BOTH,
    BY_IMPRESSION,
    BY_NEITHER,
    BY_UNIT,
    CLICK_ROW,
    HOLDOUT,
    IMPRESSION_ROW,
    KEPT,
    METRIC_BITS,
    NEVER_NEGATIVE,
    NO_VERSION,
    PER_UNIT,
    RESTRICTED,
    id_of_unit,
    metric_key,
    reward_mask,
)
from bandit_worker.pipeline.ingest.audiences import WANTED, number_audiences, with_audience
from bandit_worker.pipeline.ingest.categories import discover
from bandit_worker.pipeline.ingest.draws import draw_extras
from bandit_worker.pipeline.ingest.experiments import Experiments
from bandit_worker.pipeline.ingest.features import Vocabulary, read_features
from bandit_worker.pipeline.ingest.lists import gather
from bandit_worker.pipeline.ingest.mapper import Events
from bandit_worker.pipeline.ingest.names import SCRATCH_BYTES, hash_name, token_texts
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.ingest.sketches import sketch_digest
from bandit_worker.pipeline.ingest.times import DECLINED, token_time

FUTURE_TOLERANCE = 5 * MINUTE

VALID, DEFERRED, NO_TIME, FUTURE, NO_EXPERIMENT, UNKNOWN_EXPERIMENT, NO_UNIT, NO_ID, UNSEEN = range(9)
REASONS = {
    NO_TIME: "timestamp: Field required, since the record has no time of its own",
    FUTURE: "timestamp: more than 5 minutes in the future; check the producer's clock and time zone",
    NO_EXPERIMENT: "experiment: Field required; send it, or set default_experiment",
    UNKNOWN_EXPERIMENT: "experiment: not in the config; add an [experiments] table for it",
    NO_UNIT: "unit_id: Field required, since its experiment attributes by unit",
    NO_ID: 'impression_id: Field required, unless its experiment has attribution = "unit"',
}

_FIELDS = (
    *("impression_id", "timestamp", "arm", "experiment", "position", "holdout", "policy_version", "eligible"),
    *("unit_id", "kept", "eligible_sketch", "seen", "reward", "click_id", "metric"),
)
_ID, _TIME, _ARM, _EXPERIMENT, _POSITION, _HOLDOUT, _POLICY_VERSION, _ELIGIBLE = range(8)
_UNIT, _KEPT, _SKETCH, _SEEN, _REWARD, _CLICK_ID, _METRIC = range(8, len(_FIELDS))
_FIRST_FEATURE = len(_FIELDS)

# For some metric: the kinds of reward for which its clicks need an amount, and how it is attributed.
_USE = table_type("key", "need_amounts", "by_impression", "by_unit")


class Extracted(NamedTuple):
    rows: Table
    statuses: Ints
    contexts: Floats
    arms: Ints
    """The rows' arms again, side by side. 0 unless the row is a valid impression."""
    categories: Spellings


class _Origins(NamedTuple):
    input_id: int
    offsets: Ints
    times: Ints
    now: int


class _Metrics(NamedTuple):
    default: int
    click_hash: int
    uses: Table
    """In order of key."""
    has_unit_experiments: bool


def _metrics(mapping: EventMapping, experiments: Experiments) -> _Metrics:
    # A click with no count is one click, unless the config says where its count is.
    summed = reward_mask("gaussian", "poisson") if mapping.maps_reward else reward_mask("gaussian")
    uses: dict[int, Ints] = {}
    for each in experiments.settings:
        for metric, kind in each.rewards.items():
            use = np.array([reward_mask(kind) & summed, not each.is_by_unit, each.is_by_unit])
            uses[metric_key(metric)] = use | uses.get(metric_key(metric), 0)
    table = np.array([(key, *uses[key]) for key in sorted(uses)], _USE)
    return _Metrics(metric_key(mapping.metric), hash_text(CLICK_METRIC), table, bool(table["by_unit"].any()))


class Extractor:
    """Turns one stream's records into one row each. A row is whole only if its status is VALID."""

    def __init__(
        self, mapping: EventMapping, leaves: Mapping[str, list[int]], experiments: Experiments
    ) -> None:
        self._stream, self._experiments = mapping.stream, experiments
        self._metrics = _metrics(mapping, experiments)
        fields = (*_FIELDS, *map(feature_field, experiments.features.names))
        self._leaves = np.full((len(fields), MAX_ID_PARTS + 1), -1)
        for index, field in enumerate(fields):
            parts = leaves.get(field, [])
            self._leaves[index, : len(parts)] = parts
        self._scratch = np.empty(SCRATCH_BYTES, np.uint8)

    def extract(self, input_id: int, records: Records, events: Events, now: int) -> Extracted:
        """`records` has each event's."""
        known = self._experiments
        known.forget_old()
        extracted = self._extract(input_id, records, events, now)
        if known.has_templates and (is_new := extracted.statuses == UNKNOWN_EXPERIMENT).any():
            known.add(set(token_texts(events.text, events.tokens[is_new, self._leaves[_EXPERIMENT, 0]])))
            extracted = self._extract(input_id, records, events, now)
        return extracted

    def _extract(self, input_id: int, records: Records, events: Events, now: int) -> Extracted:
        known, is_click, count = self._experiments, self._stream == "clicks", len(records)
        rows = np.empty(count, CLICK_ROW if is_click else IMPRESSION_ROW)
        statuses, arms = events.is_deferred * DEFERRED, np.zeros(count, np.int64)
        contexts = np.zeros((count, 0 if is_click else known.context_width))
        origins = _Origins(
            input_id, np.array(records.offsets, np.int64), np.array(records.times, np.int64), now
        )
        shared = (events.text, events.tokens, self._leaves, self._scratch, origins, rows, statuses)
        features = known.features
        if is_click:
            _extract_clicks(*shared, self._metrics)
        else:
            _extract_impressions(
                *shared, known.rules, known.untagged, features.features, features.vocabulary, contexts, arms
            )
            number_audiences(events, self._scratch, statuses, rows)
        extracted = Extracted(rows, statuses, contexts, arms, {})
        if known.layouts and not is_click:
            self._discover(events, extracted)
        return extracted

    def _discover(self, events: Events, extracted: Extracted) -> None:
        """Fills in what only `contextual` reads: its categories and its extras."""
        contexts, layouts = extracted.contexts, self._experiments.layouts
        keys = contexts[:, 0].astype(np.int64) * (extracted.statuses == VALID)
        for key in layouts.keys() & distinct(keys)[0].tolist():
            which, (discovered, first) = np.flatnonzero(keys == key), layouts[key]
            for column, feature in discovered.items():
                tokens = self._tokens(events, _FIRST_FEATURE + feature, which)
                contexts[which, column], spellings = discover(tokens, events.text)
                extracted.categories.update(spellings)
            sketches = self._tokens(events, _SKETCH, which)
            extras = draw_extras(events, sketches, extracted.rows, which, self._scratch)
            contexts[which, first : first + extras.shape[1]] = extras

    def _tokens(self, events: Events, field: int, which: Ints) -> Table:
        return gather(events.tokens, self._leaves.item(field, 0) % events.tokens.shape[1], which)

    def names(self, records: Table, data: Bytes) -> list[tuple[str, str]]:
        """The experiments and arms of impressions that were found valid."""
        known = self._experiments
        tags, arms = (records[:, self._leaves[field, 0]] for field in (_EXPERIMENT, _ARM))
        experiments, is_tagged = (
            np.full(len(records), known.untagged_name or "", object),
            tags["kind"] != NULL,
        )
        experiments[is_tagged] = token_texts(data, tags[is_tagged])
        return list(zip(experiments.tolist(), token_texts(data, arms), strict=True))


@inlined
def _identify(
    data: Bytes, leaves: Ints, tokens: Table, scratch: Bytes, origins: _Origins, index: int, row: Row
) -> tuple[int, bool]:
    """Fill in what both kinds of event have. Returns the status so far, and if it has an impression_id."""
    row["input_id"], row["offset"], row["time"] = (
        origins.input_id,
        origins.offsets[index],
        origins.times[index],
    )
    has_id, low, high = hash_name(data, tokens, leaves[_ID], 0, scratch)
    has_unit, unit = False, 0
    if _is_given(tokens, leaves[_UNIT]):
        has_unit, unit, _ = hash_name(data, tokens, leaves[_UNIT], 0, scratch)
    if not (has_id or has_unit) or (low and not has_id) or (unit and not has_unit):  # absent, or too long
        return DEFERRED, has_id
    row["unit"] = unit
    row["id_low"], row["id_high"] = (low, high & 0xFFFFFFFF) if has_id else id_of_unit(unit)
    token = tokens[leaves[_TIME, 0]]
    if token["kind"] != NULL:
        row["time"] = token_time(data, token["kind"], token["value"], token["size"])
        if row["time"] == DECLINED:
            return DEFERRED, has_id
    if row["time"] < 0:
        return NO_TIME, has_id
    return FUTURE if row["time"] > origins.now + FUTURE_TOLERANCE else VALID, has_id


@inlined
def _is_given(tokens: Table, leaves: Ints) -> bool:
    """Whether no part of an id is absent or empty."""
    for leaf in leaves:
        if leaf < 0:
            break
        if tokens[leaf]["kind"] == NULL or (tokens[leaf]["kind"] == TEXT and not tokens[leaf]["size"]):
            return False
    return bool(leaves[0] >= 0)


@inlined
def _find_rule(rules: Table, key: int) -> int:
    at, size = 0, len(rules)
    while size > 1:  # a binary search without a branch to mispredict
        half = size >> 1
        at, size = at + half * (rules[at + half]["key"] <= key), size - half
    return at if rules[at]["key"] == key else -1


@kernel
def _extract_impressions(
    data: Bytes,
    records: Table,
    leaves: Ints,
    scratch: Bytes,
    origins: _Origins,
    rows: Table,
    statuses: Ints,
    rules: Table,
    untagged: int,
    features: Table,
    vocabulary: Vocabulary,
    contexts: Floats,
    arms: Ints,
) -> None:
    for index in range(len(rows)):
        tokens = records[index]
        row, arm = rows[index], tokens[leaves[_ARM, 0]]
        row["id_high"] = 0  # an invalid row goes to a shard too
        if statuses[index] or arm["kind"] == NULL:
            statuses[index] = DEFERRED
            continue
        status, has_id = _identify(data, leaves, tokens, scratch, origins, index, row)
        statuses[index] = status
        if status == DEFERRED:
            continue
        tagged, key, _ = hash_name(data, tokens, leaves[_EXPERIMENT], 0, scratch)
        experiment = _find_rule(rules, key) if tagged else untagged
        rule, version = rules[experiment], tokens[leaves[_POLICY_VERSION, 0]]
        key, is_exposure = key if tagged else rule["key"], experiment >= 0 and rule["reward_code"] & PER_UNIT
        row["arm"] = hash_name(data, tokens, leaves[_ARM], key, scratch)[1]
        row["window"], row["reward_code"], row["watch"] = rule["window"], rule["reward_code"], rule["watch"]
        row["position"], row["unit_experiment"] = tokens[leaves[_POSITION, 0]]["value"], 0
        row["flags"] = (
            HOLDOUT * tokens[leaves[_HOLDOUT, 0]]["value"] | KEPT * tokens[leaves[_KEPT, 0]]["value"]
        )
        row["policy_version"] = NO_VERSION if version["kind"] == NULL else version["value"]
        sketch, seen = tokens[leaves[_SKETCH, 0]], tokens[leaves[_SEEN, 0]]
        is_restricted = tokens[leaves[_ELIGIBLE, 0]]["kind"] != NULL or sketch["kind"] != NULL
        if is_restricted and experiment >= 0 and rule["is_compared"]:
            row["flags"] |= WANTED
            if sketch["kind"] != NULL:
                row["flags"] = with_audience(row["flags"], sketch_digest(data, sketch))
        if is_restricted or row["flags"] & KEPT:
            row["policy_version"] = RESTRICTED
        if is_exposure and row["unit"]:
            (row["id_low"], row["id_high"]), row["unit_experiment"] = id_of_unit(row["unit"]), key
        if seen["kind"] != NULL and not seen["value"]:
            statuses[index] = status = UNSEEN
        if status != VALID:
            continue
        if experiment < 0:
            statuses[index] = UNKNOWN_EXPERIMENT if tagged else NO_EXPERIMENT
            continue
        if not (row["unit"] != 0 if is_exposure else has_id):
            statuses[index] = NO_UNIT if is_exposure else NO_ID
            continue
        if rule["features_key"]:
            first, values = rule["first_feature"], contexts[index]
            values[0], own = rule["features_key"], features[first : first + rule["features"]]
            if not read_features(
                data, tokens, scratch, own, leaves[_FIRST_FEATURE + first :], vocabulary, values[1:]
            ):
                statuses[index] = DEFERRED
                continue
        arms[index] = row["arm"]


@inlined
def _route(metrics: _Metrics, use: int, has_id: bool) -> int:
    """Of a click that has a unit. It goes only where some experiment wants its metric."""
    if use < 0:
        return BY_IMPRESSION if has_id and not metrics.has_unit_experiments else BY_NEITHER
    if not (has_id and metrics.uses[use]["by_impression"]):
        return BY_UNIT
    return BY_BOTH if metrics.uses[use]["by_unit"] else BY_IMPRESSION


@kernel
def _extract_clicks(
    data: Bytes,
    records: Table,
    leaves: Ints,
    scratch: Bytes,
    origins: _Origins,
    rows: Table,
    statuses: Ints,
    metrics: _Metrics,
) -> None:
    uses, usual_use = metrics.uses, _find_rule(metrics.uses, metrics.default)
    for index in range(len(rows)):
        tokens = records[index]
        row, reward = rows[index], tokens[leaves[_REWARD, 0]]
        row["id_high"] = row["click_id"] = row["pair"] = row["unit"] = 0
        if statuses[index]:
            continue
        statuses[index], has_id = _identify(data, leaves, tokens, scratch, origins, index, row)
        # Adding zero turns -0.0 into 0.0, which must count as the same reward.
        row["reward"] = 1.0 if reward["kind"] == NULL else number_of(reward["kind"], reward["value"]) + 0.0
        row["metric"], use = metrics.default, usual_use
        if tokens[leaves[_METRIC, 0]]["kind"] != NULL:
            name_hash = hash_name(data, tokens, leaves[_METRIC], 0, scratch)[1]
            row["metric"] = (name_hash ^ metrics.click_hash) & METRIC_BITS
            use = _find_rule(uses, row["metric"])
        row["route"] = _route(metrics, use, has_id) if row["unit"] else BY_IMPRESSION
        if row["route"] == BY_UNIT:
            row["id_low"], row["id_high"] = id_of_unit(row["unit"])
        need_amounts = uses[use]["need_amounts"] if use >= 0 else 0
        row["refused_by"] = need_amounts if reward["kind"] == NULL else NEVER_NEGATIVE * (row["reward"] < 0)
        found, click_id, _ = hash_name(data, tokens, leaves[_CLICK_ID], 0, scratch)
        if found:
            row["click_id"] = click_id
        elif click_id:  # a composite id that is too long
            statuses[index] = DEFERRED
