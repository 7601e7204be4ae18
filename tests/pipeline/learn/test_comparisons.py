"""Each arm against the control, and the guardrails that act on that."""

from dataclasses import replace

import numpy as np
import pytest

from bandit_worker import Config
from bandit_worker.core.errors import ConfigError
from bandit_worker.core.units import HOUR, SECOND
from bandit_worker.messages.policy import Policy
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.learn import comparisons, strata
from bandit_worker.pipeline.learn.learner import Learner
from benchmarks.comparisons import BANNER, Scenario, shares
from tests.support.events import T0, batch, by_arm, click, engine_with, pass_time, shown

GUARDED = {"arms": ["a", "b"], "watch": {"refund": {"max_lift": 0.1}}}


def lifts(engine, metric="click"):
    return {each.arm: each for each in engine.policy("x").comparisons if each.metric == metric}


def reconfigure(engine, **settings):
    engine.configure(Config.from_table({"experiments": {"x": {"policy": "thompson"} | settings}}))


def state_of(engine):
    return engine._driver.learner.snapshot().experiments["x"]


def feed(engine, results, at=0, metric="click", reward=1, span=600, **more):
    impressions, clicks = batch(results, at, span, reward, **more)
    engine.process(
        sorted(impressions, key=lambda each: each["timestamp"]),
        [each | {"metric": metric} for each in clicks],
    )


def move_on(engine, to):
    """Traffic of one arm alone, which compares nothing, so that earlier blocks are folded."""
    feed(engine, {"a": (0, 300)}, to, span=1)
    pass_time(engine, to + 2)


def test_a_lift_is_relative_and_its_interval_is_the_normal_mixtures():
    engine = engine_with(arms=["a", "b"])
    feed(engine, {"a": (2000, 20_000), "b": (2400, 20_000)})
    pass_time(engine, 7200)
    found = lifts(engine)["b"]
    assert found.lift == pytest.approx(0.2, abs=0.002)
    # 1,100 rewards of information put the boundary at 3.09 deviations of the ratio's logarithm.
    margin = 3.09 * np.sqrt(0.9 / 2000 + 0.88 / 2400)
    assert found.interval == pytest.approx((1.2 * np.exp(-margin) - 1, 1.2 * np.exp(margin) - 1), abs=0.005)
    assert found.significant


@pytest.mark.parametrize("days", [0.1, 90])
def test_drift_that_coincides_with_the_allocation_is_no_lift_however_old(days):
    engine = engine_with(arms=["a", "b"])
    feed(engine, {"a": (180, 9000), "b": (20, 1000)})
    feed(engine, {"a": (100, 1000), "b": (900, 9000)}, at=900)
    move_on(engine, days * 86400)
    assert by_arm(engine, "clicks") == {"a": 280, "b": 920}
    assert lifts(engine)["b"].lift == pytest.approx(0, abs=0.03)
    assert bool(len(state_of(engine).metrics["click"].strata.folded)) == (days > 1)


@pytest.mark.parametrize("seed", range(5))
def test_no_published_interval_ends_in_the_thousands(seed):
    rng, engine, ends = np.random.default_rng(seed), engine_with(arms=["a", "b"]), []
    for second in range(120):
        ids, times = 20 * second + np.arange(20), np.full(20, T0 + second)
        paid = ids[rng.random(20) < 0.8] - 20 * (second > 0)
        engine.process(
            {"impression_id": ids, "arm": rng.choice(["a", "b"], 20, p=[0.05, 0.95]), "timestamp": times},
            {"impression_id": paid, "timestamp": times[: len(paid)]},
        )
        ends += [(each.lift, each.interval[1]) for each in lifts(engine).values()]
    assert ends
    assert all(high + 1 <= 10 * max(lift + 1, 1) for lift, high in ends)


def test_a_better_position_is_no_lift():
    engine = engine_with(arms=["a", "b"])
    feed(engine, {"a": (100, 1000), "b": (900, 9000)}, position=9)
    feed(engine, {"a": (180, 9000), "b": (20, 1000)}, position=10)
    pass_time(engine, 7200)
    assert lifts(engine)["b"].lift == pytest.approx(0, abs=0.02)


def test_kept_units_are_left_out():
    engine = engine_with(arms=["a", "b"])
    feed(engine, {"a": (200, 2000), "b": (200, 2000)})
    feed(engine, {"b": (1000, 2000)}, kept=True)
    pass_time(engine, 7200)
    assert lifts(engine)["b"].lift == pytest.approx(0, abs=0.01)


