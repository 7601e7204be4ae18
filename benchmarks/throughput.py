"""Drains one backlog through the whole worker and through the hand-written loop, on one core each.

Linux only. The broker and this script share the first core; each contender has the last to itself.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from bandit_worker.config import Config
from bandit_worker.formats.manifest import TALLY_KEY
from bandit_worker.kafka.local import LocalKafka
from bandit_worker.kafka.store import KafkaStore
from bandit_worker.kafka.topics import TopicPlan, create_topics
from bandit_worker.messages.status import Tally
from bandit_worker.runtime.published import Published
from benchmarks.workload import BATCHES, EXPERIMENT, Workload

CORES = sorted(os.sched_getaffinity(0))
ON_OWN_CORE = ["taskset", "-c", str(CORES[-1]), sys.executable]
TIMEOUT_S = 300


class Result(NamedTuple):
    events_per_second: float
    peak_mib: int


def write_config(folder: Path, servers: str, topics: dict[str, str], group: str) -> Path:
    path = folder / f"{group}.toml"
    path.write_text(
        f'[kafka]\nbootstrap_servers = "{servers}"\ngroup = "{group}"\npolicies_topic = "{group}-policies"\n'
        f'impressions_topic = "{topics["impressions"]}"\nclicks_topic = "{topics["clicks"]}"\n'
        f"[metrics]\nport = 0\n[experiments.{EXPERIMENT}]\n"
    )
    return path


def time_worker(config: Path, workload: Workload) -> Result:
    """From its assignment until it has published a policy that includes every event."""
    kafka = Config.load(config).kafka
    command = [*ON_OWN_CORE, "-m", "bandit_worker", "run", str(config)]
    with KafkaStore(kafka) as store, psutil.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            if not any("Working on" in line for line in worker.stderr):
                raise RuntimeError("The worker did not start.")
            started, events = time.perf_counter(), Tally().events
            tallies = Published(store, kafka.status_topic)
            while (events.impressions.accepted, events.clicks.accepted) != (
                workload.impressions,
                workload.clicks,
            ):
                if time.perf_counter() > started + TIMEOUT_S or worker.poll() is not None:
                    raise RuntimeError(f"The worker's counts are not exact: {events}")
                time.sleep(0.03)
                if TALLY_KEY in tallies.refresh():
                    events = Tally.model_validate_json(tallies.highest[TALLY_KEY].value).events
            seconds = time.perf_counter() - started
            peak_kib = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]
        finally:
            worker.terminate()
    return Result(workload.events / seconds, int(peak_kib) // 1024)


def time_peer(script: Path, servers: str, topics: dict[str, str], workload: Workload) -> Result:
    command = [*ON_OWN_CORE, str(script), servers, *topics.values(), str(workload.events)]
    report = json.loads(subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_S).stdout)
    if report["impressions"] != workload.impressions:
        raise RuntimeError(f"The peer missed impressions: {report}")
    return Result(report["events_per_second"], report["peak_mib"])


def describe(results: list[Result]) -> str:
    rate = statistics.median(each.events_per_second for each in results)
    return f"{rate:>9,.0f} events/s, {max(each.peak_mib for each in results):>4} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=4_000_000)
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=["16k"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, default=Path(__file__).with_name("hand_loop.py"))
    options = parser.parse_args()
    os.sched_setaffinity(0, CORES[:1])
    with tempfile.TemporaryDirectory() as scratch, LocalKafka(Path(scratch, "kafka")) as broker:
        for batches in options.batches:
            topics = {stream: f"{batches}-{stream}" for stream in ("impressions", "clicks")}
            configs = [
                write_config(Path(scratch), broker.address, topics, f"{batches}-{n}")
                for n in range(options.rounds)
            ]
            workload = Workload(options.impressions)
            with KafkaStore(Config.load(configs[0]).kafka) as store:
                create_topics(store, dict.fromkeys(topics.values(), TopicPlan(workload.partitions, {})))
            # In a process of its own, or the contenders would inherit its peak memory.
            with ProcessPoolExecutor(1) as loader:
                workload.clicks = loader.submit(workload.load, broker.address, topics, batches).result()
            peer, worker = [], []
            for config in configs:
                peer.append(time_peer(options.peer, broker.address, topics, workload))
                worker.append(time_worker(config, workload))
            ratios = [
                ours.events_per_second / theirs.events_per_second
                for ours, theirs in zip(worker, peer, strict=True)
            ]
            print(f"{workload.events:,} events in {batches} batches")
            print(f"  hand loop {describe(peer)}\n  worker    {describe(worker)}")
            print(
                f"  ratio     {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
