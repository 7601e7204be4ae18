"""Attribution by unit, as timelines and against the oracle."""

import random

import pytest

from bandit_worker import Config, Engine
from bandit_worker.pipeline.formats.checkpoint import CHECKPOINT
from bandit_worker.pipeline.join.shard import Shard
from tests.support.events import T0, by_arm, click, engine_with, outcomes, pass_time, shown
from tests.support.traffic import MINUTE, summary
from tests.support.unit_traffic import UNIT_EXPERIMENTS, generate_units, in_any_order, unit_oracle

DAY = 86_400


def exposed(unit, at, arm="a", **more):
    return {"unit_id": unit, "arm": arm, "timestamp": T0 + at, **more}


def bought(unit, at, reward=10, **more):
    return {"unit_id": unit, "timestamp": T0 + at, "metric": "purchase", "reward": reward, **more}


CHECKOUT = {"attribution": "unit", "goal": "purchase", "reward": "gaussian", "attribution_window": "7d"}


def checkout(**settings):
    return engine_with(**CHECKOUT | settings)


def engine_of(**experiments):
    return Engine(Config.from_table({"experiments": experiments}))


def test_the_first_exposure_fixes_the_arm_for_its_window():
    engine = checkout()
    engine.process([exposed(7, 0, "a")])
    engine.process([exposed("7", DAY, "a"), exposed(7, 2 * DAY, "b")], [bought(7, 3 * DAY, 30)])
    engine.process(clicks=[bought(7, 7 * DAY, 5), bought(7, 7 * DAY + 1, 1000)])
    assert outcomes(engine.events.impressions) == {"accepted": 1, "duplicate": 2}
    assert (by_arm(engine, "impressions"), by_arm(engine, "reward")) == ({"a": 1}, {"a": 35})
    assert (by_arm(engine, "crossovers"), engine.policy("x").crossovers) == ({"a": 1}, 1)


def test_an_earlier_exposure_that_is_read_later_takes_the_window_over():
    engine = checkout(arms=["a", "b"], attribution_window="30m")
    engine.process([exposed(1, 600, "b"), exposed(1, 700, "b")], [bought(1, 100, 1), bought(1, 900, 20)])
    engine.process(clicks=[bought(1, 2000, 300)])
    assert by_arm(engine, "reward") == {"a": 0, "b": 320}
    engine.process([exposed(1, 0, "a")])
    assert by_arm(engine, "impressions") == {"a": 1, "b": 0}
    assert by_arm(engine, "reward") == {"a": 21, "b": 0}
    assert by_arm(engine, "crossovers") == {"a": 2, "b": 0}
    pass_time(engine, DAY)
    assert engine.events.clicks.accepted == 2
    assert engine.policy("x").arms[0].mean > 10


def test_a_refund_and_a_corrected_amount_change_the_units_reward():
    engine = checkout()
    engine.process([exposed(1, 0)], [bought(1, 10, 100, click_id="order")])
    engine.process(clicks=[bought(1, 2 * DAY, 80, click_id="order"), bought(1, 3 * DAY, -30)])
    assert by_arm(engine, "reward") == {"a": 50}
    assert outcomes(engine.events.clicks) == {"accepted": 2, "duplicate": 1}


def test_a_click_between_two_windows_is_credited_once():
    engine = checkout(attribution_window="10m")
    engine.process([exposed(1, 610, "b")], [bought(1, 590)])
    engine.process([exposed(1, 0, "a")])
    assert by_arm(engine, "reward") == {"a": 10, "b": 0}


@pytest.mark.parametrize(
    ("ids", "rewards"),
    [
        ({"impression_id": "i", "unit_id": 1}, (10, 10, 10)),
        ({"impression_id": "i", "unit_id": "stranger"}, (10, 0, 0)),
        ({"impression_id": "unknown", "unit_id": 1}, (0, 10, 10)),
    ],
)
def test_a_click_is_credited_everywhere_and_counted_once(ids, rewards):
    engine = engine_of(banner={"goal": "purchase", "reward": "gaussian"}, one=CHECKOUT, two=CHECKOUT)
    engine.process(clicks=[bought(None, 5) | ids])
    assert outcomes(engine.events.clicks) == {"waiting": 1}
    engine.process([exposed(1, 0, experiment=name, impression_id="i") for name in ("banner", "one", "two")])
    assert outcomes(engine.events.clicks) == {"accepted": 1}
    assert tuple(each.arms[0].reward for each in engine.status().policies) == rewards


