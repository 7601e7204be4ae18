"""What a sample says about the join: how many clicks find an impression, and how late."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints
from bandit_worker.core.outcomes import SKIPPED
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.inputs import IMPRESSIONS_TOPIC, topic_id_of
from bandit_worker.pipeline.join.attribution import EARLY
from bandit_worker.worker.checkup.finding import Finding, format_share, format_span, setting_for
from bandit_worker.worker.checkup.join import JoinedSample, Matches
from bandit_worker.worker.checkup.sample import Sample

_SOME_MISSED = 0.02
ENOUGH_CLICKS = 100
WINDOW_MARGIN = 1.2


class Coverage(NamedTuple):
    """The event times between which the sample holds every impression."""

    since: int
    until: int
    has_gaps: bool
    """Whether some partition gave too little to tell its times."""


def coverage(sample: Sample, times: Mapping[int, Ints]) -> Coverage:
    partitions = {at: each for at, each in sample.items() if topic_id_of(at) == IMPRESSIONS_TOPIC}
    counts = {input_id: len(times.get(input_id, ())) for input_id in partitions}
    since, until, has_gaps, few = NEVER, FOREVER, False, sum(counts.values()) / max(len(counts), 1) / 100
    for input_id, partition in partitions.items():
        # A quiet partition's first record says little about when it was cut.
        if counts[input_id] <= few:
            has_gaps |= partition.start > 0 or not partition.is_finished
            continue
        edge = min(counts[input_id] // 100 + 1, 100)
        if partition.start > 0:
            since = max(since, int(times[input_id][:edge].max()))
        if not partition.is_finished:
            until = min(until, int(times[input_id][-edge:].min()))
    return Coverage(since, until, has_gaps)


def join_findings(joined: JoinedSample, covered: Coverage) -> Iterator[Finding]:
    """Only those clicks are assessed whose impression, if there is one, must be in the sample."""
    matches, window = joined.by_impression, joined.longest_window
    if not (window and len(matches.places)):
        return
    times, found, delays, is_skipped = matches.times, matches.found, matches.delays, matches.having(SKIPPED)
    longest = max(window, np.quantile(delays[found], 0.999) if found.any() else 0)
    within = (times >= covered.since) & (times <= covered.until - EARLY)
    assessed = within & (times >= covered.since + longest)
    if is_short := assessed.sum() < min(ENOUGH_CLICKS, within.sum() / 4):
        assessed = within & (times >= np.quantile(times[within], 0.75))  # the ones with the longest past
    count, matched = int(assessed.sum()), int(found[assessed].sum())
    if not count:
        yield Finding(
            "note",
            f"{found.sum():,} of {len(found):,} clicks join a sampled impression. The share that would join "
            "is unknown, since no click is from the time that the sampled impressions cover.",
        )
    elif not found.any():
        yield Finding(
            "problem",
            f"None of {count:,} clicks has the id of an impression. Compare the two impression_id above.",
        )
    else:
        yield Finding(
            "ok" if matched > 0.9 * count else "note",
            f"{format_share(matched, count)} of {count:,} clicks join an impression.",
        )
    if skipped := int(is_skipped.sum()):
        yield Finding(
            "problem" if skipped == found.sum() else "",
            f"{skipped:,} of the {found.sum():,} that join would be skipped, since their experiment "
            "neither aims at their metric nor watches it.",
        )
    if is_short:
        yield Finding(
            "",
            f"The sampled impressions go back only {format_span(times[assessed].min() - covered.since)} "
            "before those clicks, so any slower click is missed here.",
        )
    if covered.has_gaps and matched < count:
        yield Finding("", "More may join: some impressions have been deleted, or could not be read in time.")
    if (timed := (found & assessed if matched else found) & ~is_skipped).any():
        yield from _delay_findings(matches, delays, timed)


def _delay_findings(matches: Matches, delays: Ints, which: Bools) -> Iterator[Finding]:
    median, most = np.quantile(delays[which].clip(0), [0.5, 0.99])
    missed, early = (matches.outside_window(which & side) / which.sum() for side in (delays > 0, delays < 0))
    yield Finding(
        "note" if missed > _SOME_MISSED else "ok",
        f"Half of them come within {format_span(median)} and 99% within {format_span(most)}; "
        f"{missed:.1%} miss the window. "
        f'Suggested: attribution_window = "{setting_for(WINDOW_MARGIN * most)}"',
    )
    if early:
        yield Finding(
            "problem" if early > 0.5 else "note",
            f"{early:.1%} are over 2 minutes before their impression. "
            "Check the producers' clocks and time zones.",
        )
