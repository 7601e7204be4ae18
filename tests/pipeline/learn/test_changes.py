"""Changes of config: how each is classed, and what the learner then does."""

import logging

import numpy as np
import pytest

from bandit_worker import Config, Selector
from bandit_worker.config.changes import classify
from bandit_worker.config.experiment import ExperimentConfig
from tests.support.events import batch, by_arm, engine_with, pass_time

FEATURES = {"country": ["de", "fr", "it"], "age": "number"}
REORDERED = {"age": "number", "country": ["it", "de", "fr"]}
CONTEXTUAL = {"policy": "lin-ts", "features": FEATURES}


def config(top=None, **settings):
    return Config.from_table({"experiments": {"x": settings}, **(top or {})})


@pytest.mark.parametrize(
    ("before", "change", "effect"),
    [
        ({}, {"reward": "gaussian"}, "afresh"),
        ({}, {"policy": "lin-ts"}, "afresh"),
        ({}, {"policy": "ucb"}, "harmless"),
        ({}, {"features": FEATURES}, "harmless"),
        ({}, {"cap": 5}, "harmless"),
        (CONTEXTUAL, {"features": REORDERED}, "harmless"),
        (CONTEXTUAL, {"features": {"age": "number"}}, "afresh"),
        (CONTEXTUAL, {"features": FEATURES | {"country": ["de", "fr"]}}, "afresh"),
        (CONTEXTUAL, {"policy": "lin-ucb"}, "harmless"),
        (CONTEXTUAL, {"policy": "logistic-ts"}, "afresh"),
        (CONTEXTUAL, {"policy": "adaptive"}, "harmless"),
        (CONTEXTUAL | {"ridge": 1}, {"raw_features": True}, "afresh"),
    ],
)
def test_each_change_of_an_experiment_has_its_class_and_is_logged(before, change, effect, caplog):
    (found,) = classify(config(**before), config(**before | change))
    assert (found.key, found.effect) == (f"experiments.x.{next(iter(change))}", effect)
    with caplog.at_level(logging.INFO):
        engine_with(**{"policy": "adaptive"} | before).configure(config(**before | change))
    assert caplog.messages == [str(found)]


def test_other_changes_are_harmless_unless_they_need_a_restart():
    top = {"kafka": {"group": "other"}, "metrics": {"port": 1}, "publish_interval": "2s"}
    effects = {each.key: each.effect for each in classify(config(), config(top))}
    assert effects == {"[kafka]": "refused", "[metrics]": "refused", "publish_interval": "harmless"}