def test_a_metric_that_nobody_wants_is_skipped():
    engine = checkout()
    engine.process(
        [exposed(1, 0)], [bought(1, 1, metric="scroll"), bought(1, 1, metric="x", impression_id=1)]
    )
    assert outcomes(engine.events.clicks) == {"skipped": 2}


def test_a_watched_metric_is_accepted_and_is_not_the_reward():
    engine = engine_with(watch={"refund": {}})
    engine.process([shown(1, 0)], [click(1, 1, metric="refund"), click(1, 2), click(1, 3, metric="refund")])
    assert outcomes(engine.events.clicks) == {"accepted": 2, "duplicate": 1}
    assert (by_arm(engine, "clicks"), by_arm(engine, "reward")) == ({"a": 1}, {"a": 1})


@pytest.mark.parametrize(
    ("settings", "event", "reason"),
    [
        (CHECKOUT, shown(1, 0), "unit_id: Field required, since its experiment attributes by unit"),
        (CHECKOUT, shown(1, 0, unit_id=""), "unit_id: Field required, since"),
        (CHECKOUT, exposed(1.5, 0), "unit_id: must be an integer or a string"),
        ({}, exposed(1, 0), "impression_id: Field required, unless its experiment has"),
        ({}, exposed(None, 0), "impression_id: Field required, unless there is a unit_id"),
    ],
)
def test_an_impression_without_the_id_that_it_needs_is_invalid(settings, event, reason):
    (letter,) = engine_with(**settings).process([event])
    assert letter.reason.startswith(reason)


def test_an_order_without_its_amount_is_a_dead_letter():
    engine = checkout()
    assert not engine.process(clicks=[bought(1, 5, None)])
    (letter,) = engine.process([exposed(1, 0)])
    assert letter.reason.startswith("reward: Field required")
    assert outcomes(engine.events.clicks) == {"invalid": 1}


def test_a_unit_that_comes_back_on_its_old_arm_counts_but_teaches_nothing():
    engine = checkout(arms=["a", "b"], reward="bernoulli")
    engine.process([exposed(n, 0, kept=True) for n in range(50)], [bought(n, 1) for n in range(50)])
    assert by_arm(engine, "reward") == {"a": 50, "b": 0}
    assert by_arm(engine) == pytest.approx({"a": 0.5, "b": 0.5})


def _expected(traffic):
    return unit_oracle(traffic.events("impressions"), traffic.events("clicks"))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_any_order_of_reading_and_any_restart_match_the_oracle(seed):
    traffic, rng, engine = generate_units(seed, 400), random.Random(seed), engine_of(**UNIT_EXPERIMENTS)
    driver, stored = engine._driver, []
    for sends in traffic.slices(40 * MINUTE):
        rng.shuffle(sends)
        for part in (sends[start::4] for start in range(4)):
            engine.process(
                *([each.event for each in part if each.stream == name] for name in ("impressions", "clicks"))
            )
            is_whole = rng.random() < 0.1
            stored = [*stored * (not is_whole), CHECKPOINT.encode(driver.shard.checkpoint(is_whole))]
            if rng.random() < 0.3:
                driver.shard = Shard(0, list(map(CHECKPOINT.decode, stored)))
    expected, status = _expected(traffic), engine.status()
    assert in_any_order(summary(status.model_dump())) == in_any_order(expected)
    arms = [(each.experiment, arm) for each in status.policies for arm in each.arms]
    assert {(name, arm.arm): arm.crossovers for name, arm in arms if arm.crossovers} == expected["crossovers"]
    assert not len(driver.learner.snapshot().pairs)
