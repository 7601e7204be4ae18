"""Divides time into epochs that widen with age, as in an exponential histogram (Datar et al., 2002)."""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, inlined, kernel
from bandit_worker.columns.numbering import distinct
from bandit_worker.core.limits import MAX_MISDATED_RUN
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.snapshot import EPOCH

# An epoch is at most an eighth as wide as it is old, which makes about 150 of them for a year.
_AGE_OVER_WIDTH = 8
_LEVELS = 64


def extents(epochs: Table) -> tuple[Ints, Ints]:
    """The first and last impression's time. An epoch may lack impressions if its arms were dropped."""
    times = np.empty((2, len(epochs)), np.int64)
    _list_extents(epochs, times)
    return times[0], times[1]


def settled_time(starts: Ints, shown: Floats | Ints, now: int) -> int:
    """A time that the traffic has surely passed. `now` may stand on misdated rows, and then fall back."""
    place = _settled_place(np.asarray(shown, np.float64), np.arange(len(shown)))
    return min(int(starts[place]), now) if place >= 0 else NEVER


def regroup(old: Table, shown: Floats, impressions: Table, clicks: Table, now: int) -> tuple[Table, Ints]:
    """Epochs that cover the old ones and the cells, and the place of each of those among them.

    `shown` has the old epochs' impressions. Spans are aligned, so they nest or are apart.
    """
    every = np.empty(len(old) + len(impressions) + len(clicks), np.int64)
    _list_spans(old, impressions, clicks, every)
    spans, which = distinct(every)
    if now > NEVER:
        # The old ones are in order already, which a stable sort is quick to find.
        _widen_settled(
            spans, spans.argsort(kind="stable"), which, shown, impressions, np.zeros(len(spans)), now
        )
    epochs, places = np.empty(len(spans), EPOCH), np.empty(len(spans), np.int64)
    count = _cover(spans, spans.argsort(kind="stable"), epochs, places)
    return epochs[:count].copy() if 2 * count < len(epochs) else epochs[:count], places[which]


def widened(starts: Ints, levels: Ints, now: int) -> tuple[Ints, Ints]:
    """The starts and levels of the epochs that these spans belong in by now."""
    spans = starts * _LEVELS + (_LEVELS - 1 - levels)
    _widen(spans, now, now)
    return spans // _LEVELS, _LEVELS - 1 - spans % _LEVELS


@inlined
def _span(start: int, level: int) -> int:
    """As one number, which sorts by start and then puts the widest first."""
    return start * _LEVELS + (_LEVELS - 1 - level)


@inlined
def _start_and_level(span: int) -> tuple[int, int]:
    return span // _LEVELS, _LEVELS - 1 - span % _LEVELS


@kernel
def _list_extents(epochs: Table, times: Ints) -> None:
    for index, epoch in enumerate(epochs):
        is_empty = epoch["first"] > epoch["last"]
        times[0, index] = epoch["start"] if is_empty else epoch["first"]
        times[1, index] = epoch["start"] if is_empty else epoch["last"]


@kernel
def _settled_place(shown: Floats, order: Ints) -> int:
    """The last in that order from which on there are too many impressions to be misdated, or -1."""
    newer = 0.0
    for index in order[::-1]:
        if (newer := newer + shown[index]) > MAX_MISDATED_RUN:
            return int(index)
    return -1


@kernel
def _list_spans(epochs: Table, impressions: Table, clicks: Table, spans: Ints) -> None:
    for index, epoch in enumerate(epochs):
        spans[index] = _span(epoch["start"], epoch["level"])
    for index, cell in enumerate(impressions, len(epochs)):
        spans[index] = _span(cell["bucket"] << cell["level"], cell["level"])
    for index, click in enumerate(clicks, len(epochs) + len(impressions)):
        spans[index] = _span(click["bucket"] << click["level"], click["level"])


@kernel
def _widen(spans: Ints, settled: int, now: int) -> None:
    for index in range(len(spans)):
        start, level = _start_and_level(spans[index])
        while True:
            width = 2 << level
            wider = start & -width
            if max(settled - wider - width, wider - now) < _AGE_OVER_WIDTH * width:
                break
            start, level = wider, level + 1
        spans[index] = _span(start, level)


@kernel
def _widen_settled(
    spans: Ints, order: Ints, which: Ints, shown: Floats, impressions: Table, totals: Floats, now: int
) -> None:
    """`which` has the span of each old epoch, and then of each cell."""
    for index in range(len(shown)):
        totals[which[index]] += shown[index]
    for index, cell in enumerate(impressions, len(shown)):
        totals[which[index]] += cell["impressions"]
    place = _settled_place(totals, order)
    _widen(spans, min(spans[place] // _LEVELS, now) if place >= 0 else NEVER, now)


@kernel
def _cover(spans: Ints, order: Ints, epochs: Table, places: Ints) -> int:
    count = end = 0
    for index in order:
        start, level = _start_and_level(spans[index])
        if not count or start >= end:
            epoch = epochs[count]
            epoch["start"], epoch["level"], epoch["first"], epoch["last"] = start, level, FOREVER, NEVER
            count += 1
        places[index], end = count - 1, max(end, start + (1 << level))
    return count
