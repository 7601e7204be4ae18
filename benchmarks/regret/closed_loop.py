"""One run of a policy through the real learner, with what it published set against the truth."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.simulation.feedback import AggregateFeedback
from bandit_worker.offline.simulation.loop import Step, run_closed_loop
from bandit_worker.offline.simulation.trial import record_trial
from bandit_worker.offline.simulation.world import World

FIRST_STEPS = 60


class Run(NamedTuple):
    regret: float
    estimated_regret: float
    interval_held: bool
    """Whether the last `regret_interval` held the true regret."""
    coverage: float
    """The share of the served arms' intervals that held the true mean, over time."""
    decided_loss: float
    """The true loss of the first `decided` leader, as a share of the best mean. NaN if there was none."""


def coarsened(world: World, every: int, after: int) -> tuple[World, np.ndarray]:
    """To save time, steps after the first ones are joined unless the arms change. Also gives their gaps."""
    steps, live = np.arange(len(world.means)), ~np.isnan(world.means)
    arms_change = np.append(True, (live[1:] != live[:-1]).any(axis=1))
    starts = np.flatnonzero((steps < after) | (steps % every == 0) | arms_change)
    weights = world.visitors[:, None] + 1e-9
    means, gaps = (
        np.add.reduceat(each * weights, starts) / np.add.reduceat(weights, starts)
        for each in (world.means, world.gaps)
    )
    times_s = np.append(world.times_s[starts], world.times_s[-1])
    coarse = replace(world, times_s=times_s, visitors=np.add.reduceat(world.visitors, starts), means=means)
    return coarse, gaps


def run_policy(
    world: World,
    settings: ExperimentConfig,
    rng: np.random.Generator,
    every: int = 1,
    after: int = FIRST_STEPS,
) -> Run:
    coarse, gaps = coarsened(world, every, after)
    return summarise(coarse, gaps, list(run_closed_loop(coarse, settings, rng, AggregateFeedback)))


def summarise(world: World, gaps: np.ndarray, played: list[Step]) -> Run:
    trial, last = record_trial(world, played), played[-1].policy
    regret, (low, high) = float((trial.shown * gaps).sum()), last.regret_interval or (np.nan, np.nan)
    held = [
        _coverage(step.policy, dict(zip(world.arms, truth, strict=True)))
        for step, truth in zip(played, world.means.tolist(), strict=True)
    ]
    return Run(
        regret=regret,
        estimated_regret=last.estimated_regret,
        interval_held=low <= regret <= high,
        coverage=float(np.average(held, weights=np.diff(world.times_s))),
        decided_loss=trial.decision.loss if trial.decision else np.nan,
    )


def _coverage(policy: Policy, truth: dict[str, float]) -> float:
    served = [arm for arm in policy.arms if arm.weight]
    return sum(arm.interval[0] <= truth[arm.arm] <= arm.interval[1] for arm in served) / len(served)
