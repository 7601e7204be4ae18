"""Visitors who are shown arms and click late. They come in groups, so many cost no more than a few."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import special

from bandit_worker.columns.kernel import Floats, Ints, Table, concatenate, table_type
from bandit_worker.core.units import SECOND
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.simulation.world import World

START = 1_577_836_800 * SECOND
"""2020, since the worker refuses events from the future."""

# Clicks on `count` impressions whose ids run on from `first_id`. The goal is `metric` 0.
CLICK_GROUP = table_type(
    "arm", "step", "shown_at", "time", "first_id", "count", "metric", "is_kept", floats=("reward",)
)

_MOST_COUNTS = 40
_AMOUNTS, _AMOUNT_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)


class StepEvents(NamedTuple):
    """The events of one step. Times are in microseconds."""

    shown_at: int
    end: int
    first_id: int
    shown: Ints
    """[arm] Impressions. Their ids run on from `first_id`, arm by arm: first those that were drawn."""
    kept: Ints
    """[arm] Those among them whose unit was kept on its arm."""
    clicks: Table
    """Those that arrived during the step, in order of time."""


class Visitors:
    def __init__(self, world: World, rng: np.random.Generator, first_id: int = 0) -> None:
        self._world, self._rng, self._metrics = world, rng, [world, *world.watched.values()]
        self._delays = [(each.delays_s * SECOND).astype(np.int64) for each in self._metrics]
        self._next_id, self._clicks_to_come = first_id, np.empty(0, CLICK_GROUP)

    def visit(self, step: int, weights: Floats, kept: Ints | None = None) -> StepEvents:
        start, end = (START + round(time_s * SECOND) for time_s in self._world.times_s[step : step + 2])
        return self.arrive(self._world.visitors[step], weights, (start + end) // 2, end, step, kept)

    def arrive(
        self, count: int, weights: Floats, shown_at: int, end: int, step: int = 0, kept: Ints | None = None
    ) -> StepEvents:
        """`count` impressions at the means of that step, and all clicks that are due by `end`."""
        drawn, live, first_id = np.zeros(len(weights), np.int64), np.flatnonzero(weights), self._next_id
        kept, parts = np.zeros_like(drawn) if kept is None else kept, [self._clicks_to_come]
        drawn[live] = self._rng.multinomial(count - kept.sum(), weights[live] / weights.sum())
        for is_kept, shown in enumerate([drawn, kept] if kept.any() else [drawn]):
            for metric in range(len(self._metrics)):
                parts.append(groups := self._click(metric, step, shown_at, shown))
                groups["metric"], groups["is_kept"] = metric, is_kept
            self._next_id += int(shown.sum())
        clicks = concatenate(parts, CLICK_GROUP)
        is_due = clicks["time"] <= end
        due, self._clicks_to_come = clicks.compress(is_due), clicks.compress(~is_due)
        due = due.take(np.argsort(due["time"], kind="stable"))
        return StepEvents(shown_at, end, first_id, drawn + kept, kept, due)

    def _click(self, metric: int, step: int, shown_at: int, shown: Ints) -> Table:
        arms, world, delays = np.flatnonzero(shown), self._metrics[metric], self._delays[metric]
        rewards, probabilities = outcomes(world, world.means[step, arms])
        counts = self._rng.multinomial(shown[arms], probabilities)
        first_ids = self._next_id + np.cumsum(counts).reshape(counts.shape) - counts
        row, outcome = np.nonzero(counts * (rewards != 0))
        by_delay = self._rng.multinomial(counts[row, outcome], np.full(len(delays), 1 / len(delays)))
        first_ids = first_ids[row, outcome][:, None] + by_delay.cumsum(axis=1) - by_delay
        kind, delay = np.nonzero(by_delay)
        groups = np.empty(len(kind), CLICK_GROUP)
        groups["arm"], groups["reward"] = arms[row[kind]], rewards[row, outcome][kind]
        groups["step"], groups["shown_at"], groups["time"] = step, shown_at, shown_at + delays[delay]
        groups["first_id"], groups["count"] = first_ids[kind, delay], by_delay[kind, delay]
        return groups


def arm_weights(world: World, policy: Policy) -> Floats:
    weights = {arm.arm: arm.weight for arm in policy.arms}
    return np.array([weights.get(arm, 0.0) for arm in world.arms])


def as_columns(
    batch: StepEvents, arms: pl.Series, id_field: str = "impression_id", metrics: pl.Series | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The impressions and the clicks, with a row for each event. Without `metrics`, all are "click"."""
    groups, counts = batch.clicks, batch.clicks["count"]
    shown = np.tile(np.arange(len(arms)), 2).repeat(np.append(batch.shown - batch.kept, batch.kept))
    impressions = {
        id_field: batch.first_id + np.arange(len(shown)),
        "arm": arms.gather(shown),
        "timestamp": np.full(len(shown), batch.shown_at),
    }
    clicks = {
        id_field: (groups["first_id"] - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum()),
        "timestamp": groups["time"].repeat(counts),
        "reward": groups["reward"].repeat(counts),
    }
    if batch.kept.any():
        impressions["kept"] = np.arange(len(shown)) >= len(shown) - batch.kept.sum()
    if metrics is not None:
        clicks["metric"] = metrics.gather(groups["metric"].repeat(counts))
    return impressions, clicks


def outcomes(world: World, means: Floats) -> tuple[Floats, Floats]:
    """[arm, outcome] What an impression can earn, and with what probability."""
    means = means[:, None]
    if world.reward == "bernoulli":
        rewards, probabilities = np.array([1.0, 0.0]), np.column_stack([means, 1 - means])
    elif world.reward == "poisson" and means.max(initial=0) <= _MOST_COUNTS / 3:
        rewards = np.arange(float(_MOST_COUNTS))
        probabilities = np.exp(special.xlogy(rewards, means) - means - special.gammaln(rewards + 1))
    else:
        # Gauss-Hermite nodes: nine values with the moments of a normal, which large counts follow too.
        deviation, least = (np.sqrt(means), 0) if world.reward == "poisson" else (world.deviation, -np.inf)
        rewards = (means + deviation * _AMOUNTS).clip(least)
        probabilities = np.tile(_AMOUNT_WEIGHTS, (len(means), 1))
    totals = probabilities.sum(axis=1, keepdims=True)
    return np.broadcast_to(rewards, probabilities.shape), probabilities / totals
