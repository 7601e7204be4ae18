"""Two ways to feed simulated events back to the learner: one by one, or as their sufficient statistics."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config import Config
from bandit_worker.core.outcomes import OUTCOMES
from bandit_worker.core.units import SECOND
from bandit_worker.messages.events import CLICK_METRIC, STREAMS
from bandit_worker.offline.simulation.visitors import StepEvents, as_columns
from bandit_worker.offline.simulation.world import World
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.engine import Engine
from bandit_worker.pipeline.formats.evidence import (
    CLICK_CELL,
    IMPRESSION_CELL,
    Evidence,
    bucket_level,
    delay_bin,
    size_class,
)
from bandit_worker.pipeline.formats.shuffle import KEPT, ArmNames, reward_code, watched_codes

EXPERIMENT = "simulation"


class EventFeedback:
    """An `Engine` that decodes and joins every impression and click."""

    def __init__(self, world: World, config: Config) -> None:
        self.pipeline, self._arms = Engine(config), pl.Series(world.arms)
        settings = config.experiments[EXPERIMENT]
        self._id_field, metrics = settings.id_field, [settings.goal, *world.watched]
        self._metrics = None if metrics == [CLICK_METRIC] else pl.Series(metrics)

    def learn(self, batch: StepEvents) -> None:
        self.pipeline.process(*as_columns(batch, self._arms, self._id_field, self._metrics))


def _each(classify: Callable[[Any], int], values: Ints | Floats) -> Ints:
    distinct, which = np.unique(values, return_inverse=True)
    return np.array(list(map(classify, distinct.tolist())), np.int64)[which]


def arm_names(experiment: str, arms: list[str], first_key: int = 1) -> ArmNames:
    return ArmNames.of({key: (experiment, arm) for key, arm in enumerate(arms, first_key)})


class AggregateFeedback:
    """Gives the learner the sums that the join would make, so its cost does not grow with traffic."""

    def __init__(self, world: World, config: Config, table: str = EXPERIMENT) -> None:
        self.pipeline, self._batches = Driver(config), 0
        settings = config.experiments[table]
        watched = map(watched_codes(settings).get, world.watched)
        self._reward_codes = np.array([reward_code(settings), *watched])
        self._level = bucket_level(round(world.window_s * SECOND))
        self._names = arm_names(EXPERIMENT, world.arms)

    def learn(self, batch: StepEvents, names: ArmNames | None = None) -> None:
        """`names` are those of another experiment's arms."""
        names = self._names if names is None else names
        shown, groups = np.array([batch.shown - batch.kept, batch.kept]), batch.clicks
        is_kept, arms = shown.nonzero()
        impressions, clicks = np.zeros(len(arms), IMPRESSION_CELL), np.zeros(len(groups), CLICK_CELL)
        impressions["arm"], clicks["arm"] = names.keys[arms], names.keys[groups["arm"]]
        for cells, shown_at in ((impressions, batch.shown_at), (clicks, groups["shown_at"])):
            cells["level"], cells["bucket"] = self._level, shown_at >> self._level
        impressions["first"] = impressions["last"] = batch.shown_at
        impressions["reward_code"], impressions["impressions"] = self._reward_codes[0], shown[is_kept, arms]
        impressions["flags"], clicks["flags"] = KEPT * is_kept, KEPT * groups["is_kept"]
        clicks["reward_code"] = self._reward_codes[groups["metric"]]
        clicks["is_watched"] = groups["metric"] > 0
        clicks["delay_bin"] = _each(delay_bin, groups["time"] - groups["shown_at"])
        clicks["size"] = _each(size_class, groups["reward"])
        clicks["clicks"], clicks["reward"] = groups["count"], groups["count"] * groups["reward"]
        clicks["square"] = clicks["reward"] * groups["reward"]
        evidence = Evidence(
            shard=0,
            offset=self._batches,
            counts=np.zeros((len(STREAMS), len(OUTCOMES)), np.int64),
            lost_offsets=0,
            click_clock=batch.end,
            max_event_time=batch.end,
            impressions=impressions,
            clicks=clicks,
            names=names,
            reached_time=batch.end,
        )
        self._batches += 1
        self.pipeline.learn(evidence)


Feedback = EventFeedback | AggregateFeedback
