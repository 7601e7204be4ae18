"""Worlds in which the best arm depends on the visitor."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.random import default_rng as rng

from bandit_worker import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.context_loop import run_context_trial
from bandit_worker.offline.simulation.plan import TrafficFlags, choose_policies, plan_simulation
from bandit_worker.offline.simulation.plot import save_plot
from bandit_worker.offline.simulation.scenarios import CONTEXT_SCENARIOS
from bandit_worker.offline.simulation.trial import summarise

FEATURES = {"country": "category", "device": ["phone", "desktop"], "age": "number"}


def plan_of(*rates, policies=None, **settings):
    table = {"arms": ["a", "b"], "policy": "contextual", "features": FEATURES} | settings
    config = Config.from_table({"experiments": {"x": table}})
    return plan_simulation(config, None, None, TrafficFlags(list(rates) or None), policies)


def shortened(world, steps, visitors):
    times_s = 600.0 * np.arange(steps + 1)
    return replace(world, times_s=times_s, visitors=np.full(steps, visitors), means=world.means[:steps])


def test_each_visitor_has_the_rates_of_the_last_segment_that_fits():
    plan = plan_of("1%,2%", "country=de:b=4%,a=3%", "country=de, age>=40:5%,6%")
    world = plan.scenario(rng())
    for context, rates in zip(world.contexts, world.rates[world.segments].tolist(), strict=True):
        in_germany = [0.05, 0.06] if context["age"] >= 40 else [0.03, 0.04]
        assert rates == (in_germany if context["country"] == "de" else [0.01, 0.02])
    assert np.bincount(world.segments) / len(world.segments) == pytest.approx([0.5, 0.25, 0.25], abs=0.02)
    assert re.search(
        r"For country=de,age>=40 \(about 2[4-6]% of visitors\): a 0.05, b 0.06", plan.description
    )


def test_the_example_has_a_segment_and_a_world_without_any_stays_as_it_was():
    plan = plan_of()
    assert re.search(r"For country=example,device=phone .*: a 0.08, b 0.04", plan.description)
    assert choose_policies(None, plan.settings, plan.has_context) == ["contextual", "adaptive", "random"]
    assert not plan_of("1%,2%", policies=["adaptive"]).has_context
    assert not plan_of(policy="adaptive").has_context


@pytest.mark.slow
def test_a_contextual_policy_learns_each_segments_winner_and_a_context_free_one_cannot(tmp_path):
    plan = plan_of("10%,50%", "device=phone:50%,10%")
    world = shortened(plan.scenario(rng()), 10, 200)
    trials = {
        name: [run_context_trial(world, plan.settings.model_copy(update={"policy": name}), rng(1))]
        for name in ("logistic-ts", "thompson")
    }
    report = summarise(trials, plan.settings)
    assert (report.best_reward, report.even_split_regret) == pytest.approx((2000 * 0.5, 2000 * 0.2))
    contextual, context_free = report.policies
    assert contextual.best_arm_share > 0.85
    assert contextual.regret == pytest.approx(2000 * 0.4 * (1 - contextual.best_arm_share))
    assert context_free.regret == pytest.approx(400, rel=0.1)
    save_plot(trials, tmp_path / "plot.svg")
    assert "the visitor's best arm" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTEXT_SCENARIOS)
def test_a_scenario_repeats_under_a_seed_and_shows_only_arms_that_exist(name):
    world = shortened(CONTEXT_SCENARIOS[name](rng(0)), 3, 100)
    first, again, other = (
        run_context_trial(world, ExperimentConfig(policy=policy), rng(1))
        for policy in ("logistic-ts", "logistic-ts", "random")
    )
    assert first.shown.tolist() == again.shown.tolist() != other.shown.tolist()
    assert first.truth().best_reward.tolist() == other.truth().best_reward.tolist()
    assert first.shown[~np.isnan(world.means)].sum() == 300
    assert other.regret()[-1] == pytest.approx(other.regret_of_even_split()[-1], rel=0.15)
