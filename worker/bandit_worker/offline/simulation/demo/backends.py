"""Where the demo's events go: a real worker behind a real Kafka, or an `Engine`."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event as Signal

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.log.kafka.local import LocalKafka
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Clock
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.status import Tally
from bandit_worker.offline.simulation.demo.website import CLICK_RATES, EXPERIMENT, WORLD, Event, Website
from bandit_worker.pipeline.engine import Engine
from bandit_worker.worker.health import Health, LastPublished
from bandit_worker.worker.monitoring.overview import Overview, overview_of
from bandit_worker.worker.monitoring.server import serve_monitoring
from bandit_worker.worker.service import Service
from bandit_worker.worker.warm_up import warm_up

_FIRST_POLICY_TIMEOUT_S = 120


def demo_config(port: int, bootstrap_servers: str = "localhost:9092") -> Config:
    return Config.from_table(
        {
            "publish_interval": "500ms",
            "kafka": {"bootstrap_servers": bootstrap_servers, "shards": 2},
            "metrics": {"port": port},
            "experiments": {
                EXPERIMENT: {"arms": list(CLICK_RATES), "attribution_window": f"{WORLD.window_s}s"}
            },
        }
    )


Exchange = Callable[[list[Event], list[Event]], Policy]
"""Sends impressions and clicks, and returns the newest policy."""


@contextmanager
def without_kafka(port: int) -> Iterator[Exchange]:
    """`port` is for the status page."""
    warm_up(config := demo_config(port))
    engine, health = Engine(config), Health(Clock())

    def exchange(impressions: list[Event], clicks: list[Event]) -> Policy:
        engine.process(impressions, clicks)
        policies, reports = {EXPERIMENT: engine.policy(EXPERIMENT)}, {EXPERIMENT: engine.report(EXPERIMENT)}
        tally = Tally(events=engine.events)
        health.last_published = LastPublished(policies, reports, tally, health.clock.seconds())
        health.note_work()
        return policies[EXPERIMENT]

    def overview(find: str) -> Overview:
        last = health.last_published
        assert last
        return overview_of(
            [EXPERIMENT], find, lambda name: (last.policies[name], last.reports[name]), last.tally, []
        )

    exchange([], [])
    with serve_monitoring(config.metrics, health, overview):
        yield exchange


@contextmanager
def through_kafka(port: int) -> Iterator[Exchange]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bandit-demo-")))
        broker = LocalKafka(folder)
        stack.callback(broker.kill)  # its data is about to be deleted
        broker.start()
        config, stopping = demo_config(port, broker.address), Signal()
        warm_up(config)
        broker.wait_until_ready()
        store = stack.enter_context(KafkaStore(config.kafka))
        website = Website(store, stack.enter_context(KafkaWriter(config.kafka)))
        worker = stack.enter_context(ThreadPoolExecutor(1)).submit(Service(config, stopping).run)
        stack.callback(stopping.set)

        def exchange(impressions: list[Event], clicks: list[Event]) -> Policy:
            website.send(impressions, clicks)
            deadline = time.monotonic() + _FIRST_POLICY_TIMEOUT_S
            while time.monotonic() < deadline:
                if worker.done():
                    worker.result()
                if policy := website.policy():
                    return policy
                time.sleep(0.1)
            raise BanditError("The worker published no policy. Try `bandit-worker demo --in-process`.")

        exchange([], [])
        yield exchange
