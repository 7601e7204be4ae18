"""What a sample says about the events: how they map, and what would be rejected."""

import json
from collections.abc import Iterator

import numpy as np

from bandit_worker.config import Config
from bandit_worker.config.mapping import EventMapping, fields_table
from bandit_worker.config.paths import parse_path
from bandit_worker.core.feature_values import holder_of
from bandit_worker.core.outcomes import INVALID
from bandit_worker.core.schemas import FindSchemas, no_registry
from bandit_worker.core.units import micros
from bandit_worker.messages.events import ID_PART_SEPARATOR, STREAMS, Click, Impression
from bandit_worker.worker.checkup.decoded import DecodedSample, events_of
from bandit_worker.worker.checkup.delays import coverage, join_findings
from bandit_worker.worker.checkup.disorder import disorder_findings, leads
from bandit_worker.worker.checkup.features import feature_findings
from bandit_worker.worker.checkup.finding import Finding, format_names
from bandit_worker.worker.checkup.join import JoinedSample
from bandit_worker.worker.checkup.metrics import metric_findings
from bandit_worker.worker.checkup.rejections import Rejections, example
from bandit_worker.worker.checkup.sample import Sample, times_by_input
from bandit_worker.worker.checkup.skipped import seen_values, skipped_findings, unseen_findings
from bandit_worker.worker.checkup.units import unit_findings, unit_remedy


def sample_findings(
    config: Config, sample: Sample, now: int, find_schemas: FindSchemas = no_registry
) -> Iterator[Finding]:
    decoded = DecodedSample(config, sample, now, find_schemas)
    rows, joined = decoded.rows, decoded.joined
    yield from skipped_findings(decoded)
    yield from unseen_findings(decoded)
    for name in config.mappings:
        yield from _mapping_findings(decoded, name, joined)
    if joined:
        yield from _amount_findings(decoded, joined)
    yield from _arms(decoded)
    yield from feature_findings(decoded)
    yield from metric_findings(decoded)
    plausible, ahead, lateness = times_by_input(rows), [], micros(config.allowed_lateness)
    for input_id, times in plausible.items():
        found = leads(times, lateness)
        plausible[input_id] = times[found == 0]
        ahead.append(found[found > 0])
    covered = coverage(sample, plausible)
    if joined:
        yield from join_findings(joined, covered)
    yield from unit_findings(decoded, covered)
    if plausible:
        yield from disorder_findings(plausible, np.concatenate(ahead), lateness)


def _mapping_findings(decoded: DecodedSample, name: str, joined: JoinedSample | None) -> Iterator[Finding]:
    mapping, (rows, invalid, rejections) = decoded.config.mappings[name], decoded.readings[name]
    table, events, total = fields_table(name), events_of(name), len(rows) + invalid
    by_unit = [each.is_by_unit for each in decoded.config.experiments.values()]
    if not total:
        if not (name == "impressions" and len(decoded.rows.unseen)):
            yield from _absence(decoded, mapping, events, table)
        return
    if joined and mapping.stream == "clicks":
        refused = set(joined.clicks[["input_id", "offset"]][joined.is_invalid].tolist())
        invalid += sum(each in refused for each in rows[["input_id", "offset"]].tolist()) if refused else 0
    valid = total - invalid
    yield Finding(
        "problem" if invalid > valid else "note" if invalid else "ok",
        f"Of the last {total:,} {events}, {valid:,} are valid and {invalid:,} would be rejected.",
    )
    for count, letter in rejections.commonest():
        root = decoded.rejected(letter) if "Field required" in letter.reason else None
        lacks_unit = "attributes by unit" in letter.reason or (all(by_unit) and "a unit_id" in letter.reason)
        remedy = unit_remedy(root, table) if root and lacks_unit else f" Map them in {table}."
        yield from example(count, letter, root, remedy)
    if len(rows):
        yield from _origins(decoded.config, mapping, decoded.event(name, len(rows) - 1).event)
        # The other sources would hide one that never joins.
        if decoded.config.sources and mapping.stream == "clicks":
            shown = decoded.rows.impressions
            units = shown["unit"][shown["unit_experiment"] != 0]
            found = (np.isin(rows["id_low"], shown["id_low"]) | np.isin(rows["unit"], units)).sum()
            what = "the id or the unit" if any(by_unit) else "the id"
            yield Finding("" if found else "note", f"{found:,} of them have {what} of a sampled impression.")


