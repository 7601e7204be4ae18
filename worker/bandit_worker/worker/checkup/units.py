"""What a sample says about the units: their rewards, their arms, and any that is a bot."""

import json
import re
from collections.abc import Iterator

import numpy as np

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.core.outcomes import ORPHAN
from bandit_worker.core.units import micros
from bandit_worker.messages.events import ID_PART_SEPARATOR
from bandit_worker.pipeline.formats.shuffle import metric_key
from bandit_worker.worker.checkup.decoded import DecodedSample, Root, events_of
from bandit_worker.worker.checkup.delays import ENOUGH_CLICKS, WINDOW_MARGIN, Coverage
from bandit_worker.worker.checkup.finding import Finding, format_share, format_span, setting_for
from bandit_worker.worker.checkup.join import Matches
from bandit_worker.worker.checkup.leaves import Leaves
from bandit_worker.worker.checkup.vocabulary import UNIT, fit

ENOUGH_IDS = 20
_ENOUGH_UNITS = 1000
_SOME_CROSSED, _MANY_MISSED = 0.01, 0.05
_HEAVY_SHARE, _HEAVY_FACTOR = 0.02, 30  # of all events, and of the median unit's


def unit_remedy(root: Root, table: str) -> str:
    """For a record that lacks a unit_id."""
    values = Leaves(root).values
    paths = [path for path, value in values.items() if type(value) in (str, int) and value != ""]
    if fit(likeliest := max(paths, key=lambda path: fit(path, UNIT), default=""), UNIT) < 0.5:
        return f" Send the unit, or map unit_id in {table}."
    return (
        f" If that is the unit, put unit_id = {json.dumps(likeliest[:200], ensure_ascii=False)} in {table}."
    )


def unit_findings(decoded: DecodedSample, covered: Coverage) -> Iterator[Finding]:
    config, shown = decoded.config, decoded.rows.impressions
    rejected = decoded.readings["impressions"].rejections.commonest()
    lacks_units = any("attributes by unit" in each.reason for _, each in rejected)
    if lacks_units and not shown["unit_experiment"].any():
        yield Finding("problem", "No exposure of a unit experiment has a unit_id, so all would be rejected.")
    for name, keys in decoded.arms.items():
        settings = config.settings_for(name)
        if not (settings.is_by_unit and len(exposures := shown[np.isin(shown["arm"], list(keys))])):
            continue
        yield _stickiness(name, exposures, settings.sticky)
        if decoded.joined and len((matches := decoded.joined.by_unit[name]).places):
            start = max(covered.since, int(exposures["time"].min()))
            yield from _reach(decoded, name, matches, exposures, start)
            is_goal = decoded.rows.clicks["metric"][matches.places] == metric_key(settings.goal)
            if len((goals := Matches(*(each[is_goal & matches.found] for each in matches))).places):
                yield from _delays(settings.goal, goals, micros(settings.attribution_window), start, matches)
    for name in config.mappings:
        yield from _heavy_unit(decoded, name)


def _stickiness(experiment: str, exposures: Table, is_sticky: bool) -> Finding:
    _, firsts, which, counts = np.unique(exposures["unit"], True, True, True)
    crossed = len(np.unique(which[exposures["arm"] != exposures["arm"][firsts][which]]))
    text = f"{experiment} has {len(exposures):,} exposures of {len(counts):,} units"
    if not (returned := np.count_nonzero(counts > 1)):
        return Finding(
            "ok", f"{text}. None came back, so the sample cannot tell whether they keep their arms."
        )
    text += f". Of the {returned:,} that came back, {crossed:,} saw more than one arm."
    if not is_sticky or crossed <= _SOME_CROSSED * returned:
        return Finding("ok", text)
    return Finding(
        "note",
        f"{text} Unless an arm was just taken away, they are not being kept on their arms, which hides a "
        "difference. Give all selectors the same [assignments].",
    )


