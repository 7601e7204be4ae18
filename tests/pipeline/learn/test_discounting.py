"""No handful of units steers a policy, and honest ones are left alone."""

from datetime import UTC, datetime
from itertools import count

import numpy as np
import pytest

from bandit_worker.pipeline.formats.checkpoint import CHECKPOINT
from bandit_worker.pipeline.formats.evidence import EVIDENCE, Tick
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.join.shard import Shard
from bandit_worker.pipeline.learn import discounting
from bandit_worker.pipeline.learn.learner import Learner, configure_record
from benchmarks.bots import SCENARIOS, Scenario, run
from tests.support.events import batch, by_arm, click, engine_with, pass_time, shown

BOTH, IMPRESSION, CLICK = ("impression", "click"), ("impression",), ("click",)
_ids = count()


def visits(units, arms, rewards, at=0, named_by=BOTH, context=None, **more):
    """One impression for each, over a minute, with a click where its reward is not 0."""
    impressions, clicks = [], []
    for number, (unit, arm, reward) in enumerate(zip(units, arms, rewards, strict=True)):
        name, time = f"visit-{next(_ids)}", at + 60 * number / len(units)
        unit_of = {event: str(unit) if event in named_by else None for event in BOTH}
        impressions.append(shown(name, time, arm, unit_id=unit_of["impression"], context=context))
        if reward:
            fields = {"reward": float(reward), "unit_id": unit_of["click"], "click_id": name}
            clicks.append(click(name, time + 1, **fields, **more))
    return impressions, clicks


def people(at=0, size=3000, units=None, **more):
    """Arm a earns 10%, and b 4%."""
    rng = np.random.default_rng(at)
    is_a = rng.random(size) < 0.5
    units = rng.integers(5000, size=size) if units is None else units
    return visits(units, np.where(is_a, "a", "b"), rng.random(size) < np.where(is_a, 0.1, 0.04), at, **more)


def bots(at=0, size=300, number=1, arm="b", reward=1, **more):
    return visits([f"bot-{each % number}" for each in range(size)], [arm] * size, [reward] * size, at, **more)


def after(*minutes, **settings):
    """Each minute is a list of traffic, which is given in one batch."""
    engine = engine_with(**{"arms": ["a", "b"]} | settings)
    for parts in minutes:
        tables = ([row for part in parts for row in part[stream]] for stream in (0, 1))
        assert not engine.process(*(sorted(rows, key=lambda row: row["timestamp"]) for rows in tables))
    pass_time(engine, 7200)
    return engine


def discounted(engine):
    return {arm.arm: (arm.discounted_impressions, arm.discounted_reward) for arm in engine.policy("x").arms}


@pytest.mark.parametrize("named_by", [BOTH, IMPRESSION, CLICK])
@pytest.mark.parametrize("reward", ["bernoulli", "poisson", "gaussian"])
@pytest.mark.parametrize("number", [1, 10])
def test_bots_teach_nothing_and_are_in_the_totals(named_by, reward, number):
    honest = people(named_by=named_by)
    clean = after([honest], reward=reward)
    engine = after([honest, bots(size=600, number=number, named_by=named_by)], reward=reward)
    assert by_arm(engine, "mean") == pytest.approx(by_arm(clean, "mean"))
    assert by_arm(engine)["a"] > 0.99
    assert discounted(engine) == {"a": (0, 0), "b": (600, 600)}
    for total in ("impressions", "clicks", "reward"):
        assert by_arm(engine, total)["b"] == by_arm(clean, total)["b"] + 600
    assert engine.policy("x").discarded_events == 0


def test_what_a_bot_did_before_it_was_found_is_withdrawn():
    honest = [people(60 * minute, 500) for minute in range(8)]
    minutes = [[each, bots(60 * minute, 2)] for minute, each in enumerate(honest)]
    assert discounted(after(*minutes[:2]))["b"] == (0, 0)
    engine, clean = after(*minutes), after(*([each] for each in honest))
    assert discounted(engine)["b"] == (16, 16)
    assert by_arm(engine, "mean") == pytest.approx(by_arm(clean, "mean"))


