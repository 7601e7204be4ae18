"""The checks that every policy passes, for every kind of reward."""

from datetime import UTC, datetime
from typing import get_args

import numpy as np
import pytest

from bandit_worker import Selector, check_policy
from bandit_worker.config.experiment import Reward
from bandit_worker.config.policies import BUILT_IN_POLICIES
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.learn.learner import Learner
from tests.support.events import batch, by_arm, engine_with, pass_time, settled

RESULTS = {"a": (20, 200), "b": (30, 200), "c": (5, 100)}


KINDS = [
    (policy, reward)
    for policy, spec in BUILT_IN_POLICIES.items()
    for reward in get_args(Reward)
    if spec.link != "logit" or reward == "bernoulli"
]


@pytest.fixture(params=KINDS, ids="-".join)
def settings(request):
    return dict(zip(("policy", "reward"), request.param, strict=True))


def test_weights_sum_to_one_and_respect_the_floor(settings):
    arms = settled(RESULTS, exploration_floor=0.06, **settings).policy("x").arms
    assert [sum(arm.weight for arm in arms), sum(arm.p_best for arm in arms)] == pytest.approx(
        [1, 1], abs=1e-12
    )
    assert all(arm.weight >= 0.02 - 1e-12 and arm.interval[0] < arm.mean < arm.interval[1] for arm in arms)


@pytest.mark.parametrize(("policy", "reward"), KINDS)
def test_it_passes_the_shipped_checks(policy, reward):
    check_policy(policy, [reward])


def test_results_repeat_however_the_events_are_batched(settings):
    batches = [batch(RESULTS, at=600 * number, span=600) for number in range(12)]
    stepwise, at_once = engine_with(**settings), engine_with(**settings)
    for impressions, clicks in batches:
        stepwise.process(impressions, clicks)
        stepwise.policy("x")
    at_once.process(*([event for each in batches for event in each[stream]] for stream in range(2)))
    for field in ("weight", "mean", "p_best"):
        assert by_arm(stepwise, field) == pytest.approx(by_arm(at_once, field), rel=1e-9)


def test_with_no_data_or_one_arm_there_is_nothing_to_choose(settings):
    assert by_arm(engine_with(arms=["a", "b"], **settings)) == pytest.approx({"a": 0.5, "b": 0.5})
    assert by_arm(settled({"a": (1, 1)}, **settings)) == {"a": 1}


@pytest.mark.parametrize(
    ("policy", "reward"), [each for each in KINDS if BUILT_IN_POLICIES[each[0]].is_contextual]
)
def test_a_contextual_policy_picks_the_best_arm_for_each_context_also_once_restored(policy, reward):
    """All arms have the same rate overall."""
    winners = {"a": {"age": 20, "device": "phone"}, "b": {"age": 60, "device": "phone"}}
    winners["c"] = {"age": 40, "device": "desktop"}
    features = {"age": "number", "device": ["phone", "desktop"]}
    engine, selector = engine_with(policy=policy, reward=reward, features=features), Selector(seed=0)
    for winner, context in winners.items():
        results = {arm: (150 if arm == winner else 30, 300) for arm in winners}
        engine.process(*batch(results, context=context))
    pass_time(engine, 7200)
    restored = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(engine._driver.learner.snapshot())))
    for published in (engine.policy("x"), restored.policy("x", datetime.now(UTC))):
        selector.update(published)
        for winner, context in winners.items():
            assert [selector.select("x", context).arm for _ in range(100)].count(winner) >= 97


def test_a_restored_state_behaves_the_same(settings):
    original, restored, moment = settled(RESULTS, **settings), settled(RESULTS, **settings), datetime.now(UTC)
    restored._driver.learner = Learner(
        1, SNAPSHOT.decode(SNAPSHOT.encode(original._driver.learner.snapshot()))
    )
    assert restored._driver.learner.policy("x", moment) == original._driver.learner.policy("x", moment)
    more = batch({"a": (9, 30), "new": (4, 25)}, at=7300)
    for engine in (original, restored):
        engine.process(*more)
    assert restored._driver.learner.policy("x", moment) == original._driver.learner.policy("x", moment)


def test_a_clear_winner_gets_the_most(settings):
    weights = by_arm(settled({"a": (100, 1000), "b": (600, 1000)}, **settings))
    assert weights["b"] == 0.5 if settings["policy"] == "random" else weights["b"] > 0.94


@pytest.mark.parametrize("scale", [1e-9, 1e12])
@pytest.mark.parametrize("policy", [each for each in BUILT_IN_POLICIES if (each, "gaussian") in KINDS])
def test_the_unit_of_an_amount_does_not_matter(policy, scale):
    found = []
    for reward in (1.0, scale):
        engine = engine_with(policy=policy, reward="gaussian")
        engine.process(*batch(RESULTS, reward=reward))
        pass_time(engine, 7200)
        found.append(
            np.array([(arm.weight, arm.p_best, arm.mean / reward) for arm in engine.policy("x").arms])
        )
    assert found[1] == pytest.approx(found[0], rel=1e-5, abs=1e-9)
