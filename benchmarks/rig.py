"""A broker with workloads in it, and workers to watch from outside.

Linux only. The broker and the benchmark share the first core; a contender has the last to itself.
"""

import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from confluent_kafka import Producer

from bandit_worker.config import Config
from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from bandit_worker.log.published import Published
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.status import Tally
from bandit_worker.pipeline.formats.manifest import TALLY_KEY
from benchmarks.workload import BATCHES, Workload

CORES = sorted(os.sched_getaffinity(0))
TIMEOUT_S = 600


def python_on(cores=CORES[-1:]):
    return ["taskset", "-c", ",".join(map(str, cores)), sys.executable]


def spread(values, form):
    """The median, then the least and the greatest."""
    middle, least, most = (format(each(values), form) for each in (statistics.median, min, max))
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def status_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


class Rig:
    def __init__(self, servers: str, folder: Path, rounds: int, scale: float, rows: str = "") -> None:
        self._rows = rows
        self.servers, self.folder, self.rounds, self.scale = servers, folder, rounds, scale
        self._names = (f"bench-{time.time_ns():x}-{n}" for n in itertools.count())
        self.store = KafkaStore(KafkaConfig(bootstrap_servers=servers))

    def chosen(self, rows: dict) -> dict:
        return {name: each for name, each in rows.items() if re.search(self._rows, name)}

    def sized(self, workload: Workload) -> Workload:
        return replace(workload, impressions=int(workload.impressions * self.scale))

    def producer(self, batches="16k", settings=None):
        return Producer(
            {"bootstrap.servers": self.servers, "log_level": 3, **BATCHES[batches], **(settings or {})}
        )

    @contextmanager
    def topics(self, partitions=4):
        name = next(self._names)
        topics = {stream: f"{name}-{stream}" for stream in ("impressions", "clicks")}
        create_topics(self.store, dict.fromkeys(topics.values(), TopicPlan(partitions, {})))
        yield topics
        self.store.admin.delete_topics(list(topics.values()))

    @contextmanager
    def loaded(self, workload: Workload):
        with self.topics(workload.partitions) as topics:
            self.load(workload, topics)
            yield topics

    def load(self, workload: Workload, topics, producer=None) -> None:
        if producer is None:
            producer = self.producer(workload.batches)
        produce = (
            partial(producer.produce, headers=[*workload.headers]) if workload.headers else producer.produce
        )
        for stream, keys, values in workload.records():
            for start in range(0, len(keys), 20_000):
                while len(producer) > 60_000:
                    producer.poll(0.005)
                some = slice(start, start + 20_000)
                list(map(produce, itertools.repeat(topics[stream]), values[some], keys[some]))
        if producer.flush(TIMEOUT_S):
            raise RuntimeError("Kafka did not take every record.")
        os.sync()  # or the first contender would share the machine with the write-back

    @contextmanager
    def group(self, topics, tables: str, top: str = "", kafka: str = ""):
        """A new consumer group. The texts go into its config."""
        name = next(self._names)
        path = self.folder / f"{name}.toml"
        path.write_text(
            f'{top}\n[kafka]\n{kafka}\nbootstrap_servers = "{self.servers}"\ngroup = "{name}"\n'
            f'policies_topic = "{name}-policies"\ndead_letters_topic = "{name}-dead-letters"\n'
            f'impressions_topic = "{topics["impressions"]}"\nclicks_topic = "{topics["clicks"]}"\n'
            f"[metrics]\nport = 0\n{tables}"
        )
        group = Group(self.store, path)
        try:
            yield group
        finally:
            group.kill()
        self.store.admin.delete_topics([each for each in group.kafka.all_topics if each.startswith(name)])


class Group:
    def __init__(self, store: KafkaStore, config: Path) -> None:
        self._store, self._config, self.config = store, config, Config.load(config)
        self.kafka, self.log = self.config.kafka, config.with_suffix(".log")
        self.workers: list[psutil.Popen] = []

    def start(self, workers=1, cores=CORES[-1:]) -> None:
        """Returns once the broker has given all of them their partitions."""
        before = self._members()
        command = [*python_on(cores), "-m", "bandit_worker", "run", str(self._config)]
        with self.log.open("a") as log:
            self.workers += [
                psutil.Popen(command, stderr=log, stdin=subprocess.DEVNULL) for _ in range(workers)
            ]
        self.wait_until(lambda: len(self._members() - before) == workers, every_s=0.01)
        self._tallies = Published(self._store, self.kafka.status_topic)

    def kill(self) -> None:
        while self.workers:
            if (worker := self.workers.pop()).poll() is None:
                worker.kill()
                worker.wait()

    def cpu_seconds(self) -> list[float]:
        return [sum(worker.cpu_times()[:2]) for worker in self.workers]

    def mib(self, field="VmRSS") -> list[float]:
        return [status_mib(worker.pid, field) for worker in self.workers]

    def wait_until(self, condition, every_s=0.02) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline or any(worker.poll() is not None for worker in self.workers):
                log = self.log.read_text()
                raise RuntimeError(f"The worker stopped, or never got there. Its log:\n{log}")
            time.sleep(every_s)

    def wait_for_counts(self, impressions: int, clicks: int, invalid: int, repeats: int = 0) -> None:
        """Until policies that include exactly these events have been published."""

        def is_exact():
            self._tallies.refresh()
            if TALLY_KEY not in self._tallies.highest:
                return False
            events = Tally.model_validate_json(self._tallies.highest[TALLY_KEY].value).events
            if (
                events.impressions.read - events.impressions.skipped + events.clicks.read
                < impressions + clicks + invalid + repeats
            ):
                return False
            counts = (events.impressions.accepted, events.clicks.accepted, events.impressions.invalid)
            if counts != (impressions, clicks, invalid):
                raise RuntimeError(f"The counts are not exact: {events}")
            return True

        self.wait_until(is_exact)

    def published(self) -> list[bytes]:
        return [each.value for each in Published(self._store, self.kafka.policies_topic).highest.values()]

    def policies(self) -> list[Policy]:
        return list(map(Policy.model_validate_json, self.published()))

    def check_totals(self, workload: Workload, earlier: Counter | None = None) -> None:
        """The arms that a policy does not list are checked together."""
        totals = Counter(
            {
                (policy.experiment, getattr(arm, "arm", None), total): getattr(arm, total)
                for policy in self.policies()
                for arm in filter(None, [*policy.arms, policy.other_arms])
                for total in ("impressions", "clicks")
            }
        )
        expected = Counter()
        for (experiment, arm, total), count in (workload.totals() + Counter(earlier)).items():
            expected[experiment, arm if (experiment, arm, total) in totals else None, total] += count
        if totals != expected:
            raise RuntimeError("The arms' totals are not exact.")

    def _members(self) -> set[str]:
        group = self._store.describe_group(self.kafka.group)
        return {each["member_id"] for each in group["members"] if group["group_state"] == "Stable"}
