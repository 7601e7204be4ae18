"""Attribution by unit, as timelines and against the oracle."""

import random

import pytest

from bandit_worker import Config, Engine
from bandit_worker.core.limits import MAX_WINDOWS_PER_UNIT
from bandit_worker.messages.events import STREAMS
from bandit_worker.pipeline.formats.checkpoint import CHECKPOINT
from bandit_worker.pipeline.formats.shuffle import SHUFFLE
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.join import postponing
from bandit_worker.pipeline.join.shard import Shard
from bandit_worker.pipeline.learn.learner import Learner
from tests.support.events import T0, by_arm, click, engine_with, outcomes, pass_time, shown
from tests.support.schedules import check_model
from tests.support.traffic import HOUR, MINUTE, START, Send, closers
from tests.support.unit_traffic import UNIT_EXPERIMENTS, UnitTraffic, generate_units, unit_summary

LATER_CLICKS = [(400, "purchase"), (400, "refund"), (5000, "purchase")]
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
    assert (by_arm(engine, "impressions"), by_arm(engine, "reward")) == ({"a": 1, "b": 0}, {"a": 35, "b": 0})
    assert (by_arm(engine, "crossovers"), engine.policy("x").crossovers) == ({"a": 1, "b": 0}, 1)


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


def test_a_change_of_window_or_watch_holds_for_the_windows_that_open_after_it():
    engine = checkout(attribution_window="10m")
    engine.process([exposed(1, 0)])
    engine.configure(engine_with(**CHECKOUT, watch={"refund": {}})._driver.config)
    engine.process([exposed(1, 300), exposed(2, 300, "b")])
    engine.process(clicks=[bought(n, at, metric=metric) for n in (1, 2) for at, metric in LATER_CLICKS])
    assert by_arm(engine, "reward") == {"a": 10, "b": 20}
    assert {arm: sums["refund"].clicks for arm, sums in by_arm(engine, "metrics").items()} == {"a": 0, "b": 1}


def test_a_change_of_attribution_and_back_counts_every_event_once():
    engine = checkout()
    for at, attribution in enumerate(["unit", "impression", "unit"]):
        engine.configure(checkout(attribution=attribution)._driver.config)
        engine.process([exposed(1, at, impression_id=at)], [bought(1, at, impression_id=at)])
    pass_time(engine, DAY)
    assert outcomes(engine.events.impressions) == {"accepted": 2, "duplicate": 1}
    assert (engine.events.clicks.accepted, engine.events.clicks.read) == (3, 6)
    assert by_arm(engine, "reward") == {"a": 30}


def test_a_repeat_of_an_unlisted_arm_may_open_a_window_after_a_restart_of_the_learner():
    engine = checkout(attribution_window="10m")
    engine.process([exposed(1, 500, "a"), exposed(1, 700, "rare")])
    driver = engine._driver
    driver.learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(driver.learner.snapshot())))
    engine.process([exposed(1, 0, "a")])
    assert by_arm(engine, "impressions") == {"a": 1, "rare": 1}


def test_a_unit_with_too_many_windows_gets_a_dead_letter():
    engine = checkout(attribution_window="1s")
    (letter,) = engine.process([exposed("anonymous", 2 * n) for n in range(MAX_WINDOWS_PER_UNIT + 1)])
    assert (letter.topic, letter.offset) == ("impressions", MAX_WINDOWS_PER_UNIT)
    assert letter.reason.startswith("unit_id: the unit has 10,000 windows already")
    assert outcomes(engine.events.impressions) == {"accepted": MAX_WINDOWS_PER_UNIT, "invalid": 1}


def process(engine, sends):
    return engine.process(*([each.event for each in sends if each.stream == name] for name in STREAMS))


def check(engine, traffic, **options):
    assert unit_summary(engine.status().model_dump()) == traffic.expected(**options)
    assert not len(engine._driver.learner.snapshot().pairs)


def test_clicks_that_are_read_in_order_of_time_match_the_oracle_in_every_count():
    traffic, engine = generate_units(9, 400), engine_of(**UNIT_EXPERIMENTS)
    process(engine, sorted(traffic.sends, key=lambda each: each.event["timestamp"]))
    check(engine, traffic, in_any_order=False)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_reading_and_any_restart_match_the_oracle(seed):
    """Two workers apply every message, and the checkpoints of either are chained."""
    traffic, rng, engine = generate_units(seed, 300), random.Random(seed), engine_of(**UNIT_EXPERIMENTS)
    engine._driver.shard, letters = _Twins(rng), []
    for sends in traffic.slices(40 * MINUTE):
        rng.shuffle(sends)
        for start in range(4):
            letters += process(engine, sends[start::4])
    check(engine, traffic)
    check_model(engine._driver.config, engine.status().model_dump(), traffic, "layout")
    traffic.check_letters([each.model_dump() for each in letters if each.value.size])


class _Twins:
    def __init__(self, rng):
        self.rng, self.shards, self.chain = rng, [Shard(0), Shard(0, spare_entries=0)], []

    def apply(self, message):
        joined, _ = [shard.apply(SHUFFLE.decode(SHUFFLE.encode(message))) for shard in self.shards]
        if self.rng.random() < 0.7:
            is_whole = self.rng.random() < 0.1
            stored = CHECKPOINT.encode(self.rng.choice(self.shards).checkpoint(is_whole))
            self.chain = [*self.chain * (not is_whole), stored]
            if self.rng.random() < 0.3:
                self.shards[self.rng.randrange(2)] = Shard(0, list(map(CHECKPOINT.decode, self.chain)))
        return joined


@pytest.mark.parametrize("experiment", ["checkout", "session"])
def test_a_constant_id_in_reverse_order_is_exact_for_work_in_proportion(experiment, monkeypatch):
    monkeypatch.setattr(postponing, "MAX_REAPPLIED_EVENTS", 1000)
    monkeypatch.setattr(postponing, "_PAID_BY_MESSAGE", 0)
    reapplied, charge, rng = [], postponing.Postponed.charge, random.Random(0)
    monkeypatch.setattr(
        postponing.Postponed, "charge", lambda own, rows: reapplied.append(len(rows)) or charge(own, rows)
    )
    sends, engine = [], engine_of(**UNIT_EXPERIMENTS)
    for time in range(START + 50 * MINUTE, START, -1000):
        event = {"unit_id": "anonymous", "timestamp": time, "experiment": experiment, "arm": rng.choice("ab")}
        click = event | {"metric": "purchase", "reward": 3}
        sends += [Send(0, "impressions", event, 0), *[Send(0, "clicks", click, 0)] * rng.choice([0, 1, 2])]
    engine._driver.shard, traffic = _Twins(rng), UnitTraffic(sends + closers(START + 24 * HOUR))
    for start in range(0, len(sends), 150):
        process(engine, sends[start : start + 150])
    assert engine.events.impressions.waiting
    process(engine, traffic.sends[len(sends) :])
    check(engine, traffic)
    assert sum(reapplied) / 2 < 8 * len(sends)
