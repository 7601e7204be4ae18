"""A template's experiments learn from each other."""

from copy import deepcopy
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from bandit_worker import Config, Engine
from bandit_worker.cli.status import print_status
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.visitors import START, Visitors
from bandit_worker.pipeline.formats.evidence import Tick
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.learn import siblings
from bandit_worker.pipeline.learn.learner import Learner
from benchmarks.regret.closed_loop import run_policy, summarise
from benchmarks.regret.newsroom import Sums, play, run_template, template_config
from benchmarks.regret.upworthy import world_of
from tests.support.events import batch

HOUR = 3600


def config_of(**settings):
    tables = {"article-*": {"attribution_window": "1m", **settings}, "x": {"attribution_window": "1m"}}
    return Config.from_table({"experiments": tables})


def advance(engine, to):
    engine.process(*batch({"a": (150, 300), "b": (100, 300)}, at=to, span=1, experiment="x"))


def process(engine, results, at=0):
    """One batch for {experiment: its results}."""
    made = [batch(each, at=at, span=600, experiment=name) for name, each in results.items()]
    engine.process(*(list(chain(*streams)) for streams in zip(*made, strict=True)))


def articles(count=8):
    return {f"article-{at}": {"a": (40 + at, 500), "b": (60 - at, 500)} for at in range(count)}


def newsroom(**more):
    engine = Engine(config_of())
    process(engine, articles() | more)
    advance(engine, HOUR)
    return engine


def newcomer(engine, at=2 * HOUR):
    process(engine, {"article-new": {"a": (0, 1), "b": (0, 1)}}, at)
    return engine.policy("article-new")


def test_live_siblings_teach_the_rate_and_silent_ones_the_lifetime(capsys):
    engine = Engine(config_of())
    process(engine, articles())
    usual = newcomer(engine, at=600).template
    assert (usual.name, usual.experiments, usual.lifetime_impressions) == ("article-*", 8, None)
    assert usual.mean == pytest.approx(0.1, rel=0.1)
    advance(engine, HOUR)
    policy = newcomer(engine)
    assert policy.template.lifetime_impressions == pytest.approx(1000, rel=0.1)
    assert 0.01 < policy.template.arm_deviation < 0.025
    assert all(0.02 < arm.interval[0] < 0.1 < arm.interval[1] < 0.25 for arm in policy.arms)
    print_status(engine.status(), as_json=False)
    assert "Usual in 8 experiments of article-*: a mean of 0.1" in capsys.readouterr().out


def test_other_experiments_are_as_they_would_be_alone():
    alone, beside = Engine(config_of()), newsroom()
    advance(alone, HOUR)
    first, second = (
        each.policy("x").model_dump(exclude={"version", "published_at"}) for each in (alone, beside)
    )
    assert first == second
    assert first["template"] is None


def test_invented_names_teach_nothing():
    flood = {f"article-junk-{at}": {"a": (25, 25)} for at in range(60)}
    assert newcomer(newsroom(**flood)).template == newcomer(newsroom()).template


@pytest.mark.parametrize("results", [{"a": (9000, 9000), "b": (10, 9000)}, {"a": (0, 9000), "b": (0, 9000)}])
def test_one_huge_and_poisoned_experiment_does_not_sway_it(results):
    clean, poisoned = (newcomer(newsroom(**more)).template for more in ({}, {"article-bad": results}))
    assert poisoned.experiments == 9
    assert poisoned.mean == pytest.approx(clean.mean, rel=0.1)
    assert poisoned.arm_deviation == pytest.approx(clean.arm_deviation, rel=0.4)
    assert poisoned.lifetime_impressions == clean.lifetime_impressions


def test_it_keeps_only_the_latest_findings_and_no_archived_life(monkeypatch):
    monkeypatch.setattr(siblings, "_MOST_FINDINGS", 6)
    engine = newsroom()
    process(engine, {f"article-late-{at}": {"a": (150, 500)} for at in range(6)}, at=2 * HOUR)
    advance(engine, 8 * 24 * HOUR)
    assert not engine._driver.learner.snapshot().templates["article-*"].lives
    usual = newcomer(engine, at=8 * 24 * HOUR).template
    assert (usual.experiments, usual.mean) == (6, pytest.approx(0.3, rel=0.05))


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [({"reward": "poisson"}, False), ({"goal": "order"}, False), ({"holdout": 0.1}, True)],
)
def test_another_reward_or_goal_starts_it_afresh(change, is_kept):
    engine = newsroom()
    engine.configure(config_of(**change))
    assert bool(newcomer(engine).template) == is_kept


def test_a_change_refits_no_sibling():
    learner = (engine := newsroom())._driver.learner
    advance(engine, 2 * HOUR)
    before = engine.policy("article-0")
    process(engine, {"article-new": {"a": (90, 500)}}, at=3 * HOUR)
    assert engine.policy("article-new").template.experiments == 9
    assert engine.policy("article-0") is before
    assert not any(learner.take_outdated())


