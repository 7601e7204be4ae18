"""An experiment's metrics: the watched ones' totals, and each arm's comparison with the control."""

import math
from collections.abc import Callable

import numpy as np

from bandit_worker.bandits.diagnostics.comparisons import ERROR_RATE
from bandit_worker.columns.kernel import Bools, Floats, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.limits import MAX_COMPARISONS
from bandit_worker.core.units import NEVER, micros
from bandit_worker.messages.policy import Comparison
from bandit_worker.pipeline.formats.shuffle import DISCOUNTED, HOLDOUT, KEPT, reward_code, watched_codes
from bandit_worker.pipeline.formats.snapshot import ExperimentState, MetricState
from bandit_worker.pipeline.learn import lifecycle, strata
from bandit_worker.pipeline.learn.capping import common_cap
from bandit_worker.pipeline.learn.clocks import EventClocks

Clocks = Callable[[str], int]
"""For a metric, the time up to which its clicks have been read."""

# Slots of 8 seconds, or of 67 where no one asked for comparisons, so that they take little memory there.
_FINEST_LEVEL, _FINEST_LEVEL_UNASKED = 23, 26


def configure(state: ExperimentState, before: ExperimentConfig, settings: ExperimentConfig, now: int) -> None:
    """Call once the config's arms have been added. A metric that starts counts impressions from now on."""
    names, control = state.names, settings.control_arm
    is_restart = before.subject != settings.subject or before.is_contextual != settings.is_contextual
    is_compared = settings.is_compared and control in lifecycle.known_arms(settings)
    since = min(int(state.arms["last_seen"].max(initial=NEVER)), now) + 1
    old, state.metrics = state.metrics, {}
    for name, code in ({settings.goal: reward_code(settings)} | watched_codes(settings)).items():
        metric = old.get(name)
        if metric is None or metric.reward_code != code or (name == before.goal) != (name == settings.goal):
            metric = MetricState(code, np.zeros((len(names), 2)))
        if is_restart or not is_compared:
            metric.strata = None
        if metric.strata and before.control_arm != control:
            columns = {arm: column for column, arm in enumerate(names)}
            strata.change_control(
                metric.strata, columns.get(before.control_arm or "", -1), columns[control or ""]
            )
        if is_compared:
            metric.strata = metric.strata or strata.new_strata(len(names), since)
            finest = _FINEST_LEVEL if settings.wants_comparisons else _FINEST_LEVEL_UNASKED
            strata.set_window(metric.strata, micros(settings.attribution_window), finest)
        if is_compared or name != settings.goal:
            state.metrics[name] = metric


def add_watched(state: ExperimentState, clicks: Table, clicked: Ints) -> None:
    """To the totals, which take every click that was accepted."""
    for metric in state.metrics.values():
        own = (clicks["reward_code"] == metric.reward_code) & (clicks["flags"] & DISCOUNTED == 0)
        for total, field in zip(metric.totals.T, ("clicks", "reward"), strict=True):
            total += np.bincount(clicked[own], clicks[field][own], len(total))


def add(
    state: ExperimentState,
    settings: ExperimentConfig,
    shown: tuple[Table, Ints],
    earned: tuple[Table, Ints],
    watched: tuple[Table, Ints],
) -> None:
    """Cells with their arms' columns: the impressions, the goal's clicks, and the other metrics'."""
    # Only fresh draws can be compared. Outside its holdout, a contextual policy gives arms unlike visitors.
    flags = (KEPT | HOLDOUT, HOLDOUT) if settings.is_contextual else (KEPT, 0)
    for name, metric in state.metrics.items():
        if metric.strata is None:
            continue
        if name == settings.goal:
            clicks, kind = earned, settings.reward
        else:
            own = watched[0]["reward_code"] == metric.reward_code
            clicks, kind = (watched[0][own], watched[1][own]), settings.watch[name].reward
        strata.add_cells(metric.strata, *shown, *clicks, *flags, has_amounts=kind != "bernoulli")


def fold(state: ExperimentState, settings: ExperimentConfig, clocks: EventClocks) -> None:
    for name, metric in state.metrics.items():
        closed = clocks.closed(name)
        if metric.strata and strata.has_block_to_fold(metric.strata, closed):
            strata.fold(metric.strata, state.names.index(settings.control_arm or ""), closed)


def cap_of(state: ExperimentState, settings: ExperimentConfig, name: str) -> float:
    """Of a metric that is compared."""
    own = state.metrics[name].strata
    assert own is not None
    return common_cap(own.sizes, settings.watch.get(name, settings).cap, settings.is_by_unit)


def lifts(state: ExperimentState, settings: ExperimentConfig, name: str, clock: int) -> Floats | None:
    """[arm, (lift, low, high)] The error rate is shared out among all arms and metrics (Bonferroni)."""
    if (metric := state.metrics.get(name)) is None or metric.strata is None:
        return None
    error_rate = ERROR_RATE / (len(state.metrics) * max(len(state.names) - 1, 1))
    control, window = state.names.index(settings.control_arm or ""), micros(settings.attribution_window)
    return strata.lifts(metric.strata, control, clock, cap_of(state, settings, name), window, error_rate)


def published(
    state: ExperimentState, settings: ExperimentConfig, order: list[int], by_metric: dict[str, Floats]
) -> list[Comparison]:
    """Those with a finite interval. If there are too many, those that are the furthest from no lift."""
    found: list[tuple[str, str, float, float, float]] = []
    for metric, table in by_metric.items():
        rows = table.tolist()
        for at in order:
            lift, low, high = rows[at]
            if math.isfinite(lift + low + high):
                found.append((metric, state.names[at], lift, low, high))
    if len(found) > MAX_COMPARISONS:
        margins = np.array([max(low, -high) for *_, low, high in found])
        found = [found[at] for at in np.sort((-margins).argsort(kind="stable")[:MAX_COMPARISONS])]
    caps = {name: cap for name in by_metric if (cap := cap_of(state, settings, name)) < math.inf}
    return [
        Comparison(
            metric=metric,
            arm=arm,
            lift=lift,
            interval=(low, high),
            significant=low > 0 or high < 0,
            cap=caps.get(metric),
        )
        for metric, arm, lift, low, high in found
    ]


def exclude(state: ExperimentState, since: int, until: int) -> None:
    """Take the impressions of that span out of the comparisons. The totals stay."""
    for metric in state.metrics.values():
        if metric.strata:
            strata.exclude(metric.strata, since, until)


def add_arms(state: ExperimentState, count: int) -> None:
    for metric in state.metrics.values():
        metric.totals = np.pad(metric.totals, ((0, count), (0, 0)))
        if metric.strata:
            strata.add_arms(metric.strata, count)


def keep_arms(state: ExperimentState, keep: Bools) -> None:
    for metric in state.metrics.values():
        metric.totals = metric.totals[keep]
        if metric.strata:
            strata.keep_arms(metric.strata, keep)
