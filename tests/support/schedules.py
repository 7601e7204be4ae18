"""Runs real workers on the in-memory log under one seeded schedule of faults, and checks the outcome."""

import json
import random
from base64 import b64decode
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest

from bandit_worker import Config, Engine
from bandit_worker.core.errors import LogError
from bandit_worker.log.ports import Clock, Partition
from bandit_worker.messages.events import STREAMS
from bandit_worker.pipeline.formats import fragments
from bandit_worker.pipeline.join import shard
from bandit_worker.worker import join_task, learn_task, snapshots
from bandit_worker.worker.health import Health
from bandit_worker.worker.loop import Worker
from bandit_worker.worker.status import read_status
from tests.support.memory_log import MemoryClient, MemoryCluster
from tests.support.shaped_traffic import SHAPED, reshape
from tests.support.traffic import EXPERIMENTS, HOUR, MINUTE, START, encode, generate, summary
from tests.support.unit_traffic import UNIT_EXPERIMENTS, generate_units, has_a_raw_unit, stored_bytes

NOW_US = 1_800_000_000_000_000
_DISCOVERING = {"policy": "contextual", "features": {"n": "number", "country": "category"}}
_RIDGE = {
    "arms": ["a", "b", 3],
    "policy": "lin-ucb",
    "ridge": 1,
    "raw_features": True,
    "features": {"n": "number", "country": ["kr", "jp"]},
}


class CrashError(Exception):
    pass


@dataclass(eq=False)
class Process:
    client: MemoryClient
    health: Health
    worker: Worker | None = None
    is_suspended: bool = False


def _subscription(config):
    return [*config.consumed_topics, config.kafka.shuffle_topic, config.kafka.evidence_topic]


class World:
    def __init__(self, seed, config=None, shards=None):
        self.rng = rng = random.Random(seed)
        self.config = config or Config.from_table({"experiments": EXPERIMENTS})
        kafka, shards = self.config.kafka, shards or rng.choice([1, 2, 3])
        inputs = self.config.consumed_topics
        sizes = dict.fromkeys(kafka.all_topics, 1) | {name: rng.randint(1, 3) for name in inputs}
        sizes |= {kafka.shuffle_topic: shards, kafka.snapshots_topic: shards + 1}
        self.cluster = MemoryCluster(rng, sizes, _subscription(self.config))
        self.seconds, self._topics = 0.0, {name: each.topic for name, each in self.config.mappings.items()}
        self.clock = Clock(lambda: self.seconds, lambda: NOW_US + int(self.seconds * 1e6), lambda _: None)
        self.processes, self.stray_writes, self.homes = [], [], {}
        self.fault_rate, self.faults = 0.0, Counter()

    def produce(self, sends):
        for send in sends:
            topic = self._topics[send.stream]
            number = self.homes.setdefault((topic, send.key), send.key % self.cluster.sizes[topic])
            self.cluster.append(Partition(topic, number), encode(send.event))

    def start(self, config=None, revision=0):
        process = Process(MemoryClient(self.cluster, self.config.kafka.group), Health(self.clock))
        process.client.subscribed = _subscription(config or self.config)
        process.worker = Worker(
            config or self.config, revision, process.client.log, self.clock, process.health
        )
        process.client.before_call = lambda: self._maybe_fail(process)
        self.processes.append(process)
        return process

    def turn(self, process):
        self.seconds += self.rng.choice([0.3, 1.1, 4])
        try:
            process.worker.turn()
        except (CrashError, LogError):
            self.kill(process)

    def kill(self, process):
        """What it had in flight is lost, lands now, or lands much later."""
        self.processes.remove(process)
        self._expel(process)
        for write in process.client.unflushed:
            fate = self.rng.choice(["lost write", "landed", "late write"])
            self.faults[fate] += 1
            if fate == "landed":
                self.cluster.append(*write)
            elif fate == "late write":
                self.stray_writes.append(write)

    def revive(self, process):
        """It was not dead after all, and rejoins with what it had in memory."""
        self.processes.append(process)

    def step(self):
        running = [each for each in self.processes if not each.is_suspended]
        if not running or (len(self.processes) < 3 and self.rng.random() < 0.03):
            running.append(self.start())
        self.turn(self.rng.choice(running))
        if self.stray_writes and self.rng.random() < 0.1:
            self.cluster.append(*self.stray_writes.pop(self.rng.randrange(len(self.stray_writes))))

    def settle(self, is_done, turns=400):
        for _ in range(turns):
            for process in list(self.processes) or [self.start()]:
                self.turn(process)
            if is_done():
                return
        raise AssertionError(f"Never settled: {summary(self.status())}")

    def drain(self):
        total = sum(
            len(self.cluster.records[each]) for each in self.cluster.partitions(self.config.consumed_topics)
        )
        turns = 400 + total // 10  # a poll brings 45 records on average
        self.settle(lambda: sum(each["read"] for each in self.status()["events"].values()) >= total, turns)

    def idle(self, turns):
        for _ in range(turns):
            for process in list(self.processes):
                self.turn(process)

    def status(self, archived=False):
        return read_status(self.config, MemoryClient(self.cluster, ""), archived).model_dump()

    def read(self, topic):
        """With the records that were deleted."""
        return [each for at in self.cluster.partitions([topic]) for each in self.cluster.records[at] if each]

    def published(self):
        records = self.cluster.records[Partition(self.config.kafka.policies_topic, 0)]
        return [json.loads(record.value) for record in records if record.value]

    def _expel(self, process):
        if process.client in self.cluster.members:
            self.cluster.members.remove(process.client)
            self.cluster.rebalance()

    def _maybe_fail(self, process):
        if self.rng.random() >= self.fault_rate:
            return
        if self.rng.random() < 0.6 or any(each.is_suspended for each in self.processes):
            self.faults["crash"] += 1
            raise CrashError
        # Frozen in mid-call while the others take over, it then wakes and works on for a while.
        self.faults["stale writer"] += 1
        process.is_suspended = True
        self._expel(process)
        for _ in range(self.rng.randint(3, 20)):
            self.step()
        process.is_suspended, process.client.deaf_polls = False, self.rng.randint(1, 8)