def _reach(
    decoded: DecodedSample, experiment: str, matches: Matches, exposures: Table, start: int
) -> Iterator[Finding]:
    """Many rewards are of units that were exposed before the sample, or never. That alone is no problem."""
    units, settings = decoded.rows.clicks["unit"][matches.places], decoded.config.settings_for(experiment)
    subject = f"{len(units):,} clicks that {experiment} aims at or watches"
    if (is_known := np.isin(units, exposures["unit"])).any():
        yield Finding(
            "ok", f"{format_share(int(matches.found.sum()), len(units))} of {subject} find their unit."
        )
        if early := np.count_nonzero(is_known & ~matches.found):
            yield Finding("", f"{early:,} came before their unit's first sampled exposure.")
        if not is_known.all():
            yield Finding(
                "",
                f"{(~is_known).sum():,} are of units that were not exposed, or only before the sample.",
            )
        return
    window = micros(settings.attribution_window)
    is_covered = (
        np.count_nonzero(matches.times >= start + window) >= ENOUGH_CLICKS
        and len(np.unique(exposures["unit"][exposures["time"] + window <= matches.times.max()]))
        >= _ENOUGH_UNITS
    )
    shapes = [_shapes(decoded, "impressions", exposures["unit"]), _shapes(decoded, "clicks", units)]
    is_wrong = is_covered or (all(shapes) and shapes[0].isdisjoint(shapes[1]))
    yield Finding(
        "problem" if is_wrong else "note",
        f"None of {subject} has the unit_id of a sampled exposure. Compare the two unit_id above."
        + ("" if is_wrong else " If they are alike, the sample may only be too short."),
    )


def _shapes(decoded: DecodedSample, stream: str, units: Ints) -> set[str]:
    """How some of these units' ids are built: "u-17" is "a-9". Empty if there are too few to tell."""
    shapes, count = set(), 0
    for name, mapping in decoded.config.mappings.items():
        if mapping.stream == stream:
            rows = decoded.readings[name].valid
            distinct, firsts = np.unique(rows["unit"], return_index=True)  # by hash, and so at random
            for at in firsts[np.isin(distinct, units)][: 5 * ENOUGH_IDS].tolist():
                unit, count = decoded.event(name, at).event.unit_id or "", count + 1
                shapes.add(re.sub(r"[^\W_]+", lambda run: "9" if run[0].isdigit() else "a", unit))
    return shapes if count >= ENOUGH_IDS else set()


def _delays(goal: str, goals: Matches, window: int, start: int, everything: Matches) -> Iterator[Finding]:
    """A sample hides the delays that are longer than it, so it never suggests a shorter window."""
    delays, span = goals.delays.clip(0), int(np.quantile(everything.times, 0.99)) - start
    median, most = np.quantile(delays, [0.5, 0.99])
    text = (
        f"Half of those of the metric {goal!r} come within {format_span(median)} of the unit's first "
        f"exposure, and 99% within {format_span(most)}"
    )
    if not (missed := int(goals.having(ORPHAN).sum())) and span <= window:
        yield Finding("", f"{text}.")
        yield Finding(
            "",
            f"The sample spans only {format_span(max(span, 0))}, so it cannot judge a window of "
            f"{format_span(window)}.",
        )
    elif missed > _MANY_MISSED * len(delays):
        yield Finding(
            "note",
            f"{text}; {format_share(missed, len(delays))} miss the window. "
            f'Suggested: attribution_window = "{setting_for(WINDOW_MARGIN * most)}"',
        )
    else:
        yield Finding("ok", f"{text}; {format_share(missed, len(delays))} miss the window.")


def _heavy_unit(decoded: DecodedSample, name: str) -> Iterator[Finding]:
    rows = decoded.readings[name].valid
    known = np.flatnonzero(rows["unit"])
    _, firsts, counts = np.unique(rows["unit"][known], return_index=True, return_counts=True)
    if not len(counts):
        return
    most, usual = int(counts.max()), np.median(np.sort(counts)[:-1]) if len(counts) > 1 else 1
    if most >= max(_HEAVY_SHARE * len(rows), _HEAVY_FACTOR * usual):
        unit = decoded.event(name, int(known[firsts[counts.argmax()]])).event.unit_id or ""
        yield Finding(
            "note",
            f"One unit, {json.dumps(unit.replace(ID_PART_SEPARATOR, ' + ')[:60], ensure_ascii=False)}, has "
            f"{format_share(most, len(rows))} of the {len(rows):,} {events_of(name)}. If it is a "
            "placeholder, send no unit_id for it. If it is a bot, skip it with `where`.",
        )
