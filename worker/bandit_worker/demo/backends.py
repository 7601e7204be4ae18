"""Where the demo's events go: a real worker behind a real Kafka, or an `Engine`."""

import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event as Signal
from typing import Protocol

from bandit_worker.config import Config
from bandit_worker.demo.visitors import CLICK_RATES, EXPERIMENT, WINDOW_S, Event
from bandit_worker.engine import Engine
from bandit_worker.errors import BanditError
from bandit_worker.kafka.local import LocalKafka
from bandit_worker.kafka.store import KafkaStore
from bandit_worker.kafka.topics import TopicPlan, create_topics
from bandit_worker.kafka.writer import KafkaWriter
from bandit_worker.messages.policy import Policy
from bandit_worker.runtime.log import Partition
from bandit_worker.runtime.published import Published
from bandit_worker.service import Service
from bandit_worker.warm_up import warm_up

_FIRST_POLICY_TIMEOUT_S = 120


def demo_config(bootstrap_servers: str = "localhost:9092") -> Config:
    return Config.from_table(
        {
            "publish_interval": "500ms",
            "kafka": {"bootstrap_servers": bootstrap_servers, "shards": 2},
            "metrics": {"port": 0},
            "experiments": {EXPERIMENT: {"arms": list(CLICK_RATES), "attribution_window": f"{WINDOW_S}s"}},
        }
    )


class Backend(Protocol):
    def exchange(self, impressions: list[Event], clicks: list[Event]) -> Policy:
        """Send events, and return the newest policy."""


class InProcess:
    def __init__(self) -> None:
        warm_up(demo_config())
        self._engine = Engine(demo_config())

    def exchange(self, impressions: list[Event], clicks: list[Event]) -> Policy:
        self._engine.process(impressions, clicks)
        return self._engine.policy(EXPERIMENT)


class ThroughKafka:
    def __init__(self, store: KafkaStore, writer: KafkaWriter, worker: Future[None]) -> None:
        self._kafka, self._writer, self._worker = store.kafka, writer, worker
        deadline = time.monotonic() + _FIRST_POLICY_TIMEOUT_S
        while not (policies := Published(store, store.kafka.policies_topic)).highest:
            self._check_worker()
            if time.monotonic() > deadline:
                raise BanditError("The worker published no policy. Try `bandit-worker demo --in-process`.")
            time.sleep(0.1)
        self._policies = policies

    def exchange(self, impressions: list[Event], clicks: list[Event]) -> Policy:
        self._check_worker()
        for topic, events in zip(self._kafka.input_topics, (impressions, clicks), strict=True):
            for event in events:
                self._writer.send(Partition(topic, 0), json.dumps(event).encode())
        self._writer.flush()
        self._policies.refresh()
        return Policy.model_validate_json(self._policies.highest[EXPERIMENT.encode()].value)

    def _check_worker(self) -> None:
        if self._worker.done():
            self._worker.result()


@contextmanager
def through_kafka() -> Iterator[ThroughKafka]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bandit-demo-")))
        broker = LocalKafka(folder)
        stack.callback(broker.kill)  # its data is about to be deleted
        broker.start()
        config, stopping = demo_config(broker.address), Signal()
        warm_up(config)
        broker.wait_until_ready()
        store = stack.enter_context(KafkaStore(config.kafka))
        create_topics(store, dict.fromkeys(config.kafka.input_topics, TopicPlan(1, {})))
        worker = stack.enter_context(ThreadPoolExecutor(1)).submit(Service(config, stopping).run)
        stack.callback(stopping.set)
        yield ThroughKafka(store, stack.enter_context(KafkaWriter(config.kafka)), worker)
