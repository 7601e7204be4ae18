"""What the learner makes of wrong clocks, late rewards and the first window."""

import numpy as np
import pytest

from bandit_worker import Config, Engine
from bandit_worker.core.units import FOREVER, MINUTE, NEVER, SECOND
from bandit_worker.pipeline.formats.shuffle import CLICK_ROW
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.pipeline.ingest.watermark import PartitionWatermark
from tests.support.events import T0, batch, by_arm, click, engine_with, outcomes, pass_time, shown

DAY = 86_400


def arrived_by(now, times, arms, delays, rewards):
    """The impressions, and the clicks that have come. An infinite delay is no click."""
    order = np.argsort(times + delays)[: np.count_nonzero(times + delays < now)]
    clicks = {"impression_id": order, "timestamp": T0 + (times + delays)[order], "reward": rewards[order]}
    return {"impression_id": np.arange(len(times)), "arm": arms, "timestamp": T0 + times}, clicks


def with_a_new_arm(rng, now, count=60_000):
    times = np.sort(rng.uniform(0, now, count))
    return times, np.where((times > now - 300) & (rng.random(count) < 0.5), "new", "old")


@pytest.mark.parametrize("policy", ["adaptive", "thompson"])
@pytest.mark.parametrize("ahead", [240, 14 * DAY])
@pytest.mark.parametrize("alone", [False, True])
def test_one_click_from_a_fast_clock_changes_nothing(policy, ahead, alone):
    rng, now, engine = np.random.default_rng(0), 1800, engine_with(policy=policy)
    times, arms = with_a_new_arm(rng, now)
    is_clicked = rng.random(len(times)) < np.where(arms == "new", 0.3, 0.2)
    delays = np.where(is_clicked, rng.uniform(0, 480, len(times)), np.inf)
    impressions, clicks = arrived_by(now, times, arms, delays, np.ones(len(times)))
    fast = {"impression_id": [len(times) - 1], "timestamp": [T0 + now + float(ahead)], "reward": [1.0]}
    if alone:
        engine.process(impressions, clicks)
        engine.process(clicks=fast)
    else:
        engine.process(impressions, {name: np.append(clicks[name], fast[name]) for name in fast})
    assert by_arm(engine, "mean") == pytest.approx({"old": 0.2, "new": 0.3}, rel=0.1)


@pytest.mark.parametrize("policy", ["adaptive", "thompson"])
@pytest.mark.parametrize(("reward", "small"), [("bernoulli", 0), ("gaussian", 0), ("gaussian", 0.001)])
def test_late_rewards_of_little_or_nothing_do_not_stretch_the_delays(policy, reward, small):
    rng, now, engine = np.random.default_rng(0), 1200, engine_with(policy=policy, reward=reward)
    times, arms = with_a_new_arm(rng, now)
    is_clicked = rng.random(len(times)) < 0.05
    engine.process(
        *arrived_by(now, times, arms, np.where(is_clicked, 5, 540), np.where(is_clicked, 1.0, small))
    )
    assert by_arm(engine, "mean") == pytest.approx({"old": 0.05, "new": 0.05}, rel=0.12)


@pytest.mark.parametrize("window", ["1h", "7d"])
@pytest.mark.parametrize("delays", ["even", "exponential", "log-normal"])
@pytest.mark.slow
def test_intervals_hold_the_truth_in_the_first_window(window, delays):
    rng, held = np.random.default_rng(1), []
    draw = {
        "even": lambda size: rng.uniform(0, 2400, size),
        "exponential": lambda size: rng.exponential(600, size),
        "log-normal": lambda size: rng.lognormal(np.log(180), 1.2, size),
    }[delays]
    for now in (*np.geomspace(60, 3600, 25), 5 * 3600):
        times, engine = (
            np.sort(rng.uniform(0, now, 6000)),
            engine_with(policy="adaptive", attribution_window=window),
        )
        waits = np.where(rng.random(len(times)) < 0.1, draw(len(times)).clip(max=3600), np.inf)
        engine.process(*arrived_by(now, times, np.arange(len(times)) % 2, waits, np.ones(len(times))))
        held += [low < 0.1 < high for low, high in by_arm(engine, "interval").values()]
    assert np.mean(held) >= 0.9
    # Once the curve has been seen to flatten they are narrow, however long the window.
    assert max(high for _, high in by_arm(engine, "interval").values()) < 0.14


