"""Simulated units that come back."""

from dataclasses import replace

import numpy as np
import pytest

from bandit_worker import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.feedback import AggregateFeedback, EventFeedback
from bandit_worker.offline.simulation.loop import run_closed_loop
from bandit_worker.offline.simulation.plan import TrafficFlags, plan_simulation
from bandit_worker.offline.simulation.scenarios import constant
from bandit_worker.offline.simulation.trial import record_trial
from bandit_worker.offline.simulation.units import with_returning_units
from tests.support.shop import CHECKOUT


def rng():
    return np.random.default_rng(0)


def world_of(visits, steps, share):
    """A window lasts between five and six steps."""
    world = replace(constant(rng(), np.array([0.1, 0.3]), visits, steps, step_s=3600), window_s=5.5 * 3600)
    return world, with_returning_units(world, share)


def test_as_many_windows_open_as_with_single_units():
    (visits, world), draws, opened_at, reopened = world_of(1000, 40, 0.7), rng(), np.empty(0), 0
    for step, count in enumerate(visits.visitors):
        opened_at = np.append(opened_at, np.full(new := draws.binomial(count, 0.3), step))
        coming = np.unique(draws.integers(len(opened_at), size=count - new))
        opened_at[again := coming[opened_at[coming] < step - 5.5]] = step
        reopened += len(again)
    assert (world.returning.sum(), world.visitors.sum()) == pytest.approx(
        (reopened, reopened + len(opened_at)), rel=0.03
    )


@pytest.mark.slow
def test_sums_give_what_single_events_do():
    _, world = world_of(600, 30, 0.5)
    world = replace(world, watched={"refund": replace(world, means=world.means / 3)})
    settings = ExperimentConfig(**CHECKOUT | {"arms": world.arms, "watch": {"refund": {}}}, policy="random")
    events, sums = (
        list(run_closed_loop(world, settings, rng(), kind))[-1].policy
        for kind in (EventFeedback, AggregateFeedback)
    )
    assert sum(arm.impressions for arm in events.arms) == world.visitors.sum()
    for one, other in zip(events.arms, sums.arms, strict=True):
        assert (one.impressions, one.clicks, one.metrics) == (other.impressions, other.clicks, other.metrics)
    assert [each.metric for each in events.comparisons] == ["purchase", "refund"]
    for one, other in zip(events.comparisons, sums.comparisons, strict=True):
        assert (one.lift, *one.interval) == pytest.approx((other.lift, *other.interval), rel=0.03)


@pytest.mark.slow
def test_units_that_are_kept_on_a_worse_arm_go_on_losing():
    _, world = world_of(4000, 40, 0.9)
    table = {"attribution": "unit", "arms": world.arms, "warm_up": "10h"}
    sticky, free = (
        record_trial(
            world, run_closed_loop(world, ExperimentConfig(**table, sticky=each), rng(), AggregateFeedback)
        )
        .shown[-10:]
        .sum(axis=0)
        for each in (True, False)
    )
    assert free[0] / free.sum() < 0.12 < 0.16 < sticky[0] / sticky.sum()


def test_a_scenario_sets_aside_what_a_template_says_of_its_own_world():
    table = CHECKOUT | {"control": "old", "archive_after": "3d", "warm_up": "1h"}
    plan = plan_simulation(Config.from_table({"experiments": {"x-*": table}}), None, "steady", TrafficFlags())
    assert plan.settings == ExperimentConfig(warm_up="1h", attribution_window="1d")
