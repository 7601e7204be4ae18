"""The demo's website: its experiment, its visitors on the wall clock, and what they send to a broker."""

import json
import logging
import secrets
import time
from typing import Any

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Partition
from bandit_worker.log.published import Published
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.simulation.visitors import Visitors, arm_weights, as_columns
from bandit_worker.offline.simulation.world import World

logger = logging.getLogger(__name__)

EXPERIMENT = "landing-page"
CLICK_RATES = {"page-a": 0.7, "page-b": 0.9, "page-c": 0.8}
WORLD = World(
    arms=list(CLICK_RATES),
    times_s=np.array([0, np.inf]),
    visitors=np.zeros(1, np.int64),  # the caller of `next_events` sets the traffic
    means=np.array([list(CLICK_RATES.values())]),
    window_s=5,
    median_delay_s=0.5,
    delay_spread=1,
)
STEPS_PER_SECOND = 10
_PARTITIONS = 2

Event = dict[str, Any]


def start_visitors(rng: np.random.Generator) -> Visitors:
    return Visitors(WORLD, rng, first_id=secrets.randbits(52))  # so that a restart repeats no id


def next_events(visitors: Visitors, count: int, policy: Policy) -> tuple[Ints, list[Event], list[Event]]:
    """How many of `count` new visitors see each page, their impressions, and the clicks that are now due."""
    now, weights = time.time_ns() // 1000, arm_weights(WORLD, policy)
    batch = visitors.arrive(count, weights, shown_at=now, end=now)
    impressions, clicks = as_columns(batch, pl.Series(WORLD.arms))
    impressions |= {
        "propensity": weights.repeat(batch.shown),
        "policy_version": np.full(count, policy.version),
    }
    return batch.shown, pl.DataFrame(impressions).to_dicts(), pl.DataFrame(clicks).to_dicts()


class Website:
    """Writes events and reads policies, as a real one would. It creates the input topics if need be."""

    def __init__(self, store: KafkaStore, writer: KafkaWriter) -> None:
        self._store, self._writer, names = store, writer, store.kafka.input_topics
        create_topics(store, dict.fromkeys(names, TopicPlan(_PARTITIONS, {})))
        self._topics, self._rounds = store.topics(names), 0
        self._policies: Published | None = None

    def send(self, impressions: list[Event], clicks: list[Event]) -> None:
        self._rounds += 1
        for topic, events in zip(self._store.kafka.input_topics, (impressions, clicks), strict=True):
            partition = Partition(topic, self._rounds % self._topics[topic].partitions)
            for event in events:
                self._writer.send(partition, json.dumps(event).encode())
        self._writer.flush()

    def policy(self) -> Policy | None:
        if self._policies and self._policies.highest:
            self._policies.refresh()
        else:  # the topic may be new
            self._policies = Published(self._store, self._store.kafka.policies_topic)
        found = self._policies.highest.get(EXPERIMENT.encode())
        return Policy.model_validate_json(found.value) if found else None


def visit_broker(config: Config, visitors_per_second: int) -> None:
    """Never returns."""
    _refuse_real_config(config)
    rng = np.random.default_rng()
    with KafkaStore(config.kafka) as store, KafkaWriter(config.kafka) as writer:
        website, visitors = Website(store, writer), start_visitors(rng)
        logger.info("%d visitors a second will come once %s has a policy.", visitors_per_second, EXPERIMENT)
        while True:
            started_s = time.monotonic()
            if policy := website.policy():
                count = rng.poisson(visitors_per_second / STEPS_PER_SECOND)
                website.send(*next_events(visitors, count, policy)[1:])
            time.sleep(max(started_s + 1 / STEPS_PER_SECOND - time.monotonic(), 0))


def _refuse_real_config(config: Config) -> None:
    """Made-up events cannot be taken out of a real experiment's counts again."""
    arms = {name: set(each.arms or ()) for name, each in config.experiments.items()}
    if arms != {EXPERIMENT: set(CLICK_RATES)} or config.fields != type(config.fields)():
        raise BanditError(
            f"Simulated visitors need a config whose only experiment is {EXPERIMENT}, with the arms "
            f"{', '.join(CLICK_RATES)} and no [fields], such as deploy/compose/bandit.toml."
        )
