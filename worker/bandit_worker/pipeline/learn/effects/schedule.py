"""When enough has changed to repay a refit. It goes by the log alone, so that every worker agrees."""

from bandit_worker.core.units import MINUTE, SECOND
from bandit_worker.pipeline.formats.snapshot import EffectsState, Progress

_SMALL_ROWS, _SMALL_VALUES = 6000, 12_000
# By what share the impressions or clicks must grow, or else how far the click clock must move.
_GROWTH, _WAIT = 0.02, 15 * SECOND
_SEARCH_GROWTH, _SEARCH_WAIT = 0.1, 10 * MINUTE
_BACKLOG_GROWTH, _BACKLOG_IMPRESSIONS = 31, 5_000_000


def progress(state: EffectsState, clock: int) -> Progress:
    return Progress(state.impressions, state.clicks, clock)


def growth(now: Progress, then: Progress) -> float:
    return max((now.impressions + 1) / (then.impressions + 1), (now.clicks + 1) / (then.clicks + 1)) - 1


def is_small(state: EffectsState) -> bool:
    """Then each policy is fitted afresh, and does not depend on how the events were batched."""
    return state.impressions <= min(_SMALL_ROWS, _SMALL_VALUES // max(state.sample.values.shape[1], 1))


def is_at_rest(state: EffectsState, window: int) -> bool:
    """Whether no refit will be due until more samples come."""
    if is_small(state) or not (fit := state.fit):
        return is_small(state)
    return (
        not growth(progress(state, 0), fit.fitted)
        and fit.is_whole
        and fit.fitted.clock >= fit.last_time + window
    )


def is_refit_due(state: EffectsState, clock: int, is_backlog: bool) -> bool:
    if is_small(state) or not (fit := state.fit):
        return not is_small(state)
    now, then = progress(state, clock), fit.fitted
    if is_backlog:
        new = now.impressions - then.impressions
        return new >= min(_BACKLOG_GROWTH * then.impressions, _BACKLOG_IMPRESSIONS)
    # With no new events, only the misses mature, and ever more slowly.
    wait = _WAIT if growth(now, then) else max(_WAIT, then.clock - fit.last_time)
    return not fit.is_whole or growth(now, then) >= _GROWTH or clock >= then.clock + wait


def is_search_due(now: Progress, searched: Progress) -> bool:
    return growth(now, searched) >= _SEARCH_GROWTH or now.clock >= searched.clock + _SEARCH_WAIT
