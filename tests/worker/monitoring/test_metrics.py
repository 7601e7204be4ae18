"""The series, from whole workers on the in-memory log."""

import re
import subprocess
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from bandit_worker import Config
from bandit_worker.core.errors import LogError
from bandit_worker.worker.health import LastPublished
from bandit_worker.worker.monitoring.follower import TopicFollower
from bandit_worker.worker.monitoring.metrics import WorkerCollector
from tests.support.events import T0, batch
from tests.support.memory_log import MemoryClient
from tests.support.newsroom import Newsroom
from tests.support.results import catalogue, crowded
from tests.support.schedules import World
from tests.support.traffic import HOUR, Send, generate

AWKWARD = 'a "quoted"\\ {arm}\n'


def scrape(process, collector=None):
    families = (collector or WorkerCollector(process.health)).collect()
    return {
        (each.name.removeprefix("bandit_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


def world_of(experiments, impressions=(), clicks=()):
    world = World(0, Config.from_table({"experiments": experiments}), shards=2)
    world.cluster.sizes |= {"impressions": 1, "clicks": 1}
    for stream, events in (("impressions", impressions), ("clicks", clicks)):
        world.produce([Send(0, stream, event, 0) for event in events])
    world.settle(lambda: bool(world.published()))
    world.drain()
    world.idle(6)
    return world


@pytest.fixture
def world():
    impressions, clicks = batch({AWKWARD: (100, 1000), "b": (900, 3000)}, delay=3)
    stray = [{"impression_id": f"stray-{n}", "timestamp": T0 + 600} for n in range(3)]
    world = world_of({"x": {"policy": "thompson"}}, impressions, clicks)
    world.produce([Send(0, "clicks", event, 0) for event in stray])  # among the others they would be outliers
    world.drain()
    world.idle(6)
    return world


def test_values_match_those_worked_by_hand(world):
    found = scrape(world.processes[0])
    expected = {
        ("impressions_total", "x", AWKWARD): 1000,
        ("posterior_mean", "x", "b"): 0.3,
        ("posterior_lower", "x", "b"): 0.3 - 0.0164,
        ("posterior_upper", "x", "b"): 0.3 + 0.0164,
        ("p_best", "x", "b"): 1,
        ("pending_impressions", "x"): 4000,
        ("click_delay_seconds_bucket", "x", "2.097"): 0,
        ("click_delay_seconds_bucket", "x", "4.194"): 1000,
        ("consumed_records_total", "clicks"): 1003,
        ("consumer_lag_records", "impressions"): 0,
        ("waiting_clicks",): 3,
        ("skipped_events_total", "clicks"): 0,
        ("click_join_ratio",): 1,
        ("policy_version", "x"): world.published()[-1]["version"],
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.01)
    assert found["click_delay_seconds_sum", "x"] == pytest.approx(3000, rel=0.2)
    world.seconds += 5
    for name in (("policy_age_seconds", "x"), ("learner_idle_seconds",), ("watermark_delay_seconds",)):
        assert scrape(world.processes[0])[name] == pytest.approx(found[name] + 5, abs=0.01)


@pytest.mark.slow
def test_regret_matches_that_worked_by_hand_once_the_prior_counts_for_little():
    world = world_of(
        {"x": {"policy": "thompson"}}, *batch({"a": (400, 4000), "b": (3600, 12_000)}, span=3600)
    )
    found = scrape(world.processes[0])
    expected = {
        ("estimated_regret", "x"): 4000 * 0.2,
        ("even_split_regret", "x"): 8000 * 0.2,
        ("regret_per_impression", "x"): 0.05,
        ("even_split_regret_per_impression", "x"): 0.1,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.01)
    # The gap's standard error is 0.0063, so 90% of the posterior is within 42 of the regret.
    ends = [found[f"estimated_regret_{end}", "x"] for end in ("lower", "upper")]
    assert ends == pytest.approx([800 - 42, 800 + 42], abs=15)


def test_a_contextual_experiment_has_regret_over_time_and_no_check_of_its_weights():
    # Each arm earns 0.6 in its own weather and 0.2 in the other. First both are shown, then the right one.
    impressions, clicks = [], []
    for weather, right, wrong in (("sun", "a", "b"), ("rain", "b", "a")):
        for at, results in ((0, {right: (300, 500), wrong: (100, 500)}), (100, {right: (600, 1000)})):
            shown, clicked = batch(results, at=at, context={"weather": weather})
            impressions, clicks = impressions + shown, clicks + clicked
    settings = {"policy": "lin-ts", "features": {"weather": ["sun", "rain"]}, "attribution_window": "5s"}
    world = world_of(
        {"x": settings},
        *(sorted(each, key=lambda event: event["timestamp"]) for each in (impressions, clicks)),
    )
    found = scrape(world.processes[0])
    assert found["estimated_regret", "x"] == pytest.approx(1000 * 0.4, rel=0.1)
    assert found["even_split_regret", "x"] == pytest.approx(2000 * 0.4, rel=0.1)
    assert found["regret_per_impression", "x"] < 0.02
    assert found["even_split_regret_per_impression", "x"] == pytest.approx(0.2, rel=0.1)
    assert ("traffic_mismatch_ratio", "x") not in found
    assert ("p_best", "x", "a") not in found


def test_a_catalogues_totals_include_the_arms_that_it_does_not_list(world):
    (process,) = world.processes
    tally = process.health.last_published.tally
    process.health.last_published = LastPublished({"carousel": catalogue()}, {}, tally, 0)
    found = scrape(process)
    names = ("catalogue_impressions_total", "catalogue_clicks_total", "catalogue_reward", "omitted_arms")
    assert [found[name, "carousel"] for name in names] == [72_000, 1300, 20_901, 5000]


def test_promtool_accepts_them_names_stay_text_and_all_are_documented(world, program):
    text = generate_latest(WorkerCollector(world.processes[0].health))
    subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)
    samples = [each for family in text_string_to_metric_families(text.decode()) for each in family.samples]
    assert {each.labels["arm"] for each in samples if "arm" in each.labels} == {AWKWARD, "b"}
    manual = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    assert set(re.findall(r"# TYPE (\w+)", text.decode())) == set(re.findall(r"`(bandit_\w+)`", manual))


def test_a_backlog_shows_as_lag():
    world = World(0)
    world.produce(generate(0, 300, span=HOUR).sends)
    process = world.start()
    world.turn(process)
    waiting = sum(len(world.cluster.records[each]) for each in world.cluster.partitions(["impressions"]))
    assert scrape(process)["consumer_lag_records", "impressions"] == waiting > 0


def test_a_stuck_worker_and_a_removed_experiment_leave_no_series():
    world = world_of({name: {"arms": ["a"]} for name in "xy"})
    (process,) = world.processes
    assert ("policy_version", "y") in scrape(process)
    process.worker.configure(Config.from_table({"experiments": {"x": {"arms": ["a"]}}}), world.clock.wall())
    world.idle(8)
    assert {key[1] for key in scrape(process) if key[1:2] in (("x",), ("y",))} == {"x"}
    world.seconds += 11
    assert not [key for key in scrape(process) if "x" in key or "lag" in key[0]]
    assert scrape(process)["ready",] == 0


def test_a_worker_that_gets_the_learner_back_shows_no_older_counts(world):
    (first,) = world.processes
    world.kill(first)  # in truth only frozen
    world.produce([Send(0, "impressions", event, 0) for event in batch({"b": (0, 500)}, at=100)[0]])
    world.drain()
    world.kill(world.processes[0])
    world.cluster.trimmed.clear()  # as if the other had not saved yet
    first.client.trim = lambda *_: None
    world.revive(first)
    seen = []
    for _ in range(30):
        world.turn(first)
        seen.append(scrape(first).get(("impressions_total", "x", "b")))
    assert set(seen) - {None} == {3500}


def test_series_are_bounded_and_small_experiments_keep_every_arm(world):
    (process,) = world.processes
    last_published = process.health.last_published
    policy, report = last_published.policies["x"], last_published.reports["x"]
    arms = [policy.arms[0].model_copy(update={"arm": str(n), "impressions": 100 + n}) for n in range(3000)]

    def exported(sizes):
        policies = {
            name: policy.model_copy(update={"experiment": name, "arms": arms[:size]})
            for name, size in sizes.items()
        }
        process.health.last_published = LastPublished(
            policies, dict.fromkeys(policies, report), last_published.tally, 0
        )
        found = scrape(process)
        assert len(found) < 9 * 5000 + 37 * len(sizes) + 100  # as docs/monitoring.md says
        kept = Counter(key[1] for key in found if key[0] == "policy_weight")
        assert {name: kept[name] + found["omitted_arms", name] for name in sizes} == sizes
        return kept

    kept = exported({"ordinary": 80} | {f"huge-{n}": 3000 for n in range(10)})
    assert (kept["ordinary"], kept["huge-0"]) == (80, 492)
    assert set(exported({str(n): 80 for n in range(1000)}).values()) == {5}


def test_comparisons_and_watched_totals_are_bounded_and_every_experiment_shows_a_stop(world):
    (process,) = world.processes
    last, large = process.health.last_published, crowded()
    policies = {f"e{n}": large.model_copy(update={"experiment": f"e{n}"}) for n in range(20)}
    policies["small"] = crowded(4, 1, experiment="small")
    process.health.last_published = LastPublished(policies, {}, last.tally, 0)
    found = scrape(process)
    lifts = Counter(key[1] for key in found if key[0] == "lift")
    assert 1000 < sum(lifts.values()) <= 2000 >= sum(key[0] == "watched_reward" for key in found)
    assert (lifts["small"], lifts["e0"] + found["omitted_comparisons", "e0"]) == (6, 39 * 21)
    assert sum(key[0] == "arm_stopped" for key in found) == 20 * 10 + 1
    names = ("lift_lower", "lift", "lift_upper", "lift_significant", "watched_clicks_total")
    assert [found[name, "small", "metric-0", "arm-3"] for name in names] == pytest.approx(
        [0.2, 0.3, 0.4, 1, 3]
    )


def test_no_counter_falls_when_an_earlier_exposure_moves_a_unit():
    def exposures(arm, at, units):
        return [{"unit_id": unit, "arm": arm, "timestamp": T0 + at} for unit in units]

    orders = [{"unit_id": unit, "timestamp": T0 + 100} for unit in range(10)]
    world = world_of(
        {"x": {"attribution": "unit", "policy": "thompson"}}, exposures("a", 99, range(10)), orders
    )
    (process,) = world.processes
    collector = WorkerCollector(process.health)

    def after(events):
        world.produce([Send(0, "impressions", event, 0) for event in events])
        world.drain()
        world.idle(6)
        return scrape(process, collector)

    before, held = after([]), after(exposures("b", 0, range(3)))
    exact = scrape(process)
    counters = [key for key in before if key[0].endswith(("_total", "_bucket", "_count", "_sum"))]
    assert {key[0] for key in counters if exact[key] < before[key]} >= {
        *("impressions_total", "clicks_total", "click_delay_seconds_bucket")
    }
    assert all(held[key] >= before[key] for key in counters)
    assert (held["reward", "x", "a"], held["crossovers_total", "x"]) == (7, 3)
    process.health.note_release()
    assert ("impressions_total", "x", "a") not in scrape(process, collector)
    assert after(exposures("a", 99, [10]))["impressions_total", "x", "a"] == 10
    assert after(exposures("a", 99, range(11, 300)))["impressions_total", "x", "a"] == 297
    # Most of them move, which is as good as starting again.
    assert after(exposures("b", 0, range(20, 300)))["impressions_total", "x", "a"] == 17


def test_every_experiment_gets_its_report_stored_though_they_take_turns():
    world = world_of({f"e{n}": {"arms": ["a", "b"], "policy": "random"} for n in range(50)})
    world.idle(12)
    follower = TopicFollower(
        lambda: world.config, lambda: nullcontext(MemoryClient(world.cluster, "")), world.processes[0].health
    )
    assert all(follower.overview(name).experiments[0].report for name in world.config.experiments)
    assert [each.name for each in follower.overview("E1").experiments[:2]] == ["e1", "e10"]
    assert (len(follower.overview("").experiments), follower.overview("").matching) == (10, 50)


def test_while_kafka_is_down_the_page_keeps_what_it_knew_and_says_so(world):
    client = MemoryClient(world.cluster, "")
    follower = TopicFollower(lambda: world.config, lambda: nullcontext(client), world.processes[0].health)
    before = follower.overview("")
    assert (before.warnings, before.experiments[0].impressions) == ([], 4000)

    def fail(*_):
        raise LogError("Kafka is down.")

    client.ends, world.seconds = fail, world.seconds + 1
    during = follower.overview("")
    assert during.experiments == before.experiments
    assert during.warnings == ["What is shown may be out of date. Kafka is down."]
    del client.ends
    world.seconds += 1
    assert follower.overview("") == before


def test_a_jump_and_discounted_impressions_have_series():
    usual, later = (
        batch({"a": (50, 1000), "b": (20, 1000)}),
        batch({"a": (50, 1000), "b": (400, 1000)}, at=600),
    )
    bot = batch({"a": (100, 100)}, at=0, span=1, unit_id="bot")
    world = world_of({"x": {"policy": "thompson"}}, *(bot[at] + usual[at] + later[at] for at in (0, 1)))
    series = {key: value for process in world.processes for key, value in scrape(process).items()}
    assert series["rate_jump", "x", "b"] == 1
    assert series["discounted_impressions", "x"] == series["discounted_reward", "x"] == 100


def test_a_templates_experiments_are_found_bounded_in_series_and_freed(monkeypatch):
    monkeypatch.setattr("bandit_worker.worker.monitoring.selection.MAX_EXPERIMENTS_IN_METRICS", 2)
    room = Newsroom()
    room.show("article-1", "article-2", "article-3")
    room.show("article-4", times=20)
    room.run()
    room.act("article-1", "freeze")
    (process,) = room.processes
    follower = TopicFollower(lambda: room.config, lambda: nullcontext(room.reader), process.health)
    assert [each.name for each in follower.overview("").experiments][:2] == ["x", "article-1"]
    assert [(each.name, each.clicks) for each in follower.overview("le-4").experiments] == [("article-4", 20)]
    found = scrape(process)
    assert {key[1:] for key in found if key[0] == "policy_state"} == {
        *(("x", "learning"), ("article-1", "frozen"), ("article-4", "learning"))
    }
    assert (found["live_experiments", "article-*"], found[("omitted_experiments",)]) == (4, 2)
    assert [key for key in found if key[0] == "frozen_seconds" or "article-2" in key] == [
        ("frozen_seconds", "article-1")
    ]
    room.act("article-4", "archive")
    assert not any("article-4" in key for key in scrape(process))
    room.wait(hours=2)
    room.run()
    found = scrape(process)
    assert (found[("archived_experiments_total",)], "article" in str(found)) == (4, False)
    assert follower.overview("").configured == 1