def test_a_contextual_policy_is_compared_in_its_holdout_alone():
    engine, without = (engine_with(arms=["a", "b"], policy="lin-ts", holdout=share) for share in (0.1, 0))
    for each in (engine, without):
        feed(each, {"a": (100, 1000), "b": (100, 1000)}, holdout=True)
        feed(each, {"a": (100, 2000), "b": (1000, 2000)})
        pass_time(each, 7200)
    assert lifts(engine)["b"].lift == pytest.approx(0, abs=0.02)
    assert not lifts(without)
    with pytest.raises(ConfigError, match="set holdout"):
        engine_with(policy="lin-ts", **GUARDED)


def test_thin_traffic_is_compared_too():
    rng, engine = np.random.default_rng(0), engine_with(arms=["a", "b"], control="a")
    arms, times = rng.choice(["a", "b"], 3000), T0 + 120.0 * np.arange(3000)
    paid = np.flatnonzero(rng.random(3000) < np.where(arms == "a", 0.1, 0.2))
    engine.process(
        {"impression_id": np.arange(3000), "arm": arms, "timestamp": times},
        {"impression_id": paid, "timestamp": times[paid] + 1},
    )
    low, high = lifts(engine)["b"].interval
    assert 0 < low < 1 < high


def test_the_result_does_not_depend_on_when_policies_are_published():
    rng, count = np.random.default_rng(1), 20_000
    times, arms = np.sort(rng.uniform(0, 5 * 86400, count)), rng.choice(["a", "b", "c"], count)
    paid = np.flatnonzero(rng.random(count) < 0.2)
    paid_at, amounts = times[paid] + rng.uniform(0, 80_000, len(paid)), rng.lognormal(3, 1.5, len(paid))
    found = []
    for batches in (1, 23):
        engine = engine_with(arms=["a", "b", "c"], reward="gaussian", attribution_window="1d", cap=200)
        for end in range(1, batches + 1):
            seen, earned = (np.ceil(each / (6 * 86400) * batches) == end for each in (times, paid_at))
            order = np.flatnonzero(earned)[paid_at[earned].argsort()]
            engine.process(
                {"impression_id": np.flatnonzero(seen), "arm": arms[seen], "timestamp": T0 + times[seen]},
                {"impression_id": paid[order], "timestamp": T0 + paid_at[order], "reward": amounts[order]},
            )
            engine.policy("x")
        pass_time(engine, 6 * 86400)
        found.append([number for each in lifts(engine).values() for number in (each.lift, *each.interval)])
    assert len(found[0]) == 6
    assert found[0] == pytest.approx(found[1], rel=1e-9)


@pytest.mark.parametrize("cap", ["auto", 100])
def test_one_huge_order_is_capped_before_and_after_folding(cap):
    engine = engine_with(arms=["a", "b"], reward="gaussian", cap=cap)
    feed(engine, {"a": (500, 5000), "b": (250, 5000)}, reward=50)
    engine.process([shown("huge", 590, "b")], [click("huge", 600, reward=30_000)])
    pass_time(engine, 3000)
    before = lifts(engine)["b"]
    move_on(engine, 86400)
    assert before.interval[0] < -0.5 < before.interval[1] < 0
    assert lifts(engine)["b"].interval == pytest.approx(before.interval)


def test_over_a_negative_control_more_is_a_lift_and_over_none_there_is_no_ratio():
    engine = engine_with(arms=["a", "b"], reward="gaussian")
    feed(engine, {"a": (2000, 5000), "b": (1000, 5000)}, reward=-5)
    pass_time(engine, 7200)
    found = lifts(engine)["b"]
    assert 0.4 < found.interval[0] < found.lift == pytest.approx(0.5, abs=0.01)
    feed(engine, {"a": (2000, 5000), "b": (1000, 5000)}, at=8000, reward=5)
    pass_time(engine, 15_000)
    assert not lifts(engine)
    assert Policy.model_validate_json(engine.policy("x").model_dump_json()).comparisons == []


@pytest.mark.parametrize("is_folded", [False, True])
def test_the_control_can_be_changed(is_folded):
    engine = engine_with(arms=["a", "b", "c"])
    feed(engine, {"a": (400, 4000), "b": (800, 4000), "c": (200, 4000)})
    move_on(engine, 86400 if is_folded else 3000)
    reconfigure(engine, arms=["a", "b", "c"], control="b")
    expected = {"a": -0.5} if is_folded else {"a": -0.5, "c": -0.75}
    assert {arm: each.lift for arm, each in lifts(engine).items()} == pytest.approx(expected, abs=0.01)


