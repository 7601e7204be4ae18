"""Drains the same backlog through the whole worker and through a peer, in turns, on one core each."""

import json
import statistics
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig import TIMEOUT_S, Rig, python_on, spread
from benchmarks.schemas import registry
from benchmarks.workload import Workload

PEERS = Path(__file__).with_name("peers")
HAND_LOOP = PEERS / "hand_loop.py"
DESERIALIZING_LOOP = PEERS / "deserializing_loop.py"
CONTEXTUAL_LOOP = PEERS / "contextual_loop.py"
BATCHES = {
    "16 KB batches": Workload(),
    "1 MB lz4 batches": Workload(batches="lz4"),
    "batches of two": Workload(batches="tiny"),
}
# Each with what the hand loop must be told, to do the same job.
SHAPES = {
    "ISO timestamps": (Workload(iso_times=True), "iso"),
    "mapped nested fields": (Workload(nested=True), "nested"),
    "1 KB events": (Workload(2_000_000, padded=True), "plain"),
    "1% bad records": (Workload(bad_share=0.01), "plain"),
    "50% clicked": (Workload(3_000_000, click_rate=0.5), "plain"),
    "64 partitions": (Workload(partitions=64), "plain"),
    "1,000 experiments of 5 arms": (Workload(experiments=1000, arms=5), "experiments"),
    "5,000 arms": (Workload(arms=5000), "plain"),
    "lz4 batches of two": (Workload(1_000_000, batches="tiny-lz4"), "plain"),
}


class Result(NamedTuple):
    events_per_second: float
    peak_mib: float


def time_worker(rig: Rig, topics, workload: Workload, policy="adaptive", tables="") -> Result:
    """From its assignment until it has published policies that include every event."""
    counts = workload.counts
    with rig.group(topics, workload.config(policy) + tables) as group:
        group.start()
        started = time.perf_counter()
        group.wait_for_counts(*counts)
        result = Result(sum(counts) / (time.perf_counter() - started), *group.mib("VmHWM"))
        group.check_totals(workload)
    return result


def time_peer(rig: Rig, topics, workload: Workload, script: Path, *arguments: str) -> Result:
    command = [*python_on(), str(script), rig.servers, *topics.values(), str(workload.events), *arguments]
    command = ["sh", "-c", '"$@"; exit', "sh", *command]  # forked anew, it does not inherit our peak memory
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=TIMEOUT_S).stdout
    report = json.loads(output.splitlines()[-1])
    # A loop that reads partitions out of step may forget an impression before its click comes.
    if report["impressions"] != workload.counts[0] or not 0 < report["clicks"] <= workload.counts[1]:
        raise RuntimeError(f"{script.name} counted wrongly: {report}")
    events_per_record = sum(workload.counts) / workload.events  # a peer counts records
    return Result(events_per_record * report["events_per_second"], report["peak_mib"])


def compare(name: str, pairs: list[tuple[Result, Result]], labels=("peer", "worker")) -> None:
    sides = (
        f"{side} {statistics.median(each.events_per_second for each in results):>9,.0f}/s "
        f"{max(each.peak_mib for each in results):>5,.0f} MiB"
        for side, results in zip(labels, zip(*pairs, strict=True), strict=True)
    )
    ratios = [ours.events_per_second / theirs.events_per_second for theirs, ours in pairs]
    print(f"{name:28}", *sides, f"ratio {spread(ratios, '.2f')}", sep="   ", flush=True)


def race(rig: Rig, name: str, workload: Workload, *peer: str | Path, policy="adaptive") -> None:
    workload = rig.sized(workload)
    with rig.loaded(workload) as topics:
        pairs = [
            (time_peer(rig, topics, workload, *peer), time_worker(rig, topics, workload, policy))
            for _ in range(rig.rounds)
        ]
    compare(name, pairs)


def batches(rig: Rig, hand_loop: Path = HAND_LOOP) -> None:
    """The worker against a hand loop, for three sizes of batch."""
    for name, workload in rig.chosen(BATCHES).items():
        race(rig, name, workload, hand_loop)


def shapes(rig: Rig) -> None:
    """The worker against a hand loop that does the same job, for other kinds of traffic."""
    for name, (workload, job) in rig.chosen(SHAPES).items():
        race(rig, name, workload, HAND_LOOP, job)


def formats(rig: Rig) -> None:
    """Avro and Protobuf, against the worker on JSON and a hand loop on confluent-kafka's deserializers."""
    if not (binary := rig.chosen(dict.fromkeys(("avro", "protobuf")))):
        return
    workloads = {name: rig.sized(Workload(3_000_000, format=name)) for name in ("json", *binary)}
    with registry() as url, ExitStack() as stack:
        topics = {name: stack.enter_context(rig.loaded(each)) for name, each in workloads.items()}
        ours, tables = {name: [] for name in workloads}, f'[registry]\nurl = "{url}"\n'
        for _ in range(rig.rounds):
            for name, workload in workloads.items():
                ours[name].append(time_worker(rig, topics[name], workload, tables=tables * (name != "json")))
        for name in binary:
            compare(
                f"{name} against JSON", list(zip(ours["json"], ours[name], strict=True)), ("json", "worker")
            )
            # The peer is slow, so it gets a tenth of the events, which also spares it forgetting any.
            fewer = replace(workloads[name], impressions=workloads[name].impressions // 10)
            with rig.loaded(fewer) as few:
                pairs = [
                    (time_peer(rig, few, fewer, DESERIALIZING_LOOP, name, url), each) for each in ours[name]
                ]
            compare(f"{name} against the loop", pairs)


def contextual(rig: Rig) -> None:
    """80 arms and 20 features, against a hand loop that feeds the faster of MABWiser and Vowpal Wabbit."""
    models = {"contextual": "logistic", "lin-ucb": "linear", "logistic-ts": "logistic"}
    for policy, model in rig.chosen(models).items():
        race(rig, policy, Workload(2_000_000, features=20), CONTEXTUAL_LOOP, model, policy=policy)


def frameworks(rig: Rig) -> None:
    """The worker against stream processors that also survive a crash. They are slow, so each runs once."""
    workload = rig.sized(Workload())
    with rig.loaded(workload) as topics:
        ours = [time_worker(rig, topics, workload) for _ in range(rig.rounds)]
        for name, script in (("Kafka Streams", "kafka_streams.py"), ("Quix Streams", "quix.py")):
            theirs = time_peer(rig, topics, workload, PEERS / script)
            compare(name, [(theirs, each) for each in ours])
