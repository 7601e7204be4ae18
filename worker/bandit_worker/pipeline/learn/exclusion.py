"""Takes the impressions of a span of time, with their clicks, out of all that was learned from them."""

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import micros
from bandit_worker.pipeline.formats.evidence import bucket_level
from bandit_worker.pipeline.formats.snapshot import ExperimentState
from bandit_worker.pipeline.learn import comparisons, history
from bandit_worker.pipeline.learn.epochs import extents

Span = tuple[int, int]
"""From a time until before another."""


def widened(state: ExperimentState, settings: ExperimentConfig, span: Span) -> Span:
    """The least that can be taken out, since the history keeps only the sums of each epoch."""
    width = 1 << bucket_level(micros(settings.attribution_window))
    since, until = span[0] // width * width, -(-span[1] // width) * width
    first, last = extents(state.history.epochs)
    touched = (first < until) & (last >= since)
    since, until = int(first[touched].min(initial=since)), int((last[touched] + 1).max(initial=until))
    return since // width * width, -(-until // width) * width


def take_out(state: ExperimentState, span: Span) -> bool:
    """`span` has been widened. Returns whether a regression must start again, since it has summed it."""
    first, last = extents(state.history.epochs)
    history.keep_epochs(state.history, (first >= span[1]) | (last < span[0]))
    comparisons.exclude(state, *span)
    if not (context := state.context):
        return False
    context.waiting = context.waiting.where(outside(context.waiting.rows["time"], [span]))
    is_kept = outside(context.reservoir.rows["time"], [span])
    context.impressions = round(context.impressions * is_kept.sum() / max(len(is_kept), 1))
    context.reservoir = context.reservoir.where(is_kept)
    return any(each.first < span[1] and each.last >= span[0] for each in context.statistics)


def with_span(spans: list[Span], new: Span) -> list[Span]:
    merged: list[Span] = []
    for since, until in sorted([*spans, new]):
        if merged and since <= merged[-1][1]:
            since, until = merged[-1][0], max(merged.pop()[1], until)
        merged.append((since, until))
    return merged


def outside(times: Ints, spans: list[Span]) -> Bools:
    return np.asarray(np.ravel(spans).searchsorted(times, "right") % 2 == 0)


def cells_outside(cells: Table, arms: Ints, spans: list[Span]) -> tuple[Table, Ints]:
    keep = outside(cells["bucket"] << cells["level"], spans)
    return cells[keep], arms[keep]