@contextmanager
def in_small_pieces():
    with (
        patch.object(join_task, "CHECKPOINT_COST", 1),
        patch.object(learn_task, "SECTION_BYTES", 3000),
        patch.object(shard, "ENTRIES_IN_SECTION", 40),
        patch.object(fragments, "MAX_KAFKA_VALUE_BYTES", 1300),
        patch.object(snapshots, "MAX_KAFKA_VALUE_BYTES", 1500),
    ):
        yield


def run_schedule(seed):
    """Returns the faults that it met. Half store and send in small pieces, as a large worker would."""
    with in_small_pieces() if seed % 2 else nullcontext():
        return _run_schedule(seed)


def _run_schedule(seed):
    is_by_unit = seed % 5 == 4
    is_contextual, is_shaped = seed % 3 == 0 and not is_by_unit, seed % 4 > 1 and not is_by_unit
    table = SHAPED if is_shaped else {"experiments": UNIT_EXPERIMENTS if is_by_unit else EXPERIMENTS}
    if is_contextual:
        model = _DISCOVERING if seed % 27 == 3 else _RIDGE
        table = table | {"experiments": table["experiments"] | {"banner": EXPERIMENTS["banner"] | model}}
    world = World(seed, Config.from_table(table))
    rng, kafka = world.rng, world.config.kafka
    outage = (START + HOUR, START + HOUR + 30 * MINUTE) if rng.random() < 0.3 else None
    span = rng.choice([2, 6]) * HOUR
    traffic = generate_units(seed, 30, span // 2) if is_by_unit else generate(seed, 120, span, outage=outage)
    traffic = reshape(traffic, seed) if is_shaped else traffic
    world.fault_rate = rng.choice([0.003, 0.01, 0.03])
    *slices, last = traffic.slices(rng.choice([20, 40] if is_by_unit else [8, 20]) * MINUTE)
    backlog = rng.choice([0, 0, len(slices) // 2])
    for number, sends in enumerate(slices):
        world.produce(sends)
        if rng.random() < 0.05:
            world.cluster.sizes[rng.choice(world.config.consumed_topics)] += 1
            world.cluster.rebalance()
        for _ in range(rng.randint(0, 8) if number >= backlog else 0):
            world.step()
    world.produce(last)
    world.fault_rate = 0
    for write in world.stray_writes:
        world.cluster.append(*write)

    expected = traffic.expected()
    world.settle(lambda: traffic.summary(world.status()) == expected and _last_is_highest(world.published()))
    world.idle(3)
    assert traffic.summary(world.status()) == expected
    if is_contextual or is_by_unit:
        check_model(world.config, world.status(), traffic, "layout" if is_by_unit else "banner")
    if is_by_unit:
        assert not has_a_raw_unit(stored_bytes(kafka, world.read))
    meanings = {}
    for policy in world.published():
        assert meanings.setdefault((policy["experiment"], policy["version"]), policy) == policy
    traffic.check_letters([json.loads(each.value) for each in world.read(kafka.dead_letters_topic)])
    world.faults["trimmed shuffle"] += world.cluster.trimmed[Partition(kafka.shuffle_topic, 0)] > 0
    stored = world.cluster.records[Partition(kafka.snapshots_topic, 1)]
    world.faults["checkpoint of changes"] += any(snapshots._PIECE.decode(each.value).since for each in stored)
    sent = world.cluster.records[Partition(kafka.evidence_topic, 0)]
    world.faults["fragment"] += any(each.value[0] == 0 for each in sent)
    return world.faults


def _last_is_highest(policies):
    last = {policy["experiment"]: policy["version"] for policy in policies}
    return all(policy["version"] <= last[policy["experiment"]] for policy in policies)


def check_model(config, status, traffic, experiment):
    """The same coefficients as from one batch without faults."""
    engine = Engine(config)
    engine.process(
        *([each for each in traffic.events(stream) if isinstance(each, dict)] for stream in STREAMS)
    )
    model = engine.policy(experiment).model
    expected = {arm.arm: arm.coefficients for arm in model.arms}
    (policy,) = [each for each in status["policies"] if each["experiment"] == experiment]
    for found, effect in zip(policy["model"]["effects"], model.effects, strict=True):
        numbers = [np.frombuffer(b64decode(each), "<f4") for each in (found["intercepts"], effect.intercepts)]
        assert numbers[0] == pytest.approx(numbers[1], abs=1e-3)
    for arm in policy["model"]["arms"]:
        assert arm["coefficients"] == pytest.approx(expected[arm["arm"]], abs=1e-8)
