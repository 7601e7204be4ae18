"""Experiments that start by themselves, and end after their silence."""

import pytest

from bandit_worker import Config, Engine
from bandit_worker.core.errors import ConfigError, NoPolicyError
from bandit_worker.pipeline.formats.gradual import decode_snapshot
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.ingest import experiments as ingest_experiments
from bandit_worker.pipeline.learn import experiments
from bandit_worker.pipeline.learn.learner import Learner
from tests.support.events import batch, by_arm, click, outcomes, shown

HOUR = 3600
ARTICLES = {"article-*": {"archive_after": "3h", "policy": "thompson"}, "x": {"policy": "random"}}


def config_of(tables, **top):
    return Config.from_table({"experiments": tables, **top})


def advance(engine, to):
    engine.process(*batch({"a": (300, 300)}, at=to, span=1, experiment="x"))


def live(engine):
    return [each.experiment for each in engine.status().policies]


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("article-1", "random"),
        ("article-2", "ucb"),
        ("article-sport-2", "thompson"),
        ("article-", "ucb"),
        ("why? [1]", "epsilon-greedy"),
        ("whyy [1]", None),
        ("Article-2", None),
    ],
)
def test_an_exact_name_wins_and_then_the_template_that_says_most(name, policy):
    policies = {
        "article-*": "ucb",
        "article-1": "random",
        "article-sport-*": "thompson",
        "why? [*]": "epsilon-greedy",
    }
    engine = Engine(config_of({table: {"policy": each} for table, each in policies.items()}))
    letters = engine.process([shown(1, 0, experiment=name)])
    assert {each.experiment: each.policy for each in engine.status().policies}.get(name) == policy
    assert len(letters) == (policy is None)


def test_each_experiment_of_a_template_learns_by_itself():
    engine = Engine(config_of(ARTICLES))
    with pytest.raises(NoPolicyError, match="give it impressions"):
        engine.policy("article-1")
    for name, best, worst in (("article-1", "a", "b"), ("article-2", "b", "a")):
        engine.process(*batch({best: (200, 1000), worst: (50, 1000)}, experiment=name))
        assert {arm.arm: arm.weight for arm in engine.policy(name).arms}[best] > 0.99
    assert live(engine) == ["article-1", "article-2"]


def test_a_template_alone_takes_no_impression_that_names_no_experiment():
    (letter,) = Engine(config_of({"*": {}})).process([shown(1, 0)])
    assert letter.reason.startswith("experiment: Field required")
    engine = Engine(config_of({"*": {}}, default_experiment="x"))
    engine.process([shown(1, 0), shown(2, 0, experiment="a"), shown(3, 0, experiment=7)])
    assert (live(engine), by_arm(engine, "impressions")) == (["7", "a", "x"], {"a": 1})


def test_silence_archives_it_with_its_results_and_a_name_can_be_used_again():
    engine = Engine(config_of(ARTICLES))
    engine.process(*batch({"a": (20, 100), "b": (5, 100)}, experiment="article-1"))
    advance(engine, 2.9 * HOUR)
    assert live(engine) == ["x", "article-1"]
    advance(engine, 3.1 * HOUR)
    assert live(engine) == ["x"]
    assert list(engine._driver.learner.snapshot().experiments) == ["x"]
    last = engine.policy("article-1")
    assert (last.state, [arm.clicks for arm in last.arms]) == ("archived", [20, 5])

    engine.process([shown("again", 3.2 * HOUR, experiment="article-1")])
    runs = [(each.state, each.arms[0].impressions) for each in engine.status(archived=True).policies[1:]]
    assert runs == [("learning", 1), ("archived", 100)]


def test_neither_an_open_window_nor_a_few_misdated_events_let_it_be_archived():
    engine = Engine(config_of(ARTICLES | {"slow-*": {"archive_after": "1h", "attribution_window": "5h"}}))
    for name in ("article-1", "slow-1"):
        engine.process(*batch({"a": (20, 100)}, experiment=name))
    engine.process([shown(n, 900 * HOUR, experiment="x") for n in range(20)])
    advance(engine, 2 * HOUR)
    assert live(engine) == ["x", "article-1", "slow-1"]
    advance(engine, 6.1 * HOUR)
    assert live(engine) == ["x", "slow-1"]  # its clicks may be 65 minutes late
    advance(engine, 6.2 * HOUR)
    assert live(engine) == ["x"]


