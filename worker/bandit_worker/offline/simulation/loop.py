"""The closed loop: a policy allocates visitors to arms, and their clicks change the policy."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import compress
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.simulation.feedback import EXPERIMENT, AggregateFeedback, EventFeedback, Feedback
from bandit_worker.offline.simulation.units import ReturningUnits
from bandit_worker.offline.simulation.visitors import Visitors, arm_weights
from bandit_worker.offline.simulation.world import World

_MOST_VISITORS_PER_STEP = 2500


class Step(NamedTuple):
    shown: Ints
    """[arm]"""
    policy: Policy
    """As published at the end of the step."""


def run_closed_loop(
    world: World, settings: ExperimentConfig, rng: np.random.Generator, kind: type[Feedback] | None = None
) -> Iterator[Step]:
    """The world sets the arms, the kind of reward and the window, and `settings` the rest."""
    is_small = world.visitors.mean() <= _MOST_VISITORS_PER_STEP and not settings.is_by_unit
    kind = kind or (EventFeedback if is_small else AggregateFeedback)
    live = ~np.isnan(world.means)

    def config_at(step: int) -> Config:
        arms, window = tuple(compress(world.arms, live[step])), timedelta(seconds=world.window_s)
        update = {"arms": arms, "reward": world.reward, "attribution_window": window}
        return Config(experiments={EXPERIMENT: settings.model_copy(update=update)})

    feedback, visitors = kind(world, config_at(0)), Visitors(world, rng)
    units = ReturningUnits(world, rng) if settings.sticky and world.returning is not None else None
    policy = feedback.pipeline.policy(EXPERIMENT)
    for step in range(len(live)):
        if step and (live[step] != live[step - 1]).any():
            feedback.pipeline.configure(config_at(step))
            policy = feedback.pipeline.policy(EXPERIMENT)
        assert policy
        weights = arm_weights(world, policy)
        batch = visitors.visit(step, weights, units.kept(step, weights) if units else None)
        if units:
            units.note(step, batch.shown)
        feedback.learn(batch)
        policy = feedback.pipeline.policy(EXPERIMENT)
        assert policy
        yield Step(batch.shown, policy)
