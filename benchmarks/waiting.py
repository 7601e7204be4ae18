"""How long people wait: for a click to count, for a worker to recover, and for one to start."""

import json
import subprocess
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
from confluent_kafka import Consumer, TopicPartition

from benchmarks.live import Traffic
from benchmarks.rig import Rig, python_on, spread
from benchmarks.throughput import time_worker
from benchmarks.workload import Workload

_LIVE_S, _PROBE_ARMS = 12, 10
# 617 a second keeps a million impressions for the 27 minutes that each is held. A restart replays twice that.
_RECOVERY = Workload(per_second=617, batches="lz4")
_CHECKPOINT_S, _PROBES = 12, 200


class Probes:
    """Clicks in an experiment of their own, each timed from its sending to the first policy that has it."""

    def __init__(self, rig: Rig, kafka) -> None:
        self._kafka, self._producer = kafka, rig.producer("tiny")
        self._consumer = Consumer(
            {"bootstrap.servers": rig.servers, "group.id": "probes", "fetch.wait.max.ms": 50}
        )
        self._consumer.assign([TopicPartition(kafka.policies_topic, 0, 0)])
        self._sent_s, self.delays_s, self._is_closed = [], {}, False
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def __len__(self) -> int:
        return len(self._sent_s)

    def send(self, time_ms: int) -> None:
        click = {"impression_id": f"probe-{len(self)}", "timestamp": time_ms}
        shown = click | {"experiment": "probe", "arm": len(self) % _PROBE_ARMS}
        self._sent_s.append(time.monotonic())
        for topic, event in zip(self._kafka.input_topics, (shown, click), strict=True):
            self._producer.produce(topic, json.dumps(event))

    def close(self) -> None:
        self._is_closed = True
        self._listener.join()
        self._consumer.close()

    def _listen(self) -> None:
        while not self._is_closed:
            if (message := self._consumer.poll(0.1)) and message.key() == b"probe":
                for arm in json.loads(message.value())["arms"]:
                    for probe in range(int(arm["arm"]), arm["clicks"] * _PROBE_ARMS, _PROBE_ARMS):
                        self.delays_s.setdefault(probe, time.monotonic() - self._sent_s[probe])


def latency(rig: Rig) -> None:
    """From a click to a policy that includes it, at half of the rate at which a backlog drains."""
    backlog = rig.sized(Workload())
    with rig.loaded(backlog) as topics:
        half = time_worker(rig, topics, backlog).events_per_second / 2
    per_second = int(half / (1 + backlog.click_rate))
    impressions = int(per_second * max(_LIVE_S * rig.scale, 0.5))
    traffic = Traffic(replace(backlog, impressions=impressions, per_second=per_second, mean_delay_ms=1000))
    for interval in ("1s", "100ms"):
        delays = np.concatenate([_probe(rig, traffic, interval) for _ in range(rig.rounds)]) * 1000
        median, p99 = np.percentile(delays, [50, 99])
        print(
            f"publish_interval {interval:>5}, {half:,.0f} events/s: "
            f"median {median:,.0f} ms, p99 {p99:,.0f} ms, "
            f"worst {delays.max():,.0f} ms, of {len(delays):,} clicks"
        )


def _probe(rig: Rig, traffic: Traffic, interval: str) -> list[float]:
    tables = f"{traffic.workload.config()}[experiments.probe]\n"
    with rig.topics() as topics, rig.group(topics, tables, f'publish_interval = "{interval}"') as group:
        group.start()
        group.wait_for_counts(0, 0, 0)
        with closing(Probes(rig, group.kafka)) as probes:
            for time_ms in traffic.send(group.kafka):
                probes.send(time_ms)
            impressions, clicks, invalid = traffic.workload.counts
            group.wait_for_counts(impressions + len(probes), clicks + len(probes), invalid)
            group.wait_until(lambda: len(probes.delays_s) == len(probes))
    return list(probes.delays_s.values())


def recovery(rig: Rig) -> None:
    """From the assignment after a kill, with a million pending impressions, until clicks on them count."""
    workload, seconds = rig.sized(_RECOVERY), []
    (impressions, clicks, invalid), unclicked = workload.counts, workload.unclicked(_PROBES * rig.rounds)
    producer, session = rig.producer(), 'session_timeout = "2s"'
    with rig.loaded(workload) as topics, rig.group(topics, workload.config(), kafka=session) as group:
        group.start()
        group.wait_for_counts(impressions, clicks, invalid)
        for turn in range(rig.rounds):
            time.sleep(_CHECKPOINT_S * rig.scale)
            group.kill()
            for key, time_ms in unclicked[turn :: rig.rounds]:
                producer.produce(
                    topics["clicks"], json.dumps({"impression_id": key, "timestamp": time_ms}), key
                )
            producer.flush()
            group.start()
            started = time.perf_counter()
            group.wait_for_counts(impressions, clicks := clicks + _PROBES, invalid)
            seconds.append(time.perf_counter() - started)
    print(f"recovered in {spread(seconds, '.1f')} s")


def start_up(rig: Rig) -> None:
    """From the start of the process, with the compiled code cached and a new group."""
    helped, published = [], []
    for _ in range(rig.rounds):
        started = time.perf_counter()
        subprocess.run([*python_on(), "-m", "bandit_worker", "--help"], check=True, capture_output=True)
        helped.append(time.perf_counter() - started)
        with rig.topics() as topics, rig.group(topics, '[experiments.banner]\narms = ["a", "b"]') as group:
            started = time.perf_counter()
            group.start()
            group.wait_for_counts(0, 0, 0)
            published.append(time.perf_counter() - started)
            assert len(group.policies()) == 1
    print(f"--help in {spread(helped, '.2f')} s; a first policy in {spread(published, '.1f')} s")