def test_what_a_reset_has_forgotten_is_not_withdrawn_again():
    def means(*parts):
        engine = engine_with(arms=["a", "b"])
        engine.process(*people())
        for part in parts[:1]:
            engine.process(*part)
        engine.control("x", "reset")
        for part in (people(600), *parts[1:]):
            engine.process(*part)
        pass_time(engine, 7200)
        return by_arm(engine, "mean")

    assert means(bots(size=2), bots(600)) == pytest.approx(means())


def test_a_bot_stands_out_among_events_without_units():
    assert discounted(after([people(named_by=()), bots()]))["b"] == (300, 300)


def test_a_crawler_that_has_left_is_found_once_its_clicks_are_overdue():
    crawler = visits(["crawler"] * 3000, ["a"] * 3000, [0] * 3000, at=61)
    engine = after([people()], [crawler])
    assert discounted(engine) == {"a": (3000, 0), "b": (0, 0)}
    assert by_arm(engine)["a"] > 0.99


def test_a_heavy_user_whose_clicks_are_on_their_way_is_no_crawler():
    impressions, clicks = people(60, units=["keen"] * 3000)
    assert discounted(after([people()], [(impressions, [])], [([], clicks)])) == {"a": (0, 0), "b": (0, 0)}


@pytest.mark.parametrize("amount", [1e20, -1e4])
def test_a_bot_that_buys_no_more_often_than_others_is_found_by_its_amounts(amount):
    honest, rewards = people(), [amount * (each % 20 == 0) for each in range(600)]
    engine = after([honest, visits(["bot"] * 600, ["b"] * 600, rewards)], reward="gaussian")
    assert by_arm(engine, "mean") == pytest.approx(by_arm(after([honest], reward="gaussian"), "mean"))


@pytest.mark.parametrize("named_by", [IMPRESSION, CLICK])
def test_a_correction_goes_where_its_click_went(named_by):
    honest, (impressions, clicks) = people(named_by=named_by), bots(reward=50, named_by=named_by)
    later = {"timestamp": clicks[-1]["timestamp"] + 1, "unit_id": None, "reward": 20.0}
    corrections = ([], [each | later for each in clicks])
    engine = after([honest, (impressions, clicks)], [corrections], reward="gaussian")
    assert discounted(engine)["b"] == (300, 6000)
    assert by_arm(engine, "mean") == pytest.approx(by_arm(after([honest], reward="gaussian"), "mean"))


@pytest.mark.parametrize("named_by", [BOTH, CLICK])
def test_bots_cannot_trip_a_guardrail(named_by):
    def guarded(named_by):
        traffic = [people(), people(1, metric="complaint", named_by=named_by)]
        traffic.append(bots(size=1000, number=10, metric="complaint", named_by=named_by))
        return after(traffic, watch={"complaint": {"max_lift": 0.1}}).policy("x").arms[1]

    arm, unprotected = guarded(named_by), guarded(())
    assert (arm.status, unprotected.status) == ("serving", "stopped")
    assert arm.metrics == unprotected.metrics


@pytest.mark.parametrize("policy", ["lin-ts", "logistic-ts"])
@pytest.mark.parametrize("named_by", [BOTH, CLICK])
def test_a_contextual_model_leaves_bots_out(policy, named_by):
    more = {"named_by": named_by, "context": {"mobile": "yes"}}
    minutes = [
        [people(60 * at, **more), bots(60 * at, size, 10, **more)] for at, size in enumerate([20, 900])
    ]
    settings = {"policy": policy, "features": {"mobile": ["yes", "no"]}}
    engine, clean = after(*minutes, **settings), after(*(each[:1] for each in minutes), **settings)
    # The intercept and the category's coefficient are only known together.
    fitted, expected = (
        [sum(arm.coefficients) for arm in each.policy("x").model.arms] for each in (engine, clean)
    )
    # Laplace's approximation was made while 20 of the bots' clicks counted: allow half a standard error.
    assert fitted == pytest.approx(expected, abs=0.05 if policy == "logistic-ts" else 1e-3)
    assert by_arm(engine)["a"] > 0.99


@pytest.mark.parametrize("named_by", [BOTH, CLICK])
def test_heavy_honest_users_are_left_alone(named_by):
    units = np.random.default_rng(1).zipf(1.2, 20_000)  # the first has a sixth of the traffic
    engine = after([people(size=len(units), units=units, named_by=named_by)])
    assert discounted(engine) == {"a": (0, 0), "b": (0, 0)}