def worlds_of(count, steps, reward="bernoulli", scale=0.03, gap=None):
    rng = np.random.default_rng(0)
    means = scale * rng.lognormal(0, 0.3, (count, 1)) * rng.lognormal(0, 0.25, (count, 4))
    worlds = [world_of(each, 500, at * (gap or steps), steps) for at, each in enumerate(means)]
    return [replace(each, reward=reward, deviation=3 * abs(scale)) for each in worlds]


def rng_of(number):
    return np.random.default_rng([number, 1])


def test_a_restart_between_any_two_records_changes_nothing():
    worlds, states = worlds_of(8, steps=4, gap=2), []
    for restarts in (False, True):
        feedback = Sums(worlds[0], template_config(worlds[0], ExperimentConfig()))
        driver, tick = feedback.pipeline, feedback.pipeline.tick

        def restart_and_tick(driver=driver, tick=tick):
            driver.learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(driver.learner.snapshot())))
            tick()

        driver.tick = restart_and_tick if restarts else tick
        last = [steps[-1].policy for _, steps in play(worlds, feedback, rng_of)][-1]
        driver.learner.apply(Tick(author="", least_version=0))
        stored = SNAPSHOT.decode(SNAPSHOT.encode(driver.learner.snapshot())).templates
        states.append((last.arms, last.template, repr(stored)))
    assert states[0] == states[1]
    assert states[0][1].lifetime_impressions


def taught(worlds):
    feedback = Sums(worlds[0], template_config(worlds[0], ExperimentConfig()))
    list(play(worlds, feedback, rng_of))
    return feedback


@pytest.mark.parametrize(
    ("reward", "scale"), [("bernoulli", 0.03), ("poisson", 4.0), ("gaussian", 2e6), ("gaussian", -1e-4)]
)
def test_a_new_experiment_starts_from_the_usual_whatever_the_reward(reward, scale):
    *worlds, new = worlds_of(13, steps=3, reward=reward, scale=scale)
    visitors = Visitors(replace(new, visitors=np.full(3, 4)), rng_of(0))
    events = visitors.visit(0, np.ones(4))
    policy = taught(worlds).learn(
        12, new, events._replace(shown=np.ones(4, int), clicks=events.clicks[:0], end=events.shown_at - 1)
    )
    assert policy.template.mean == pytest.approx(scale, rel=0.3)
    low, high = policy.arms[0].interval
    truths = np.array([each.means[0] for each in worlds_of(200, steps=1, reward=reward, scale=scale)])
    assert np.mean((low < truths) & (truths < high)) > 0.88
    assert high - low < 8 * abs(scale)


def test_it_explores_more_when_its_siblings_lived_longer():
    weights = []
    for visitors in (500, 50_000):
        *worlds, new = [replace(each, visitors=np.full(4, visitors)) for each in worlds_of(11, steps=4)]
        feedback = taught(worlds)
        new = replace(new, means=np.tile([0.04, 0.03, 0.0, 0.0], (4, 1)))
        events = Visitors(new, rng_of(0)).arrive(
            1900, np.array([17, 2, 0, 0]), *(new.times_s[:2] * 1e6 + START).astype(int)
        )
        events.clicks["count"] = [68, 6]
        weights.append(feedback.learn(10, new, events).arms[1].weight)
    assert weights[0] < 0.1
    assert weights[1] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "visitors"),
    [
        ([0.03, 0.033, 0.03], 10_000),
        ([0.5, 0.6, 0.4], 100),
        ([0.0002, 0.0006, 0.0002], 2000),
        ([0.001, 0.3, 0.03], 100),
    ],
    ids=["long-lived", "high", "low", "far-apart"],
)
def test_an_unusual_experiment_finds_its_best_arm(rates, visitors):
    usual = taught(worlds_of(20, steps=4))
    world = world_of(np.array(rates), visitors, first_step=80, steps=40)
    runs, shares = [], []
    for seed in range(4):
        feedback = deepcopy(usual)
        ((_, steps),) = play([world], feedback, lambda _, seed=seed: rng_of(seed), first=20)
        shares.append(sum(step.shown[1] for step in steps[-10:]) / (10 * visitors))
        runs.append(summarise(world, world.gaps, steps))
    assert min(shares) > 0.75
    assert np.mean([run.coverage for run in runs]) > 0.85


@pytest.mark.slow
def test_tests_lose_less_together_than_alone():
    worlds, settings = worlds_of(100, steps=10), ExperimentConfig()
    together = run_template(worlds, settings, rng_of)
    alone = [run_policy(each, settings, rng_of(at)) for at, each in enumerate(worlds)]
    assert sum(run.regret for run in together) < sum(run.regret for run in alone)
    assert np.mean([run.coverage for run in together]) > 0.92
