"""More experiments than one turn of the loop can publish, and more in all than a worker could keep."""

import gc
import tomllib
from collections import deque

import pytest

from bandit_worker import Config
from bandit_worker.log.ports import Partition
from bandit_worker.messages.status import Tally
from bandit_worker.pipeline.learn import learner, siblings
from bandit_worker.pipeline.learn.fitting import Fitter
from bandit_worker.pipeline.learn.learner import Outdated
from bandit_worker.worker.monitoring.metrics import WorkerCollector
from bandit_worker.worker.publication_queue import PublicationQueue
from benchmarks.churn import TEMPLATE, wave
from tests.support.schedules import World
from tests.support.traffic import Send

NAMES = [f"x{n:02}" for n in range(60)]


class Site:
    """Each policy takes 10 ms of the test's clock."""

    def __init__(self, monkeypatch):
        self.table = {"experiments": {name: {"arms": ["a", "b"]} for name in NAMES}}
        self.world = world = World(0, Config.from_table(self.table), shards=1)
        world.cluster.sizes |= {"impressions": 1, "clicks": 1}
        self.process, self.rounds = world.start(), 0
        publish = Fitter.publication

        def slowly(*arguments):
            world.seconds += 0.01
            return publish(*arguments)

        monkeypatch.setattr(Fitter, "publication", slowly)
        self.run_until(lambda: self.process.health.last_published)

    def send(self, shown, clicked=()):
        self.rounds += 1
        now_ms = self.world.clock.wall() // 1000
        for stream, names in (("impressions", shown), ("clicks", clicked)):
            events = (
                {"impression_id": f"{self.rounds}{name}", "experiment": name, "arm": "a", "timestamp": now_ms}
                for name in names
            )
            self.world.produce([Send(0, stream, each, 0) for each in events])

    def turn(self):
        """Returns how long it took."""
        self.world.seconds += 0.05
        started_s = self.world.seconds
        self.process.worker.turn()
        return self.world.seconds - started_s

    def run_until(self, condition):
        for _ in range(1000):
            if condition():
                return
            self.turn()
        raise AssertionError("It never got there.")

    def totals(self, total):
        policies = self.world.status()["policies"]
        return {each["experiment"]: sum(arm[total] for arm in each["arms"]) for each in policies}

    def accepted(self, stream):
        return self.world.status()["events"][stream]["accepted"]


@pytest.fixture
def site(monkeypatch):
    return Site(monkeypatch)


def test_a_click_goes_ahead_of_impressions_and_no_count_is_ahead_of_its_policy(site):
    site.send(NAMES)
    site.run_until(lambda: site.totals("impressions")[NAMES[0]])
    site.send(NAMES[-1:], clicked=NAMES[-1:])
    site.run_until(lambda: site.totals("clicks")[NAMES[-1]])
    assert not site.totals("impressions")[NAMES[-2]]
    while site.accepted("impressions") < len(NAMES) + 1:
        assert site.turn() < 0.35
        assert site.accepted("impressions") <= sum(site.totals("impressions").values())
    versions = [(each["experiment"], each["version"]) for each in site.world.published()]
    assert len(versions) == len(set(versions))


def test_a_change_goes_ahead_of_clicks_and_they_ahead_of_the_rest():
    queue = PublicationQueue()
    queue.add(1, Outdated(set(), dict.fromkeys("cb"), {"a", "d"}), Tally(version=1))
    queue.add(2, Outdated({"e"}, {"d": None}, {"b"}), Tally(version=2))
    assert [queue.take(only_urgent=True) for _ in range(5)] == ["e", "c", "b", "d", None]
    assert queue.take_tally() is None
    queue.add(3, Outdated(set(), {"e": None}, set()), Tally(version=3))
    assert queue.take(only_urgent=False) == "a"
    assert queue.take_tally() == (2, Tally(version=2))


@pytest.mark.slow
def test_under_steady_clicks_the_others_still_get_their_turn(site):
    site.send(NAMES)
    for turn in range(150):
        if turn % 4 == 0:
            site.send(NAMES[:10], clicked=NAMES[:10])
        site.turn()
    assert all(site.totals("impressions").values())
    assert site.accepted("impressions") > len(NAMES)


def entries_held(root, apart):
    """In all the collections that the worker's own objects lead to."""
    seen, waiting, entries = {id(each) for each in apart}, [root], 0
    while waiting:
        each = waiting.pop()
        is_collection = isinstance(each, dict | list | set | tuple | deque)
        if id(each) not in seen and (is_collection or type(each).__module__.startswith("bandit_worker")):
            seen.add(id(each))
            entries += len(each) if is_collection else 1
            waiting += gc.get_referents(each)
    return entries


@pytest.mark.slow
def test_nothing_grows_while_experiments_come_and_go(monkeypatch):
    monkeypatch.setattr(learner, "_SPARE_ARM_NAMES", 0)
    monkeypatch.setattr(siblings, "_MOST_FINDINGS", 8)
    world, sizes = World(0, Config.from_table(tomllib.loads(TEMPLATE)), shards=1), []
    world.cluster.sizes |= {"impressions": 1, "clicks": 1}
    process, kafka, cluster = world.start(), world.config.kafka, world.cluster
    for number in range(40):
        for stream, events in zip(("impressions", "clicks"), wave(number, experiments=5), strict=True):
            world.produce([Send(0, stream, each, 0) for each in events])
        world.drain()
        snapshots = Partition(kafka.snapshots_topic, 0)
        stored = cluster.records[snapshots][cluster.trimmed[snapshots] :]
        last = {each.key: each.value for each in cluster.records[Partition(kafka.policies_topic, 0)]}
        sizes.append(
            {
                "entries": entries_held(process.worker, apart=[process.client.log]),
                "snapshot": sum(len(each.value) for each in stored),
                "series": sum(len(each.samples) for each in WorkerCollector(process.health).collect()),
                "keys": sum(value is not None for value in last.values()),
            }
        )
    for name in sizes[0]:
        earlier, later = (max(each[name] for each in part) for part in (sizes[10:20], sizes[30:]))
        assert 0 < later < earlier * (1.2 if name == "snapshot" else 1.005), [each[name] for each in sizes]