@pytest.mark.parametrize("attribution", ["impression", "unit"])
def test_a_late_click_that_is_accepted_is_in_the_results(attribution):
    table = {"archive_after": "10m", "attribution_window": "1m", "attribution": attribution}
    engine = Engine(config_of(ARTICLES | {"brief-*": table}))
    engine.process([shown(1, 0, experiment="brief-1", unit_id="ana")])
    advance(engine, HOUR)
    assert live(engine) == ["x", "brief-1"]
    engine.process(clicks=[click(1, 30, unit_id="ana")])
    advance(engine, 2 * HOUR)
    last = engine.policy("brief-1")
    assert (last.state, last.arms[0].clicks) == ("archived", 1)


def test_a_change_to_a_template_reaches_its_experiments_and_survives_a_restart():
    engine = Engine(config_of(ARTICLES))
    engine.process(*batch({"a": (20, 100), "b": (5, 100)}, experiment="article-1"))
    engine.configure(config_of(ARTICLES | {"article-*": {"archive_after": "1h", "policy": "random"}}))
    driver = engine._driver
    driver.learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(driver.learner.snapshot())))
    assert [(arm.weight, arm.clicks) for arm in engine.policy("article-1").arms] == [(0.5, 20), (0.5, 5)]
    advance(engine, 2 * HOUR)
    assert live(engine) == ["x"]


def test_a_flood_of_names_is_bounded_and_real_experiments_stay_and_start(monkeypatch):
    for module in (experiments, ingest_experiments):
        monkeypatch.setattr(module, "MAX_EXPERIMENTS", 30)
    engine = Engine(config_of(ARTICLES))
    engine.process(*batch({"a": (5, 25)}, experiment="article-old"))
    for step in range(12):
        flood = [shown(f"{step}-{n}", 60 + step, experiment=f"article-{step}-{n}") for n in range(50)]
        real = [shown(f"new-{step}-{n}", 60 + step, experiment="article-new") for n in range(2 * (step > 1))]
        engine.process(flood + real)
    status = engine.status()
    shown_in = {each.experiment: each.arms[0].impressions for each in status.policies}
    assert (len(shown_in), shown_in["article-old"], shown_in["article-new"]) == (30, 25, 20)
    assert outcomes(status.events.impressions) == {"accepted": 645}
    assert f"{645 - sum(shown_in.values())} accepted events are in no arm's totals" in status.warnings[0]


def test_only_a_template_has_a_time_to_archive_after():
    with pytest.raises(ConfigError, match="is for a template"):
        config_of({"x": {"archive_after": "1d"}})


def test_a_gradual_snapshot_is_of_its_first_moment_whatever_happens_meanwhile():
    table = {"experiments": {"a-*": {}}}
    engine = Engine(Config.from_table(table))

    def show(names, number):
        shown = [{"impression_id": f"{name}{number}", "experiment": name, "arm": number} for name in names]
        engine.process([each | {"timestamp": 1_700_000_000 + number} for each in shown])

    show([f"a-{n}" for n in range(6)], 0)
    learner = engine._driver.learner
    expected, snapshot = SNAPSHOT.encode(learner.snapshot()), learner.gradual_snapshot()
    messages = snapshot.take(1) + snapshot.take(1)
    show(["a-0", "a-5", "a-new"], 1)
    engine.control("a-1", "archive")
    engine.configure(Config.from_table({"experiments": {"a-*": {}, "a-2": {"arms": ["x", "y"]}}}))
    while not snapshot.is_taken:
        messages += snapshot.take(1)
    assert SNAPSHOT.encode(decode_snapshot(messages)) == expected != SNAPSHOT.encode(learner.snapshot())


def test_a_template_has_a_starting_policy_and_no_event_can_name_it():
    engine = Engine(config_of({"article-*": {"disabled": ["z"]}, "box-*": {"arms": ["a", "b"]}, "*": {}}))
    assert [(arm.arm, arm.status) for arm in engine.policy("article-*").arms] == [("z", "disabled")]
    assert [arm.weight for arm in engine.policy("box-*").arms] == pytest.approx([0.5, 0.5], abs=0.01)
    for name in ("article-*", "*", "a*b"):
        (letter,) = engine.process([shown("1", 0, experiment=name)])
        assert "not in the config" in letter.reason
    assert live(engine) == []
    with pytest.raises(ValueError, match="is a template"):
        engine.control("box-*", "freeze")