def _amount_findings(decoded: DecodedSample, joined: JoinedSample) -> Iterator[Finding]:
    """The clicks that their own experiment would call invalid, for an absent or negative amount."""
    for experiment, names in decoded.arms.items():
        matches = joined.by_unit.get(experiment, joined.by_impression)
        is_own = matches.found & np.isin(matches.decisions["arm"], list(names))
        if not (invalid := matches.having(INVALID)[is_own]).any():
            continue
        clicked = matches.decisions["arm"][is_own]
        keys, arms, counts = np.unique(clicked, return_inverse=True, return_counts=True)
        lost = np.bincount(arms[invalid], minlength=len(keys))
        # If most of an experiment's clicks are invalid, so are most of some arm's.
        worst = [
            f"{names[keys[at]]:.30} ({lost[at]:,} of {counts[at]:,})"
            for at in np.argsort(-lost, kind="stable")
            if 2 * lost[at] > counts[at]
        ]
        yield Finding(
            "problem" if worst else "note",
            f"{invalid.sum():,} of {is_own.sum():,} clicks in {experiment} would be invalid for their amount."
            + (f" That is most of the clicks on {format_names(worst)}." if worst else ""),
        )
        rejections = Rejections()
        for place in matches.places[is_own][invalid].tolist():
            rejections.add(joined.dead_letter(place))
        for count, letter in rejections.commonest():
            yield from example(count, letter, decoded.rejected(letter))


def _absence(decoded: DecodedSample, mapping: EventMapping, events: str, table: str) -> Iterator[Finding]:
    count, kind = decoded.record_count(mapping.topic), decoded.config.fields.kind
    if count and mapping.where:
        yield Finding(
            "problem",
            f"None of the last {count:,} records of {mapping.topic} has {events}. Check `where` in {table}: "
            f"{mapping.where}",
        )
        yield from seen_values(decoded, mapping.topic, mapping.where)
        return
    yield Finding("note", f"There are no {events} to sample yet.")
    if count and kind and events in STREAMS:
        yield from seen_values(decoded, mapping.topic, parse_path(kind.path))


def _origins(config: Config, mapping: EventMapping, event: Impression | Click) -> Iterator[Finding]:
    paths, features = mapping.paths, mapping.feature_paths(config.model_features)
    fields = event.model_dump(mode="json")
    if mapping.each:
        yield Finding("", f"{'_item':<15} from each element of {mapping.each}")
    held = {holder: fields.pop(holder) for holder in {holder_of(each)[0] for each in features}}
    for field, found in fields.items():
        place = " + ".join(map(str, paths[field]))
        if found is None and field == "timestamp":
            yield Finding("", f"{field:<15} from the Kafka record, since the event has no {place or 'time'}")
        elif field == "position" and mapping.each and place in ("", field):
            yield _origin(field, f"{place} or its place" if place else "its place", found)
        elif found is not None or place not in ("", field):
            yield _origin(field, place, found)
    for feature, path in features.items():
        holder, name = holder_of(feature)
        yield _origin(feature, path.text, held[holder][name])


def _origin(field: str, place: str, found: object) -> Finding:
    if isinstance(found, str):
        found = found.replace(ID_PART_SEPARATOR, " + ")
    text = "absent in this event" if found is None else json.dumps(found, ensure_ascii=False)
    return Finding("", f"{field:<15} from {place:<24} {text:.80}")


def _arms(decoded: DecodedSample) -> Iterator[Finding]:
    for experiment, names in decoded.arms.items():
        arms = list(names.values())
        yield Finding("ok", f"{experiment} has impressions of {len(arms):,} arms: {format_names(arms)}.")
        listed = set(decoded.config.settings_for(experiment).arms or arms)
        if unlisted := [arm for arm in arms if arm not in listed]:
            yield Finding(
                "note", f"These are not in its `arms`, and would get weight 0: {format_names(unlisted)}."
            )
