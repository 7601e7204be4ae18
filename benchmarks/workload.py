"""The benchmark's events, and loading them into Kafka."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from confluent_kafka import Producer

EVENTS_PER_SECOND = 2000
WINDOW_MS = 600_000
START_MS = 1_700_000_000_000
EXPERIMENT = "home-banner"
BATCHES = {
    "16k": {"batch.size": 16384, "linger.ms": 50},
    "lz4": {"batch.size": 1_000_000, "linger.ms": 200, "compression.type": "lz4"},
    "tiny": {"batch.num.messages": 2, "linger.ms": 0},
}


@dataclass
class Workload:
    """163-byte impressions, 2,000 a second of event time, 5% clicked within a 10-minute window."""

    impressions: int
    arms: int = 80
    click_rate: float = 0.05
    partitions: int = 4
    seed: int = 1
    clicks: int = field(init=False, default=0)

    @property
    def events(self) -> int:
        return self.impressions + self.clicks

    def records(self) -> Iterator[tuple[str, str, str]]:
        """Each event's stream, key and value: all the impressions, then all the clicks, both by time."""
        rng = np.random.default_rng(self.seed)
        times = START_MS + np.arange(self.impressions) * 1000 // EVENTS_PER_SECOND
        randomness = rng.bytes(16 * self.impressions)
        ids = [str(uuid.UUID(bytes=randomness[at : at + 16])) for at in range(0, len(randomness), 16)]
        arms = rng.integers(self.arms, size=self.impressions)
        for key, arm, time in zip(ids, arms.tolist(), times.tolist(), strict=True):
            event = (
                f'"experiment":"{EXPERIMENT}","impression_id":"{key}","arm":"arm-{arm}","timestamp":{time}'
            )
            yield "impressions", key, f'{{{event},"propensity":0.0125,"policy_version":42}}'
        clicked = np.flatnonzero(rng.random(self.impressions) < self.click_rate)
        click_times = times[clicked] + rng.exponential(30_000, len(clicked)).clip(0, WINDOW_MS).astype(int)
        self.clicks = len(clicked)
        for index in np.argsort(click_times).tolist():
            key = ids[clicked[index]]
            yield "clicks", key, f'{{"impression_id":"{key}","timestamp":{click_times[index]}}}'

    def load(self, servers: str, topics: dict[str, str], batches: str) -> int:
        """Returns the number of clicks."""
        producer = Producer({"bootstrap.servers": servers, "log_level": 3, **BATCHES[batches]})
        for stream, key, value in self.records():
            while True:
                try:
                    producer.produce(topics[stream], value, key)
                    break
                except BufferError:
                    producer.poll(0.02)
        if producer.flush(300):
            raise RuntimeError("Kafka did not take every record.")
        return self.clicks
