"""The closed loop for visitors who differ: a `Selector` chooses for each, and an `Engine` learns."""

from collections.abc import Callable
from datetime import timedelta

import numpy as np
import polars as pl

from bandit_worker.bandits.diagnostics.true_regret import true_regret
from bandit_worker.client.selector import Selector
from bandit_worker.columns.kernel import Floats, Ints, table_type
from bandit_worker.config import Config
from bandit_worker.config.experiment import REGRESSION_KEYS, ExperimentConfig
from bandit_worker.core.units import EPOCH, SECOND
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.simulation.comparisons import Milestones
from bandit_worker.offline.simulation.feedback import EXPERIMENT
from bandit_worker.offline.simulation.trial import Trial, Truth
from bandit_worker.offline.simulation.visitors import START, outcomes
from bandit_worker.offline.simulation.world import ContextWorld
from bandit_worker.pipeline.engine import Engine

_MOST_AT_ONCE = 5000
_CLICK = table_type("impression_id", "timestamp", floats=("reward",))


class _Clicks:
    def __init__(self, world: ContextWorld, rng: np.random.Generator) -> None:
        self._world, self._rng, self._to_come = world, rng, np.empty(0, _CLICK)

    def due(self, ids: Ints, times: Ints, means: Floats) -> pl.DataFrame:
        """Those that have arrived by the last of these impressions, on them and on earlier ones."""
        (amounts, chances), new = outcomes(self._world, means), np.empty(len(ids), _CLICK)
        new["impression_id"], new["reward"] = ids, (amounts * self._rng.multinomial(1, chances)).sum(axis=1)
        new["timestamp"] = times + SECOND * self._rng.choice(self._world.delays_s, len(ids))
        clicks = np.sort(np.append(self._to_come, new[new["reward"] != 0]), order="timestamp")
        due, self._to_come = np.split(clicks, [clicks["timestamp"].searchsorted(times[-1], "right")])
        return pl.DataFrame(due)


def config_in(world: ContextWorld, settings: ExperimentConfig) -> Config:
    """The world sets the arms and features. Settings that are another policy's are left out."""
    foreign = {*(REGRESSION_KEYS if settings.discovers else ()), *(["priors"] * settings.is_contextual)}
    table = settings.model_dump(exclude=foreign) | {
        "arms": None if world.catalogue else world.arms,
        "reward": world.reward,
        "attribution_window": timedelta(seconds=world.window_s),
        "features": {
            name: sorted({each[name] for each in world.contexts})
            if kind == "category" and not settings.discovers
            else kind
            for name, kind in world.features.items()
        },
        "arm_features": world.catalogue.features if world.catalogue else {},
    }
    return Config.from_table({"experiments": {EXPERIMENT: table}}, f"--policy {settings.policy}")


def run_context_trial(
    world: ContextWorld,
    settings: ExperimentConfig,
    rng: np.random.Generator,
    on_step: Callable[[], None] = lambda: None,
) -> Trial:
    """With the same `rng`, every policy meets the same visitors and offers."""
    # A catalogue has no policy before its first impressions, so its offers are then served evenly.
    blank = Policy(
        experiment=EXPERIMENT, version=0, published_at=EPOCH, policy="random", arms=[], new_arm_share=1
    )
    engine, selector = Engine(config_in(world, settings)), Selector([blank], int(rng.integers(2**32)))
    clicks, columns = _Clicks(world, *rng.spawn(1)), {arm: column for column, arm in enumerate(world.arms)}
    shown, truth = np.zeros(world.means.shape, np.int64), np.zeros((len(world.means), len(Truth._fields)))
    for step, count in enumerate(world.visitors.tolist()):
        for policy in engine.status().policies:
            selector.update(policy)
        times_s = np.linspace(world.times_s[step], world.times_s[step + 1], count, endpoint=False)
        for start in range(0, count, _MOST_AT_ONCE):
            times = START + (times_s[start : start + _MOST_AT_ONCE] * SECOND).astype(np.int64)
            ids, (who, offers) = shown.sum() + np.arange(len(times)), world.requests(rng, step, len(times))
            choices = [
                selector.select(EXPERIMENT, world.contexts[visitor], world.eligible(offer))
                for visitor, offer in zip(who.tolist(), offers, strict=True)
            ]
            arms, segments = np.array([columns[each.arm] for each in choices]), world.segments[who]
            means, offered = world.rates[segments, arms], world.rates[segments[:, None], offers]
            best = offered.max(axis=1)
            lost, lost_evenly = true_regret(best, means), true_regret(best, offered.mean(axis=1))
            truth[step] += np.sum(Truth(best, lost, lost_evenly, lost == 0), axis=1)
            shown[step] += np.bincount(arms, minlength=len(columns))
            impressions = [
                vars(choice) | {"impression_id": number, "timestamp": time}
                for choice, number, time in zip(choices, ids.tolist(), times.tolist(), strict=True)
            ]
            engine.process(impressions, clicks.due(ids, times, means))
        on_step()
    return Trial(world, shown, None, Milestones(), Truth(*truth.T))
