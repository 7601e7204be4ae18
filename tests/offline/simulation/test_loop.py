from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from bandit_worker import Engine
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.comparisons import Milestones
from bandit_worker.offline.simulation.demo.backends import demo_config
from bandit_worker.offline.simulation.demo.website import EXPERIMENT, WORLD, next_events, start_visitors
from bandit_worker.offline.simulation.feedback import AggregateFeedback, EventFeedback
from bandit_worker.offline.simulation.loop import run_closed_loop
from bandit_worker.offline.simulation.scenarios import SCENARIOS, constant, with_newcomer
from bandit_worker.offline.simulation.trial import FirstVerdict, Trial, record_trial, summarise
from bandit_worker.offline.simulation.visitors import Visitors, as_columns
from benchmarks.regret.textbook import TEXTBOOKS, textbook_regret


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize(
    ("reward", "mean", "variance"),
    [("bernoulli", 0.2, 0.16), ("poisson", 2.5, 2.5), ("poisson", 400, 400), ("gaussian", -3, 4)],
)
def test_rewards_and_delays_are_as_the_world_says(reward, mean, variance):
    world = constant(rng(), np.array([mean]), 1e7, steps=1, step_s=7200)
    batch = Visitors(replace(world, reward=reward, deviation=2, median_delay_s=10), rng()).visit(
        0, np.ones(1)
    )
    shares, rewards = batch.clicks["count"] / batch.shown.sum(), batch.clicks["reward"]
    assert (shares @ rewards, shares @ rewards**2 - (shares @ rewards) ** 2) == pytest.approx(
        (mean, variance), rel=0.005
    )
    is_quick = batch.clicks["time"] - batch.shown_at < 10e6
    assert shares @ is_quick / shares.sum() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("reward", ["bernoulli", "poisson", "gaussian"])
@pytest.mark.slow
def test_aggregate_feedback_gives_the_same_posterior_as_single_events(reward):
    world = replace(constant(rng(), np.array([0.2, 0.3, 0.25]), 300, steps=30), reward=reward)
    world = replace(world, window_s=300, median_delay_s=30)
    settings = ExperimentConfig(pinned=dict.fromkeys(world.arms, 1 / 3))
    events, sums = (
        list(run_closed_loop(world, settings, rng(), kind))[-1].policy.arms
        for kind in (EventFeedback, AggregateFeedback)
    )
    assert sum(arm.impressions for arm in events) == world.visitors.sum()
    for one, other in zip(events, sums, strict=True):
        assert (one.impressions, one.clicks) == (other.impressions, other.clicks)
        assert one.reward == pytest.approx(other.reward)
        assert one.interval == pytest.approx(other.interval, rel=0.03)


def test_only_arms_that_exist_are_shown():
    world = with_newcomer(constant(rng(), np.array([0.1, 0.2]), 200, steps=20), 10, 0.6, replacing=1)
    trial = record_trial(world, run_closed_loop(world, ExperimentConfig(), rng()))
    assert not trial.shown[np.isnan(world.means)].any()
    assert trial.shown[-1, 2] > 0.9 * world.visitors[-1]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenarios_repeat_under_a_seed(name):
    first, again, other = (SCENARIOS[name](rng(seed)) for seed in (1, 1, 2))
    assert np.array_equal(first.means, again.means, equal_nan=True)
    assert not np.array_equal(first.visitors, other.visitors)
    assert 0 < np.nanmin(first.means) < np.nanmax(first.means) < 1


def test_the_demo_logs_true_propensities_and_sends_each_click_once_it_is_due():
    engine, visitors = Engine(demo_config(9100)), start_visitors(rng())
    policy = engine.policy(EXPERIMENT)
    shown, impressions, clicks = next_events(visitors, 300, policy)
    assert (shown.sum(), len(impressions), clicks) == (300, 300, [])
    assert {(each["arm"], each["propensity"]) for each in impressions} == {
        (arm.arm, arm.weight) for arm in policy.arms
    }
    later = visitors.arrive(0, np.ones(3), 0, end=impressions[0]["timestamp"] + 5 * 10**6)
    assert engine.process(impressions, as_columns(later, pl.Series(WORLD.arms))[1]) == []
    assert engine.events.clicks.accepted == later.clicks["count"].sum() == pytest.approx(240, abs=25)


def test_a_report_by_hand():
    world = replace(constant(rng(), np.array([0.1, 0.3]), 0, steps=2), visitors=np.array([100, 100]))
    trials = [
        Trial(world, np.array([[50, 50], [0, 100]]), FirstVerdict(60, 0), Milestones()),
        Trial(world, np.array([[50, 50], [100, 0]]), FirstVerdict(120, 2 / 3), Milestones()),
        Trial(world, np.array([[50, 50], [50, 50]]), None, Milestones()),
    ]
    report = summarise({"p": trials}, ExperimentConfig(tolerated_loss=0.01))
    assert (report.visitors, report.best_reward, report.even_split_regret) == pytest.approx((200, 60, 20))
    assert report.policies[0].model_dump(exclude={"policy", "comparisons", "stops"}) == pytest.approx(
        {
            "regret": 20,
            "regret_error": 10 / 3**0.5,
            "saved": 0,
            "best_arm_share": 0.5,
            "decided_runs": 2,
            "wrong_runs": 1,
            "median_decided_s": 120,
            "slow_decided_s": None,
        }
    )


@pytest.mark.slow
def test_adaptive_loses_less_than_every_textbook_sampler_when_clicks_are_slow():
    regrets = []
    for seed in range(8):
        world = constant(rng(seed), rng(seed).beta(12, 388, 20), 3000, steps=80, step_s=180)
        world = replace(world, median_delay_s=1200, delay_spread=0.7)
        own = record_trial(world, run_closed_loop(world, ExperimentConfig(), rng(seed))).regret()[-1]
        regrets.append([own, *(textbook_regret(world, each, rng(seed)) for each in TEXTBOOKS.values())])
    own, *rivals = np.mean(regrets, axis=0)
    assert own < 0.75 * min(rivals)