@pytest.mark.parametrize("run", [3, 20, 127])
@pytest.mark.parametrize("settings", [{}, {"half_life": "1d"}, {"policy": "lin-ts", "half_life": "1d"}])
def test_a_run_of_misdated_events_at_the_end_of_a_batch_spoils_nothing(run, settings):
    engine, results = engine_with(**settings), {"a": (100, 500), "b": (200, 500)}
    first, second = batch(results, span=600, delay=30), batch(results, at=600, span=600, delay=30)
    wild = batch({"a": (run, run)}, at=14 * DAY, span=3600)
    engine.process(first[0] + wild[0], first[1][:-50] + wild[1])
    engine.process(second[0], first[1][-50:] + second[1])
    pass_time(engine, 1900)
    assert outcomes(engine.events.impressions) == {"accepted": 2000 + run}
    assert engine.events.clicks.accepted == 600 + run
    assert by_arm(engine, "mean") == pytest.approx({"a": 0.2, "b": 0.4}, abs=0.01)
    assert by_arm(engine)["b"] > 0.95


def test_a_real_pause_is_accepted_once_enough_rows_follow_it():
    engine = engine_with()
    engine.process([shown(n, n) for n in range(10)], [click("nobody", 5)])
    engine.process([shown(f"after-{n}", DAY + n) for n in range(127)])
    assert outcomes(engine.events.clicks) == {"waiting": 1}
    engine.process([shown("one more", DAY + 127)])
    assert outcomes(engine.events.clicks) == {"orphan": 1}


def watermark_after(progress, times, now):
    clicks = np.zeros(len(times), CLICK_ROW)
    clicks["time"], clicks["offset"] = times, np.arange(len(times))
    return progress.after(Rows(clicks=clicks), 15 * MINUTE, NEVER, now).at_end(NEVER)


def test_the_wall_clock_confirms_a_leap_to_the_present_and_checks_a_sparse_partition():
    now = T0 * SECOND
    old = watermark_after(PartitionWatermark(), [now - 900 * MINUTE] * 3, now)
    assert watermark_after(old, [now] * 3, FOREVER).time == old.time
    assert watermark_after(old, [now] * 3, now).time == now
    assert (
        watermark_after(old, [now - 60 * MINUTE, now - 30 * MINUTE, now + 4 * MINUTE], now).click_bound <= now
    )


@pytest.mark.parametrize("long_ago", [3 * DAY, 2500 * DAY])
def test_a_few_old_impressions_do_not_end_the_warm_up(long_ago):
    engine = engine_with(warm_up="7d")
    impressions, clicks = batch({"a": (90, 100), "b": (10, 100)}, span=3000)
    engine.process([shown("old", -long_ago), shown("older", -long_ago - 9), *impressions], clicks)
    pass_time(engine, 7 * DAY - 1)
    assert by_arm(engine) == {"a": 0.5, "b": 0.5}
    pass_time(engine, 7 * DAY + 1)
    assert by_arm(engine)["a"] > 0.99


@pytest.mark.parametrize("source", [None, "orders"])
def test_a_metric_that_falls_silent_disturbs_no_other_and_is_not_taken_for_misses(source):
    experiments = {
        "x": {"policy": "thompson", "watch": {"purchase": {}}},
        "shop": {"policy": "thompson", "goal": "purchase"},
    }
    sources = {source: {"topic": source, "metric": "purchase"}} if source else {}
    engine = Engine(Config.from_table({"experiments": experiments, "sources": sources}))
    for minute in range(45):
        banners, clicks = batch({"a" if minute < 15 else "new": (20, 200)}, at=60 * minute, experiment="x")
        visits, orders = batch({"a": (60, 200)}, at=60 * minute, experiment="shop")
        orders = [each | {"metric": "purchase"} for each in orders if minute < 15]
        engine.process(banners + visits, clicks + orders * (not source), source and {source: orders})
    assert engine.policy("x").arms[1].posterior.alpha == pytest.approx(601, abs=5)
    assert by_arm(engine, "mean") == pytest.approx({"a": 0.1, "new": 0.1}, rel=0.03)
    assert engine.policy("shop").arms[0].mean == pytest.approx(0.3, rel=0.03)