def test_a_metric_that_is_watched_from_midway_counts_later_impressions():
    engine = engine_with(arms=["a", "b"])
    feed(engine, {"a": (100, 1000), "b": (900, 9000)})
    reconfigure(engine, arms=["a", "b"], watch={"refund": {}})
    feed(engine, {"a": (300, 3000), "b": (600, 3000)}, at=700, metric="refund")
    assert lifts(engine, "refund")["b"].lift == pytest.approx(1, abs=0.02)
    totals = {arm: each["refund"].clicks for arm, each in by_arm(engine, "metrics").items()}
    assert (totals, by_arm(engine, "clicks")) == ({"a": 300, "b": 600}, {"a": 100, "b": 900})


@pytest.mark.parametrize("now", [20_000, 200_000])
def test_a_span_can_be_taken_out(now):
    engine = engine_with(arms=["a", "b"], attribution_window="3h")
    feed(engine, {"a": (200, 2000), "b": (200, 2000)})
    feed(engine, {"a": (200, 2000), "b": (2000, 2000)}, at=18_000)
    move_on(engine, now)
    comparisons.exclude(state_of(engine), (T0 + 17_990) * SECOND, (T0 + 18_600) * SECOND)
    move_on(engine, now + 10)
    assert lifts(engine)["b"].lift == pytest.approx(0, abs=0.02)


def test_memory_and_the_policy_are_bounded(monkeypatch):
    monkeypatch.setattr(strata, "MAX_STRATA_ROWS", 30)
    monkeypatch.setattr(comparisons, "MAX_COMPARISONS", 1)
    engine = engine_with(arms=["a", "b", "c"], attribution_window="30d")
    feed(engine, {"a": (400, 4000), "b": (400, 4000), "c": (800, 4000)}, span=86400)
    assert len(state_of(engine).metrics["click"].strata.open) <= 30
    assert {arm: each.lift for arm, each in lifts(engine).items()} == pytest.approx({"c": 1}, abs=0.02)


def stopped_engine(control_refunds=100, **settings):
    engine = engine_with(**GUARDED | settings)
    feed(engine, {"a": (control_refunds, 4000), "b": (400, 4000)}, metric="refund")
    return engine


@pytest.mark.parametrize(
    "settings",
    [{}, {"pinned": {"b": 0.5}}, {"holdout": 0.2}, {"arms": None, "control": "a"}, {"control_refunds": 0}],
)
def test_an_arm_that_breaks_a_guardrail_gets_nothing(settings, caplog):
    caplog.set_level("WARNING", "bandit_worker.pipeline.driver")  # `simulate` silences it for its process
    engine = stopped_engine(**settings)
    assert (by_arm(engine), by_arm(engine, "status")) == ({"a": 1, "b": 0}, {"a": "serving", "b": "stopped"})
    reason = by_arm(engine, "reason")["b"]
    assert reason.endswith("above that of the control, 'a', and max_lift is 0.1.")
    assert caplog.messages == [f"x: A guardrail stopped 'b'. {reason}"]


def test_a_lower_guardrail_stops_the_arm_and_never_the_control():
    engine = engine_with(arms=["a", "b", "c"], watch={"signup": {"min_lift": -0.02}})
    feed(engine, {"a": (200, 4000), "b": (0, 4000), "c": (800, 4000)}, metric="signup")
    assert by_arm(engine, "status") == {"a": "serving", "b": "stopped", "c": "serving"}


def test_a_stop_outlasts_better_data_silence_and_a_restart():
    engine = stopped_engine(arms=None, control="a", retire_after="1h")
    feed(engine, {"a": (2000, 4000), "b": (0, 4000)}, at=1000, metric="refund")
    feed(engine, {"a": (0, 3000)}, at=2000, span=60 * 86400)
    restored = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(engine._driver.learner.snapshot())))
    policy = engine.policy("x")
    again = restored.policy("x", policy.published_at)
    assert by_arm(engine, "status")["b"] == "stopped"
    assert (again.arms, again.comparisons) == (policy.arms, policy.comparisons)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"watch": {}}, "serving"),
        ({"watch": {"refund": {}}}, "serving"),
        ({"watch": {"refund": {"max_lift": 5}}}, "serving"),
        ({"control": "b"}, "serving"),
        ({"watch": {"refund": {"max_lift": 0.2}}}, "stopped"),
        ({"watch": {"refund": {"max_lift": 0.05}}, "reward": "poisson"}, "stopped"),
    ],
)
def test_a_stop_is_lifted_only_by_its_guardrail(change, status):
    engine = stopped_engine()
    reconfigure(engine, **GUARDED | change)
    assert by_arm(engine, "status") == {"a": "serving", "b": status}


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({}, 0.005 / 3),
        ({"control": "a"}, 0.1),
        ({"watch": {"refund": {}}, "policy": "ucb"}, 0.1),
        ({"control": "a", "pinned": {"c": 0.5}}, 0.1),
        ({"control": "a", "pinned": {"a": 0.02}}, 0.02),
        ({"control": "a", "policy": "random"}, 1 / 3),
    ],
)
def test_the_control_has_a_floor_where_comparisons_are_the_point(settings, weight):
    engine = engine_with(arms=["a", "b", "c"], **settings)
    feed(engine, {"a": (10, 1000), "b": (300, 1000), "c": (10, 1000)})
    assert by_arm(engine)["a"] == pytest.approx(weight, abs=1e-4)
    assert sum(by_arm(engine).values()) == pytest.approx(1)


