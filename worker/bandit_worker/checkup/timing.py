"""What a sample says about the join: how many clicks find an impression, how late, and the disorder."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np

from bandit_worker.checkup.finding import Finding
from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.config import Config
from bandit_worker.config.durations import format_duration
from bandit_worker.ingest.records import Rows
from bandit_worker.join.attribution import EARLY
from bandit_worker.units import DAY, HOUR, MINUTE, SECOND, micros

_ROUND_SPANS = [
    *(count * MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 3, 7, 14, 30)),
]
_SOME_MISSED = 0.02


def _spoken(span: float) -> str:
    for size, unit in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m")):
        if span >= size:
            return f"{span / size:.3g}{unit}"
    return f"{span / SECOND:.3g}s"


def _setting_for(span: float) -> str:
    rounded = next((each for each in _ROUND_SPANS if each >= span), _ROUND_SPANS[-1])
    return format_duration(timedelta(microseconds=rounded))


def join_findings(rows: Rows, complete_from: int) -> Iterator[Finding]:
    """The sample holds every impression from `complete_from` on."""
    impressions = rows.impressions[np.argsort(rows.impressions["id_low"], kind="stable")]
    # An earlier click's impression may be older than the sample.
    clicks = rows.clicks[rows.clicks["time"] >= complete_from + impressions["window"].max()]
    if not len(clicks):
        clicks = rows.clicks[rows.clicks["time"] >= complete_from]
        yield Finding(
            "note",
            "The sample is shorter than the window, so it understates the share that joins and the delays.",
        )
    if not len(clicks):
        return
    matches = impressions[impressions["id_low"].searchsorted(clicks["id_low"]).clip(max=len(impressions) - 1)]
    found = matches["id_low"] == clicks["id_low"]
    if not found.any():
        yield Finding(
            "problem",
            f"None of {len(clicks):,} clicks has the id of an impression. "
            "Compare the two impression_id above.",
        )
        return
    yield Finding(
        "ok" if found.mean() > 0.9 else "note",
        f"{found.mean():.1%} of {len(clicks):,} clicks join an impression.",
    )
    yield from _delay_findings((clicks["time"] - matches["time"])[found], matches["window"][found])


def _delay_findings(delays: Ints, windows: Ints) -> Iterator[Finding]:
    median, most = np.quantile(delays.clip(0), [0.5, 0.99])
    missed, early = np.mean(delays > windows), np.mean(delays < -EARLY)
    yield Finding(
        "note" if missed > _SOME_MISSED else "ok",
        f"Half of them come within {_spoken(median)} and 99% within {_spoken(most)}; "
        f"{missed:.1%} miss the window. "
        f'Suggested: attribution_window = "{_setting_for(1.2 * most)}"',
    )
    if early:
        yield Finding(
            "problem" if early > 0.5 else "note",
            f"{early:.1%} are over 2 minutes before their impression. "
            "Check the producers' clocks and time zones.",
        )


def _lags(table: Table) -> Ints:
    """How far each row trails its partition's progress, which no one or two rows can move."""
    times = table["time"][np.argsort(table["offset"])]
    agreed = np.minimum(np.minimum(times[2:], times[1:-1]), times[:-2])
    return np.asarray((np.maximum.accumulate(agreed)[:-1] - times[3:]).clip(0))


def disorder_findings(rows: Rows, config: Config) -> Iterator[Finding]:
    tables = [
        table[table["source"] == source]
        for table in (rows.impressions, rows.clicks)
        for source in np.unique(table["source"])
    ]
    lags = np.concatenate([np.zeros(1, np.int64), *map(_lags, tables)])
    late = np.mean(lags > micros(config.allowed_lateness))
    yield Finding(
        "note" if late else "ok",
        f"Records are up to {_spoken(lags.max())} out of order; {late:.2%} may be late. "
        f'Suggested: allowed_lateness = "{_setting_for(2 * np.quantile(lags, 0.9999))}" or more',
    )
