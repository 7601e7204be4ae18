"""One worker with thousands of live experiments."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import closing

import msgspec
import numpy as np
import polars as pl
from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from bandit_worker.offline.recordings.deploy import deploy_state
from benchmarks.live import Traffic
from benchmarks.newsroom import Newsroom
from benchmarks.rig import Rig

_LIVE_S = 60  # long enough for two snapshots
_BUSY_SHARE = 0.01


class _Arm(msgspec.Struct):
    impressions: int
    clicks: int


class _Totals(msgspec.Struct):
    arms: list[_Arm]


class _Listener:
    """Notes when each policy arrives, and its experiment's totals."""

    def __init__(self, rig: Rig, topic: str) -> None:
        self._consumer = Consumer(
            {"bootstrap.servers": rig.servers, "group.id": "-", "fetch.wait.max.ms": 50}
        )
        self._consumer.assign([TopicPartition(topic, 0, OFFSET_END)])
        self.seen, self._is_closed = defaultdict(list), False
        self._consumer.poll(1)
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()
        self._consumer.close()

    def _listen(self) -> None:
        decode = msgspec.json.Decoder(_Totals).decode
        while (messages := self._consumer.consume(1000, 0.01)) or not self._is_closed:
            now_s = time.monotonic()
            for message in filter(len, messages):
                arms = decode(message.value()).arms
                totals = sum(arm.impressions for arm in arms), sum(arm.clicks for arm in arms)
                self.seen[message.key().decode()].append((now_s, *totals))


def experiments(rig: Rig) -> None:
    """10,000 live experiments under one template: from every click to a policy that includes it."""
    for name, skew in rig.chosen({"Zipf": 1, "even": 0}).items():
        count, per_second = max(int(10_000 * min(rig.scale, 1)), 1), Newsroom.per_second * min(rig.scale, 1)
        seconds = _LIVE_S * max(rig.scale, 0.1)
        workload = Newsroom(int(per_second * seconds), per_second, experiments=count, skew=skew)
        print(f"{name}: {count:,} experiments, {per_second:,.0f} impressions a second", flush=True)
        time_newsroom(rig, workload)


def time_newsroom(rig: Rig, workload: Newsroom) -> None:
    traffic = Traffic(workload)
    with rig.topics() as topics, rig.group(topics, workload.config()) as group:
        driver, earlier = workload.past(group.config)
        deploy_state(group.config, driver)
        del driver
        group.start()
        started_s = time.monotonic()
        group.wait_for_counts(0, 0, 0)
        print(f"  all published {time.monotonic() - started_s:.0f} s after the start", flush=True)
        with closing(_Listener(rig, group.kafka.policies_topic)) as listener:
            (cpu_s,) = group.cpu_seconds()
            steps = np.array([(time_ms, time.monotonic()) for time_ms in traffic.send(group.kafka)])
            busy = (group.cpu_seconds()[0] - cpu_s) / (steps[-1, 1] - steps[0, 1])
            group.wait_for_counts(*workload.counts)
            group.check_totals(workload, earlier)
        clicks = _delays(workload.clicked, "clicks", steps, listener.seen, earlier)
        is_busy = pl.col("experiment") < _BUSY_SHARE * workload.experiments
        for label, rows in (
            ("click to policy", clicks),
            ("  in the first 1% of experiments", clicks.filter(is_busy)),
            ("  in the last half", clicks.filter(pl.col("experiment") >= workload.experiments // 2)),
            ("impression to policy", _delays(workload.shown, "impressions", steps, listener.seen, earlier)),
        ):
            if len(rows):
                median, p99, worst = np.percentile(rows["delay_s"], [50, 99, 100])
                print(f"  {label:34}{len(rows):8,}: median {median:.2f}, p99 {p99:.2f}, worst {worst:.2f} s")
        print(f"  {busy:.0%} of a core; {group.mib()[0]:,.0f} MiB, {group.mib('VmHWM')[0]:,.0f} at the most")


def _delays(events: pl.DataFrame, total: str, steps: np.ndarray, seen, earlier: Counter) -> pl.DataFrame:
    """An experiment's nth event is in the first policy that counts n. Those of the last step are left out."""
    before, parts = Counter(), []
    for (name, _, kind), count in earlier.items():
        before[name] += count * (kind == total)
    for (number,), rows in events.filter(pl.col("time") < steps[-1, 0]).group_by("experiment"):
        times_s, *totals = np.array(seen[name := f"article-{number}"]).T
        counted = np.maximum.accumulate(totals[total == "clicks"]) - before[name]
        sent_s = steps[steps[:, 0].searchsorted(rows["time"], "right") - 1, 1]
        delays_s = times_s[counted.searchsorted(np.arange(len(rows)) + 1)] - sent_s
        parts.append(pl.DataFrame({"experiment": number, "delay_s": delays_s}))
    return pl.concat(parts)