@pytest.mark.parametrize("policy", ["adaptive", "thompson", "lin-ts"])
def test_the_gain_over_an_even_split_needs_no_holdout(policy):
    engine = engine_with(arms=["a", "b"], policy=policy)
    assert engine.policy("x").gain is None
    feed(engine, {"a": (100, 2000), "b": (1800, 18_000)})
    pass_time(engine, 7200)
    gain = engine.policy("x").gain
    assert gain.reward == pytest.approx(400, rel=0.1)
    assert gain.relative == pytest.approx(gain.reward / (1900 - gain.reward))
    assert 200 < gain.interval[0] < 400 < gain.interval[1] < 600
    assert gain.relative_interval[0] < gain.relative < gain.relative_interval[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(reward="gaussian", harm=0),
        replace(BANNER, arms=10),
        Scenario(delay=12 * HOUR, sooner=4, harm=0),
    ],
)
def test_equal_arms_are_seldom_significant_or_stopped(scenario):
    found = shares(replace(scenario, visitors=30_000, steps=15), runs=40, seed=2)
    assert found.was_significant <= 0.05
    assert found.was_stopped <= 0.05
    assert found.gain_held >= 0.9


@pytest.mark.slow
def test_a_lift_is_found_and_harm_is_stopped():
    scenario = Scenario(visitors=50_000, steps=15)
    assert shares(replace(scenario, lift=0.4), runs=10, seed=2).found_lift >= 0.8
    assert shares(replace(scenario, lift=0.1, harm=1), runs=10, seed=2).was_stopped >= 0.8


def test_units_are_compared_by_their_first_exposure_whichever_is_read_first():
    rng, units = np.random.default_rng(3), np.arange(6000)
    arms, times = rng.choice(["a", "b"], len(units)), T0 + units / 10
    first = {"unit_id": units, "arm": arms, "timestamp": times}
    later = {"unit_id": units, "arm": np.where(arms == "a", "b", "a"), "timestamp": times + 100}
    paid = np.flatnonzero(rng.random(len(units)) < np.where(arms == "a", 0.1, 0.2))
    metrics = rng.choice(["click", "refund"], len(paid))
    clicks = {"unit_id": paid, "timestamp": times[paid] + 110, "metric": metrics}
    found = []
    for one, other in ((first, later), (later, first)):
        engine = engine_with(arms=["a", "b"], attribution="unit", watch={"refund": {}})
        engine.process(one, clicks)
        engine.process(other)
        policy = engine.policy("x")
        found.append(
            ([(each.lift, *each.interval) for each in policy.comparisons], by_arm(engine, "metrics"))
        )
    assert np.array(found[0][0])[:, 0] == pytest.approx([1, 1], abs=0.4)
    assert np.array(found[0][0]) == pytest.approx(np.array(found[1][0]))
    assert found[0][1] == found[1][1]


def test_a_reward_that_is_held_up_within_the_allowed_lateness_is_compared():
    engine = engine_with({"allowed_lateness": "2d"}, arms=["a", "b"])
    impressions, clicks = batch({"a": (400, 4000), "b": (800, 4000)})
    engine.process(impressions, clicks[:400])
    move_on(engine, 86400)
    move_on(engine, 86500)
    engine.process(clicks=clicks[400:])
    assert lifts(engine)["b"].lift == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("holdout", [False, "false"], ids=["fast path", "slow path"])
def test_an_arm_that_is_offered_only_to_better_customers_gains_nothing_by_it(holdout):
    engine = engine_with(arms=["a", "members", "guests"], policy="random")
    for arm, clicks in (("members", 600), ("guests", 100)):
        for shown_arm, eligible in (("a", ["a", arm]), (arm, [arm, "a"])):
            engine.process(*batch({shown_arm: (clicks, 2000)}, span=600, eligible=eligible, holdout=holdout))
    pass_time(engine, 7200)
    lifts = {each.arm: each.lift for each in engine.policy("x").comparisons}
    assert lifts == pytest.approx({"members": 0, "guests": 0}, abs=0.01)
