"""Real worker processes on a real broker."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid

from confluent_kafka import Producer
from prometheus_client.parser import text_string_to_metric_families

from bandit_worker import Config
from bandit_worker.log.kafka.local import free_ports
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from bandit_worker.log.ports import Partition
from bandit_worker.worker.status import read_status
from tests.support.traffic import EXPERIMENTS, encode, summary

COMMAND = [sys.executable, "-m", "bandit_worker"]


def cli(*arguments, timeout=120, cwd=None, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=os.environ | environment
    )


def eventually(check, timeout=60):
    """Calls `check` until it neither returns False nor fails an assertion."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            assert result is not False, f"not so after {timeout} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def to_toml(table, prefix=""):
    lines = [
        f"{json.dumps(key)} = {json.dumps(value)}\n"
        for key, value in table.items()
        if not isinstance(value, dict)
    ]
    for key, value in table.items():
        if isinstance(value, dict):
            name = prefix + json.dumps(key)
            lines += [f"[{name}]\n", to_toml(value, f"{name}.")]
    return "".join(lines)


class WorkerProcess:
    def __init__(self, config_file, command=None, base=os.environ, options=None, **environment):
        """`environment` is laid over `base`, and `options` are those of `Popen`."""
        (self.port,) = free_ports(1)
        self._log_file = config_file.with_name(f"worker-{uuid.uuid4().hex[:6]}.log")
        environment = base | {"BANDIT_METRICS__PORT": str(self.port)} | environment
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                command or [*COMMAND, "run", "-v", config_file],
                stdout=log,
                stderr=log,
                env=environment,
                **options or {},
            )

    @property
    def log(self):
        return self._log_file.read_text()

    def get(self, path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=5) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {
            (each.name, *sorted(each.labels.values())): each.value
            for family in families
            for each in family.samples
        }

    def wait_until_ready(self):
        eventually(lambda: self.process.poll() is not None or self.get("/readyz")[0] == 200, timeout=120)
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(30) == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Deployment:
    """One group with its own topics."""

    def __init__(self, folder, servers, experiments=EXPERIMENTS, kafka=None, **settings):
        name = f"t{uuid.uuid4().hex[:8]}"
        topics = {
            f"{role}_topic": f"{name}-{role}"
            for role in ("impressions", "clicks", "policies", "dead_letters")
        }
        kafka = (
            {"bootstrap_servers": servers, "group": name, "session_timeout": "3s", "shards": 3}
            | topics
            | (kafka or {})
        )
        self.table = {"publish_interval": "200ms", "kafka": kafka, "experiments": experiments} | settings
        self.file, self.workers = folder / f"{name}.toml", []
        self.rewrite()
        self.store = KafkaStore(self.kafka)
        self._producer = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self.workers:
            worker.kill()
            print(worker.log[-4000:])  # pytest shows it for a failed test
        self._producer = None
        self.store.__exit__()

    def rewrite(self, **changes):
        for key, value in changes.items():
            self.table[key] = self.table["kafka"] | value if key == "kafka" else value
        self.file.write_text(to_toml(self.table))
        self.config = Config.load(self.file)
        self.kafka = self.config.kafka
        if hasattr(self, "store"):
            self.store.kafka = self.kafka

    def create_inputs(self, impressions=3, clicks=2):
        sizes = {self.kafka.clicks_topic: clicks, self.kafka.impressions_topic: impressions}
        sizes |= dict.fromkeys(self.config.source_topics, 2)
        create_topics(self.store, {name: TopicPlan(size, {}) for name, size in sizes.items()})
        return self

    def start(self, file=None, **environment):
        self.workers.append(WorkerProcess(file or self.file, **environment))
        return self.workers[-1]

    def producer(self, **options):
        return Producer(
            {"bootstrap.servers": self.kafka.bootstrap_servers, "enable.idempotence": True, "log_level": 0}
            | options
        )

    def produce(self, sends, partitions=None):
        """`partitions` limits it to the first few of each topic."""
        self._producer = self._producer or self.producer()
        topics, failures = self.store.topics(self.config.consumed_topics), []
        names = {name: each.topic for name, each in self.config.mappings.items()}
        for send in sends:
            topic = names[send.stream]
            partition = send.key % (partitions or topics[topic].partitions)
            self._producer.produce(
                topic,
                encode(send.event),
                partition=partition,
                on_delivery=lambda error, _: failures.append(error),
            )
        assert self._producer.flush(90) == 0
        assert not any(failures)

    def play(self, traffic, **options):
        for sends in traffic.slices():
            self.produce(sends, **options)

    def status(self):
        return read_status(self.config, self.store).model_dump()

    def read(self, topic):
        partitions = [
            Partition(topic, number) for number in range(self.store.topics([topic])[topic].partitions)
        ]
        return [record for partition in partitions for record in self.store.read(partition, 0)]

    def policies(self):
        return [json.loads(record.value) for record in self.read(self.kafka.policies_topic) if record.value]

    def weights(self, experiment):
        policies = [each for each in self.status()["policies"] if each["experiment"] == experiment]
        return {arm["arm"]: arm["weight"] for policy in policies for arm in policy["arms"]}

    def await_counts(self, expected, timeout=60, summary=summary):
        def check():
            found = summary(self.status())
            assert found == expected, f"{found} is not {expected}"

        eventually(check, timeout)
        meanings = {}
        for policy in self.policies():
            assert meanings.setdefault((policy["experiment"], policy["version"]), policy) == policy