@pytest.mark.parametrize("users", [1, 5, 50])
def test_a_small_population_teaches_however_its_members_differ(users):
    numbers = np.arange(2000)
    engine = after([visits(numbers % users, ["b"] * len(numbers), numbers % users % 10 == 0)])
    assert discounted(engine)["b"] == (0, 0)


def test_without_a_cap_every_unit_teaches():
    engine = after([people(), bots()], cap="none")
    assert discounted(engine)["b"] == (0, 0)
    assert by_arm(engine)["b"] > 0.99


def test_a_unit_experiment_shows_the_units_that_came_back():
    impressions = [shown(None, 0, unit_id=unit, kept=unit > 6) for unit in range(10)]
    clicks = [click(None, 1, unit_id=unit) for unit in (0, 8)]
    assert discounted(after([(impressions, clicks)], attribution="unit"))["a"] == (3, 1)


@pytest.mark.parametrize("number", [1, 3, 10])
@pytest.mark.parametrize("reward", ["bernoulli", "poisson", "gaussian"])
def test_a_handful_cannot_steer_a_unit_experiment(reward, number):
    honest, handful = people(units=range(3000)), bots(size=100 * number, number=number, reward=30)
    clean, engine = (after(each, attribution="unit", reward=reward) for each in ([honest], [honest, handful]))
    assert by_arm(engine, "impressions")["b"] == by_arm(clean, "impressions")["b"] + number
    assert by_arm(engine, "mean")["b"] < 1.4 * by_arm(clean, "mean")["b"]
    assert by_arm(engine, "p_best")["a"] > 0.99


def test_events_without_units_take_no_room():
    driver = after([batch({"a": (5, 50)})])._driver
    assert driver.learner.snapshot().discounts is None
    assert not len(driver.shard._memory.units)


def test_only_recent_events_are_kept_and_a_bot_is_left_out_all_the_same(monkeypatch):
    monkeypatch.setattr(discounting, "MAX_TRACE_BYTES", 300_000)
    engine = after([people(), bots(size=2)], [people(60)], [people(120), bots(120)])
    assert sum(each.nbytes for each in engine._driver.learner.snapshot().discounts.recent) <= 300_000
    assert discounted(engine)["b"] == (300, 300)


@pytest.mark.parametrize("named_by", [IMPRESSION, CLICK])
def test_restarts_and_publications_change_nothing(monkeypatch, named_by):
    messages, apply = [], Shard.apply
    monkeypatch.setattr(Shard, "apply", lambda shard, each: messages.append(each) or apply(shard, each))
    minutes, late = [], []
    for at in range(0, 600, 60):  # a bot's clicks come a message after their impressions
        impressions, clicks = bots(at, 12, 3, named_by=named_by)
        minutes.append([people(at, 400, named_by=named_by), (impressions, late)])
        late = clicks
    config = after(*minutes)._driver.config

    def replayed(is_disturbed):
        shard, learner, checkpoints = Shard(0), Learner(1), []
        learner.apply(configure_record(config, 0))
        for message in messages:
            learner.apply(EVIDENCE.decode(EVIDENCE.encode(apply(shard, message).evidence)))
            if is_disturbed:
                learner.apply(Tick("", 0))
                learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(learner.snapshot())))
                checkpoints.append(CHECKPOINT.encode(shard.checkpoint(is_whole=not checkpoints)))
                shard = Shard(0, [CHECKPOINT.decode(each) for each in checkpoints])
        learner.apply(Tick("", 0))
        arms = learner.policy("x", datetime.now(UTC)).arms
        return [
            number for arm in arms for number in (arm.discounted_reward, arm.discounted_impressions, arm.mean)
        ]

    assert (calm := replayed(False)) == pytest.approx(replayed(True))
    assert calm[3] == 108


@pytest.mark.slow
def test_a_carousel_keeps_its_gain():
    bot = SCENARIOS["one bot promotes the poorest items"]
    size = {"visits": 10_000, "rounds": 20}
    clean, unprotected, protected = (
        run(Scenario(**vars(bot) | size | change), seed=7).gain
        for change in ({"share": 0}, {"named_by": ()}, {})
    )
    assert unprotected < 0.8 * clean
    assert protected > 0.9 * clean