def teach(engine, at, winners, count=300):
    """Returns the clicks, which come after the next change."""
    late = []
    for country, winner in winners.items():
        results = {arm: (count // 2 if arm == winner else count // 10, count) for arm in "ab"}
        impressions, clicks = batch(results, at=at, context={"country": country, "age": 30})
        engine.process(impressions)
        late += clicks
    return late


def winners(engine):
    selector = Selector([engine.policy("x")], seed=0)
    chosen = {
        each: [selector.select("x", {"country": each, "age": 30}).arm for _ in range(9)]
        for each in ("de", "fr")
    }
    return {country: max(arms, key=arms.count) for country, arms in chosen.items()}


def test_a_model_learns_on_whatever_the_order_of_features_and_categories():
    steady, reordered = engine_with(**CONTEXTUAL), engine_with(**CONTEXTUAL)
    for engine, features in ((steady, FEATURES), (reordered, REORDERED)):
        clicks = teach(engine, 0, {"de": "a", "fr": "b"})
        engine.configure(config(policy="lin-ts", features=features))
        engine.process(clicks=clicks)
        assert winners(engine) == {"de": "a", "fr": "b"}
        engine.process(clicks=teach(engine, 100, {"de": "b", "fr": "a"}, count=900))
        assert (winners(engine), engine.policy("x").discarded_events) == ({"de": "b", "fr": "a"}, 0)
    assert reordered.policy("x").model == steady.policy("x").model


@pytest.mark.parametrize("change", [{"features": {"country": ["de", "fr"]}}, {"policy": "logistic-ts"}])
def test_a_fresh_model_learns_from_no_click_on_an_earlier_impression_and_counts_them(change):
    engine = engine_with(**CONTEXTUAL)
    clicks = teach(engine, 0, {"de": "a", "fr": "a"})
    engine.configure(config(**CONTEXTUAL | change))
    engine.process(clicks=clicks + teach(engine, 100, {"de": "b", "fr": "b"}, count=100))
    assert (winners(engine), engine.policy("x").discarded_events) == ({"de": "b", "fr": "b"}, len(clicks))


@pytest.mark.parametrize("policy", ["adaptive", "thompson", "lin-ts"])
@pytest.mark.parametrize("reward", ["bernoulli", "poisson"])
@pytest.mark.parametrize("removed_between", [False, True])
def test_another_kind_of_reward_starts_afresh_and_keeps_the_totals(policy, reward, removed_between):
    engine = engine_with(policy=policy, reward="gaussian")
    engine.process(*batch({"b": (200, 300)}, reward=-40))
    impressions, late = batch({"a": (250, 300)}, reward=500)
    engine.process(impressions)
    if removed_between:
        engine.configure(Config.from_table({"experiments": {"y": {}}}))
    engine.configure(config(policy=policy, reward=reward))
    engine.process(clicks=late)
    assert by_arm(engine) == pytest.approx({"a": 0.5, "b": 0.5})
    engine.process(*batch({"a": (100, 1000), "b": (300, 1000)}, at=100))
    pass_time(engine, 7200)
    assert by_arm(engine, "mean") == pytest.approx({"a": 0.1, "b": 0.3}, abs=0.01)
    assert by_arm(engine)["b"] > 0.95
    assert (by_arm(engine, "impressions"), engine.policy("x").discarded_events) == (
        {"a": 1300, "b": 1300},
        250,
    )


def test_no_setting_but_those_that_start_afresh_changes_what_was_learned():
    changes = {
        "arms": ["b", "a"],
        "disabled": ["b"],
        "pinned": {"a": 0.5},
        "cap": 3,
        "attribution_window": "1h",
        "exploration_floor": 0.3,
        "epsilon": 0.5,
        "warm_up": "9d",
        "holdout": 0.2,
        "half_life": "1m",
        "retire_after": "1h",
        "tolerated_loss": 0.1,
        "exploration": 3,
        "ridge": 2,
        "batch_size": 10,
        "watch": {"refund": {}},
        "control": "b",
        "sticky": False,
    }
    others = {
        "reward",
        "arm_features",
        "goal",
        "attribution",
        "archive_after",
        "policy",
        "features",
        "raw_features",
        "priors",
    }
    assert changes.keys() | others == ExperimentConfig.model_fields.keys()
    engine = engine_with(**CONTEXTUAL)
    engine.process(clicks=teach(engine, 0, {"de": "a", "fr": "b"}))
    before = engine.policy("x").model
    for key, value in changes.items():
        engine.configure(config(**CONTEXTUAL, **{key: value}))
        engine.configure(config(**CONTEXTUAL))
        assert engine.policy("x").model == before, key


@pytest.mark.parametrize("reward", ["bernoulli", "gaussian"])
def test_a_dropped_arm_stays_in_the_lift(reward):
    engine = engine_with(reward=reward, holdout=0.5, retire_after="1d")
    for day in range(36):
        results = {"a": (20, 100)} | ({"gone": (1600, 2000)} if day == 0 else {})
        for holdout in (False, True):
            engine.process(*batch(results, at=day * 86_400, holdout=holdout))
        engine.process(*batch({"a": (0, 2)}, at=day * 86_400 + 43_200))
    assert list(by_arm(engine)) == ["a"]
    assert np.isclose(engine.policy("x").lift.difference, 0, atol=0.003)
