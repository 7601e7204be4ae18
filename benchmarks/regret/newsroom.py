"""Many tests under one template and one real learner, one after another or overlapping."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import numpy as np
import polars as pl

from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.simulation.feedback import AggregateFeedback, arm_names
from bandit_worker.offline.simulation.loop import Step
from bandit_worker.offline.simulation.visitors import StepEvents, Visitors, arm_weights, as_columns
from bandit_worker.offline.simulation.world import World
from bandit_worker.pipeline.engine import Engine
from benchmarks.regret.closed_loop import Run, summarise

TEMPLATE = "test-*"


class Sums:
    """Hands the learner the sums that the join would make."""

    def __init__(self, world: World, config: Config) -> None:
        self._feedback = AggregateFeedback(world, config, TEMPLATE)
        self.pipeline = self._feedback.pipeline

    def learn(self, number: int, world: World, batch: StepEvents) -> Policy:
        self._feedback.learn(batch, arm_names(f"test-{number}", world.arms, first_key=1 + (number << 16)))
        return self.pipeline.policy(f"test-{number}")


class Events:
    """Hands an `Engine` each impression and click."""

    def __init__(self, world: World, config: Config) -> None:
        self.pipeline = Engine(config)

    def learn(self, number: int, world: World, batch: StepEvents) -> Policy:
        impressions, clicks = as_columns(batch, pl.Series(world.arms))
        self.pipeline.process(
            pl.DataFrame(impressions).with_columns(experiment=pl.lit(f"test-{number}")), clicks
        )
        return self.pipeline.policy(f"test-{number}")


def template_config(world: World, settings: ExperimentConfig) -> Config:
    update = {"reward": world.reward, "attribution_window": timedelta(seconds=world.window_s)}
    return Config(experiments={TEMPLATE: settings.model_copy(update=update)})


def play(
    worlds: Sequence[World],
    feedback: Sums | Events,
    rng: Callable[[int], np.random.Generator],
    first: int = 0,
) -> Iterator[tuple[int, list[Step]]]:
    """Each test's number, from `first`, and its steps, as it ends. Its first step is split evenly."""
    steps = sorted(
        (time, number, step)
        for number, world in enumerate(worlds, first)
        for step, time in enumerate(world.times_s[1:])
    )
    live = {}
    for _, number, step in steps:
        world = worlds[number - first]
        if not step:
            live[number] = Visitors(world, rng(number), first_id=number << 32), []
        visitors, played = live[number]
        weights = arm_weights(world, played[-1].policy) if played else np.ones(len(world.arms))
        batch = visitors.visit(step, weights)
        played.append(Step(batch.shown, feedback.learn(number, world, batch)))
        if len(played) == len(world.means):
            yield number, live.pop(number)[1]


def run_template(
    worlds: Sequence[World],
    settings: ExperimentConfig,
    rng: Callable[[int], np.random.Generator],
    kind: type[Sums | Events] = Sums,
) -> list[Run]:
    feedback = kind(worlds[0], template_config(worlds[0], settings))
    runs = {at: summarise(worlds[at], worlds[at].gaps, played) for at, played in play(worlds, feedback, rng)}
    return [runs[at] for at in range(len(worlds))]
