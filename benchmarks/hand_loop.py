"""The peer: librdkafka, msgspec and a dict. It survives no restart, has no posterior and publishes nothing.

python hand_loop.py SERVERS IMPRESSIONS_TOPIC CLICKS_TOPIC EVENTS
"""

import gc
import json
import resource
import sys
import time
from collections import defaultdict, deque

import msgspec
from confluent_kafka import Consumer, TopicPartition

WINDOW_MS = 600_000


class Shown(msgspec.Struct, gc=False):
    impression_id: str
    experiment: str
    arm: str
    timestamp: int
    propensity: float
    policy_version: int


class Clicked(msgspec.Struct, gc=False):
    impression_id: str
    timestamp: int


def join(consumer: Consumer, impressions_topic: str, events: int) -> tuple[int, int]:
    as_shown, as_clicked = msgspec.json.Decoder(Shown).decode, msgspec.json.Decoder(Clicked).decode
    arm_of, by_age, unmatched = {}, deque(), set()
    impressions, clicks = defaultdict(int), defaultdict(int)
    newest = 0
    while events > 0:
        batch = consumer.consume(10_000, 0.05)
        events -= len(batch)
        for record in batch:
            if record.topic() != impressions_topic:
                key = as_clicked(record.value()).impression_id
                if (arm := arm_of.get(key)) is None:
                    unmatched.add(key)
                else:
                    clicks[arm] += 1
                continue
            shown = as_shown(record.value())
            key = shown.impression_id
            if key not in arm_of:
                arm_of[key] = arm = shown.arm
                newest = shown.timestamp
                by_age.append((newest, key))
                impressions[arm] += 1
                if key in unmatched:
                    unmatched.discard(key)
                    clicks[arm] += 1
        cutoff = newest - WINDOW_MS
        while by_age and by_age[0][0] < cutoff:
            del arm_of[by_age.popleft()[1]]
    return sum(impressions.values()), sum(clicks.values())


def main(servers: str, impressions_topic: str, clicks_topic: str, events: str) -> None:
    gc.disable()
    quick = {"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5}
    stateless = {"enable.auto.commit": False, "enable.auto.offset.store": False}
    consumer = Consumer({"bootstrap.servers": servers, "group.id": "hand-loop", **quick, **stateless})
    described = {name: consumer.list_topics(name).topics[name] for name in (impressions_topic, clicks_topic)}
    consumer.assign(
        [TopicPartition(name, at, 0) for name, each in described.items() for at in each.partitions]
    )
    started = time.perf_counter()
    impressions, clicks = join(consumer, impressions_topic, int(events))
    rate = int(events) / (time.perf_counter() - started)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(
        json.dumps(
            {"events_per_second": rate, "peak_mib": peak_mib, "impressions": impressions, "clicks": clicks}
        )
    )
    consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
