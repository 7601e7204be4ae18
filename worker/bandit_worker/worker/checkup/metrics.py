"""What a sample says about the metrics: which occur, which are wanted, and which lack an id."""

from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches

import numpy as np

from bandit_worker.config import Config
from bandit_worker.config.mapping import fields_table
from bandit_worker.messages.events import CLICK_METRIC, Click
from bandit_worker.pipeline.formats.shuffle import metric_key
from bandit_worker.worker.checkup.decoded import DecodedSample
from bandit_worker.worker.checkup.finding import Finding, format_names, keys_of
from bandit_worker.worker.checkup.join import has_impression_id
from bandit_worker.worker.checkup.units import ENOUGH_IDS, unit_remedy

_MOST_NAMES, _MISSPELLED = 100, 0.8


def metric_findings(decoded: DecodedSample) -> Iterator[Finding]:
    config, seen = decoded.config, _seen(decoded)
    if not seen:
        return
    if config.reward_metrics | seen.keys() != {CLICK_METRIC}:
        yield from _occurrences(config, seen)
    for name in (each for each in config.mappings if each != "impressions"):
        yield from _missing_ids(decoded, name)


def _seen(decoded: DecodedSample) -> Counter[str]:
    """The wanted metrics and the commonest others. A row has only a hash, so one record is read for each."""
    names, counts = {metric_key(each): each for each in decoded.config.reward_metrics}, Counter[str]()
    for name, mapping in decoded.config.mappings.items():
        if mapping.stream == "clicks":
            rows = decoded.readings[name].valid
            keys, firsts, sizes = np.unique(rows["metric"], return_index=True, return_counts=True)
            for rank, at in enumerate(np.argsort(-sizes, kind="stable").tolist()):
                if keys[at] not in names and rank < _MOST_NAMES:
                    event = decoded.event(name, firsts[at]).event
                    assert isinstance(event, Click)
                    names[keys[at]] = event.metric or mapping.metric
                if keys[at] in names:
                    counts[names[keys[at]]] += int(sizes[at])
    return counts


def _listed(counts: dict[str, int]) -> str:
    return format_names([f"{name:.40} ({count:,})" for name, count in Counter(counts).most_common()])


def _occurrences(config: Config, seen: Counter[str]) -> Iterator[Finding]:
    unwanted = {name: count for name, count in seen.items() if name not in config.reward_metrics}
    if wanted := {name: count for name, count in seen.items() if name not in unwanted}:
        yield Finding("ok", f"The clicks have these metrics: {_listed(wanted)}.")
    if unwanted:
        yield Finding(
            "note",
            f"No experiment aims at or watches these metrics, so they are skipped: {_listed(unwanted)}.",
        )
    spellings = {name.casefold(): name for name in unwanted}
    for metric in sorted(config.reward_metrics - seen.keys()):
        users = [name for name, each in config.experiments.items() if metric in each.rewards]
        aiming = [name for name in users if config.experiments[name].goal == metric]
        role = f"the goal of {format_names(aiming)}" if aiming else f"watched by {format_names(users)}"
        # A metric may be rare, or its source quiet. The signs are another spelling, or that none is read.
        has_source = any(each.metric == metric for each in config.mappings.values())
        is_wrong = not (wanted or has_source) and seen.keys() == {CLICK_METRIC}
        advice = "If it is rare, the sample may be too short."
        if near := get_close_matches(metric.casefold(), spellings, 1, _MISSPELLED if wanted else 0):
            is_wrong |= bool(get_close_matches(metric.casefold(), near, 1, _MISSPELLED))
            advice = f"The nearest name seen is {spellings[near[0]]!r}."
        if CLICK_METRIC in unwanted:
            advice += (
                f" A click with no `metric` is a {CLICK_METRIC!r}: map that field, or set it for a source."
            )
        yield Finding(
            "problem" if aiming and is_wrong else "note",
            f"No sampled click has the metric {metric!r}, {role}. {advice}",
        )


def _missing_ids(decoded: DecodedSample, name: str) -> Iterator[Finding]:
    config, rows = decoded.config, decoded.readings[name].valid
    for metric in sorted(config.reward_metrics):
        if not (is_own := rows["metric"] == metric_key(metric)).any():
            continue
        for field, is_by_unit, has_id in (
            ("unit_id", True, rows["unit"] != 0),
            ("impression_id", False, has_impression_id(rows)),
        ):
            users = {
                experiment: each
                for experiment, each in config.experiments.items()
                if metric in each.rewards and each.is_by_unit == is_by_unit
            }
            if users and (lacking := is_own & ~has_id).any():
                # Another source may bring the metric with its ids.
                everywhere = np.count_nonzero(decoded.rows.clicks["metric"] == metric_key(metric))
                is_lost = lacking.sum() >= max(everywhere, ENOUGH_IDS)
                yield Finding(
                    "problem" if is_lost and any(each.goal == metric for each in users.values()) else "note",
                    f"{lacking.sum():,} of {is_own.sum():,} clicks of the metric {metric!r} have no "
                    f"{field}, so they are never credited in {format_names(list(users))}.",
                )
                root, table = decoded.event(name, int(np.flatnonzero(lacking)[-1])).root, fields_table(name)
                remedy = unit_remedy(root, table) if is_by_unit else ' Send it, or set attribution = "unit".'
                yield Finding("", f"  One has {keys_of(root)}.{remedy}")
