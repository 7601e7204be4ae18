"""What each of an operator's actions does, through `Engine`."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from bandit_worker import Config, Engine, Selector
from bandit_worker.core.errors import ControlError
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.learn.learner import Learner
from tests.support.events import T0, batch, by_arm, click, engine_with, pass_time, shown

A_WINS, B_WINS = {"a": (300, 1000), "b": (100, 1000)}, {"a": (300, 3000), "b": (2700, 3000)}
HOUR = 3600


def at(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC)


def learned(**settings):
    engine = engine_with(**{"arms": ["a", "b"], "policy": "adaptive"} | settings)
    engine.process(*batch(A_WINS, span=600))
    return engine


def restart(engine):
    driver = engine._driver
    driver.learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(driver.learner.snapshot())))


def reconfigure(engine, **settings):
    engine.configure(Config.from_table({"experiments": {"x": {"arms": ["a", "b"]} | settings}}))


def test_a_freeze_holds_the_weights_exactly_while_counting_goes_on():
    engine = learned(holdout=0.1)
    before = engine.policy("x")
    done = engine.control("x", "freeze", author="ana")
    engine.process(*batch(B_WINS, at=HOUR))
    restart(engine)
    policy = engine.policy("x")
    assert [arm.weight for arm in policy.arms] == [arm.weight for arm in before.arms]
    assert (policy.state, policy.holdout, policy.uniform_share) == ("frozen", 0.1, before.uniform_share)
    assert by_arm(engine, "clicks") == {"a": 600, "b": 2800}
    assert policy.version > before.version
    assert (policy.actions, done.author) == ([done], "ana")
    engine.control("x", "resume")
    assert (engine.policy("x").state, by_arm(engine)["b"] > 0.9) == ("learning", True)


def test_a_frozen_slate_and_a_frozen_regression_keep_their_order():
    engine = engine_with(arms=["a", "b", "c"])
    engine.process(*batch({"a": (500, 1000), "b": (300, 1000), "c": (100, 1000)}))
    engine.control("x", "freeze")
    engine.process(*batch({"c": (9000, 9000)}, at=HOUR))
    selector = Selector([engine.policy("x")], seed=0)
    slates = Counter("".join(each.arm for each in selector.select_slate("x", 3)) for _ in range(200))
    assert slates["abc"] > 190

    engine = learned(policy="lin-ts")
    model = engine.control("x", "freeze") and engine.policy("x").model
    engine.process(*batch(B_WINS, at=HOUR))
    assert engine.policy("x").model == model


def test_an_arm_that_is_disabled_leaves_a_hold():
    engine = learned(arms=["a", "b", "c"], policy="random")
    engine.control("x", "freeze")
    reconfigure(engine, arms=["a", "b", "c"], disabled=["a"])
    assert by_arm(engine) == pytest.approx({"a": 0, "b": 0.5, "c": 0.5})
    engine.control("x", "ship", arm="b")
    reconfigure(engine, arms=["a", "b", "c"], disabled=["b"])
    assert (by_arm(engine)["b"], engine.policy("x").state) == (0, "learning")


def test_shipping_gives_all_traffic_even_of_units_that_had_another_arm():
    engine, assignments = learned(holdout=0.2, pinned={"a": 0.5}), {}
    selector = Selector([engine.policy("x")], assignments=assignments)
    assert {selector.select("x", unit=n).arm for n in range(200)} == {"a", "b"}
    engine.control("x", "ship", arm="b")
    selector.update(policy := engine.policy("x"))
    assert (by_arm(engine), policy.state, policy.holdout) == ({"a": 0, "b": 1}, "shipped", 0)
    assert {
        (each.arm, bool(each.holdout)) for each in (selector.select("x", unit=n) for n in range(400))
    } == {("b", False)}


@pytest.mark.parametrize("clock", ["event", "wall"])
@pytest.mark.parametrize("policy", ["adaptive", "logistic-ts"])
def test_a_rollback_holds_what_was_published_then(policy, clock):
    engine = learned(policy=policy)
    before = engine.policy("x")
    engine.process(*batch(B_WINS, at=HOUR))
    assert by_arm(engine)["b"] > 0.9
    engine.control("x", "rollback", to=at(HOUR - 1) if clock == "event" else before.published_at)
    after = engine.policy("x")
    assert [arm.weight for arm in after.arms] == [arm.weight for arm in before.arms]
    assert (after.state, after.model) == ("frozen", before.model)


def test_a_rollback_to_before_any_publication_fits_what_had_come_by_then():
    engine = learned()
    engine.process(*batch(B_WINS, at=HOUR))
    engine.control("x", "rollback", to=T0 + HOUR - 60)
    assert by_arm(engine)["a"] > 0.95
    assert by_arm(engine, "clicks") == {"a": 600, "b": 2800}
    with pytest.raises(ControlError, match="No weights of 2020-09-13T11:26:40Z or before"):
        engine.control("x", "rollback", to=at(-HOUR))


def test_past_weights_are_bounded_and_near_any_time():
    engine = engine_with(policy="random")
    for minute in range(300):
        engine.process([shown(f"{minute}-{n}", 60 * minute) for n in range(3)])
        engine.policy("x")
    assert len(engine._driver.learner.experiments["x"].state.past) == 32
    for age in (2, 10, 60, 200):
        wanted = at(60 * (299 - age))
        assert 0 <= (wanted - engine.control("x", "rollback", to=wanted).to).total_seconds() <= 20 * age


@pytest.mark.parametrize("reward", ["bernoulli", "gaussian"])
def test_an_excluded_span_is_as_if_it_had_never_come(reward):
    engines = clean, spoiled = [learned(reward=reward, control="a", holdout=0.1) for _ in range(2)]
    impressions, clicks = batch(B_WINS, at=HOUR, span=300, holdout=True)
    spoiled.process(impressions, clicks[::2])
    for engine in engines:
        engine.process(*batch(A_WINS, at=2 * HOUR, holdout=True))
        engine.process(*batch(A_WINS, at=2 * HOUR))
    done = spoiled.control("x", "exclude", since=at(HOUR), until=at(HOUR + 300))
    assert at(600) < done.since <= at(HOUR) < at(HOUR + 299) < done.until < at(2 * HOUR)
    restart(spoiled)
    spoiled.process(clicks=clicks[1::2])  # late clicks on the span stay out too
    for engine in engines:
        pass_time(engine, 3 * HOUR)
    expected, found = (each.policy("x") for each in engines)
    assert found.excluded == [(done.since, done.until)]
    assert by_arm(spoiled, "clicks")["b"] == 3000
    assert by_arm(spoiled, "mean") == pytest.approx(by_arm(clean, "mean"), rel=1e-3)
    assert found.estimated_regret == pytest.approx(expected.estimated_regret, rel=0.02)
    assert found.lift.interval == pytest.approx(expected.lift.interval, rel=1e-3)
    assert found.comparisons[0].interval == pytest.approx(expected.comparisons[0].interval, rel=1e-3)


def test_an_old_span_is_widened_to_its_epochs_and_it_says_so():
    engine = engine_with(policy="thompson")
    for hour in range(10):
        engine.process(*batch({"a": (0, 360)}, at=hour * HOUR, span=HOUR))
    pass_time(engine, 12 * HOUR)
    done = engine.control("x", "exclude", since=at(HOUR), until=at(HOUR + 60))
    taken = sum(done.since <= at(time) < done.until for time in range(0, 10 * HOUR, 10))
    assert 60 < taken < 500
    assert engine.policy("x").arms[0].posterior.beta == pytest.approx(1 + 3600 - taken)


def test_a_regression_forgets_an_excluded_span():
    engine = learned(policy="lin-ts")
    for hour in (1, 2):
        engine.process(*batch(B_WINS, at=hour * HOUR))
    assert "starts again" in engine.control("x", "exclude", since=at(HOUR)).outcome
    engine.process(*batch(A_WINS, at=3 * HOUR))
    assert by_arm(engine)["a"] > 0.95


def test_excluding_the_bad_events_lifts_the_stop_that_they_caused():
    engine = learned(watch={"refund": {"max_lift": 0.1}}, policy="random")
    impressions, refunds = batch(B_WINS, at=HOUR, span=600)
    engine.process(impressions, [each | {"metric": "refund"} for each in refunds])
    pass_time(engine, 3 * HOUR)
    assert by_arm(engine, "status")["b"] == "stopped"
    engine.control("x", "exclude", since=at(-60), until=at(700))
    assert by_arm(engine, "status")["b"] == "stopped"
    engine.control("x", "exclude", since=at(HOUR))
    assert by_arm(engine, "status")["b"] == "serving"


@pytest.mark.parametrize("policy", ["adaptive", "logistic-ts"])
def test_a_reset_forgets_all_that_was_learned_and_keeps_the_totals(policy):
    engine = learned(policy=policy)
    engine.process([shown(n, 610) for n in range(500)])
    engine.control("x", "reset")
    engine.process(clicks=[click(n, 620) for n in range(500)])
    now = engine.policy("x")
    assert (now.has_data, now.estimated_regret, now.comparisons) == (False, 0, [])
    assert by_arm(engine) == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.1)
    assert by_arm(engine, "clicks") == {"a": 800, "b": 100}
    engine.process(*batch({"a": (50, 1000), "b": (200, 1000)}, at=630))
    assert by_arm(engine)["b"] > 0.95


@pytest.mark.parametrize("table", ["x", "x*"])
def test_an_archived_experiment_stays_ended_until_it_is_resumed(table):
    engine = Engine(Config.from_table({"experiments": {table: {}, "other": {"arms": ["a"]}}}))
    engine.process(*batch(A_WINS, experiment="x"))
    other = engine.policy("other")
    engine.control("x", "archive")
    assert engine.policy("other") == other
    restart(engine)
    engine.process(*batch(B_WINS, at=HOUR, experiment="x"))
    assert (engine.policy("x").state, by_arm(engine, "clicks")) == ("archived", {"a": 300, "b": 100})
    assert not len(engine._driver.learner.experiments["x"])
    assert [each.experiment for each in engine.status().policies] == ["other"]
    assert [each.action for each in engine.status(archived=True).policies[1].actions] == ["archive"]
    with pytest.raises(ControlError, match="is archived"):
        engine.control("x", "freeze")
    engine.control("x", "resume")
    engine.process(*batch({"a": (5, 100)}, at=2 * HOUR, experiment="x"))
    assert (engine.policy("x").state, by_arm(engine, "clicks")) == ("learning", {"a": 5})


@pytest.mark.parametrize(
    ("action", "options", "message"),
    [
        ("pause", {}, "choose from freeze, resume"),
        ("ship", {}, "ship needs `arm`"),
        ("ship", {"arm": "bb"}, "no arm 'bb'; did you mean 'b'"),
        ("ship", {"arm": "off"}, "'off' is disabled"),
        ("freeze", {"arm": "a"}, "does not take `arm`"),
        ("rollback", {"to": "yesterday"}, "rollback: to:"),
        ("exclude", {"since": at(9), "until": at(1)}, "must be before"),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(action, options, message):
    engine = learned(arms=["a", "b", "off"], disabled=["off"])
    before = engine.policy("x")
    with pytest.raises(ControlError, match=message):
        engine.control("x", action, **options)
    assert engine.policy("x") == before
