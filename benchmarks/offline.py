"""Time and memory of import, replay, evaluate, record and play; and how often the intervals hold the truth.

Each command runs as a process of its own, and its figures include start-up and every thread.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.workload import EVENTS_PER_SECOND, EXPERIMENT, START_MS, Workload
from tests.support.coverage import WORLDS, coverage

ARMS, CHUNK_ROWS, PLAYED_ROWS = 80, 500_000, 100_000
COMPARED = ("frozen:lin-ucb", "lin-ucb", "frozen:logistic-ucb", "logistic-ucb", "random")
FEATURES = {f"f{number}": size for number, size in enumerate((3, 5, 8, 8))}


def measure(label: str, *arguments: object, events: int = 0) -> None:
    command, began_s = [sys.executable, "-m", "bandit_worker", *map(str, arguments)], time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    cpu_s = usage.ru_utime + usage.ru_stime
    rate = f", {events / cpu_s:,.0f} events for each CPU second" if events else ""
    wall_s, peak_mib = time.monotonic() - began_s, usage.ru_maxrss / 1024
    print(f"{label}: {cpu_s:.1f} s of CPU, {wall_s:.1f} s in all, {peak_mib:,.0f} MiB{rate}", flush=True)


def apart(function: Callable[..., int], *arguments: object, **options: object) -> int:
    """In another process, since a measured command inherits this one's peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def policy_flags(names: tuple[str, ...]) -> list[str]:
    return [word for name in names for word in ("--policy", name)]


def write_log(folder: Path, rows: int, has_context: bool, suffix: str = "jsonl") -> int:
    """A uniform log over 80 arms and 3 positions, 5% clicked. Returns the number of events."""
    folder.mkdir()
    rng, events = np.random.default_rng(0), rows
    with (folder / "impressions.jsonl").open("wb") as shown, (folder / "clicks.jsonl").open("wb") as clicks:
        for start in range(0, rows, CHUNK_ROWS):
            numbers = np.arange(start, min(start + CHUNK_ROWS, rows))
            arms, count = rng.integers(ARMS, size=len(numbers)), len(numbers)
            frame = pl.DataFrame({"n": numbers, "a": arms}).select(
                impression_id=pl.col("n").cast(pl.String).str.zfill(36),
                timestamp=START_MS + pl.col("n") * 1000 // EVENTS_PER_SECOND,
                arm=pl.format("arm-{}", "a"),
                position=1 + pl.col("n") % 3,
                propensity=1 / ARMS,
            )
            if has_context:
                values = pl.DataFrame(
                    {name: rng.integers(size, size=count) for name, size in FEATURES.items()}
                )
                frame = frame.with_columns(context=values.cast(pl.String).to_struct())
            frame.write_ndjson(shown)
            clicked = frame.filter(rng.random(count) < 0.04 + 0.02 * arms / ARMS)
            clicked.select("impression_id", pl.col("timestamp") + 5000).write_ndjson(clicks)
            events += len(clicked)
    for path in list(folder.iterdir()) if suffix != "jsonl" else ():
        getattr(pl.scan_ndjson(path), f"sink_{suffix}")(path.with_suffix(f".{suffix}"))
        path.unlink()
    features = "".join(f"{name} = {list(range(size))}\n" for name, size in FEATURES.items() if has_context)
    (folder / "bandit.toml").write_text(f"[experiments.{EXPERIMENT}.features]\n{features}")
    return events


def example(scratch: Path, options: argparse.Namespace) -> None:
    if not options.obd:
        sys.exit("Give --obd the file random/all/all.csv of the Open Bandit Dataset's sample.")
    folder = scratch / "zozo"
    measure("import obd", "import", "obd", options.obd, folder)
    flags = (
        "--batch-size",
        10,
        "--force-bootstrap",
        "--resamples",
        10_000,
        "--report",
        scratch / "zozo.html",
    )
    for _ in range(3):
        measure(
            "the worked example", "evaluate", folder / "bandit.toml", folder, *policy_flags(COMPARED), *flags
        )


def replay(scratch: Path, options: argparse.Namespace) -> None:
    for suffix, rows in (
        ("jsonl", options.rows),
        ("parquet", options.rows // 4),
        ("csv", options.rows // 12),
    ):
        events = apart(write_log, folder := scratch / suffix, rows, has_context=False, suffix=suffix)
        measure(
            f"replay of {rows:,} rows as {suffix}", "replay", folder / "bandit.toml", folder, events=events
        )


def evaluate(scratch: Path, options: argparse.Namespace) -> None:
    events = apart(write_log, folder := scratch / "large", options.rows, has_context=True)
    flags = policy_flags(("random", "lin-ucb", "frozen:thompson"))
    measure(
        f"evaluate on {options.rows:,} rows",
        "evaluate",
        folder / "bandit.toml",
        folder,
        *flags,
        events=events,
    )


def kafka(scratch: Path, options: argparse.Namespace) -> None:
    from bandit_worker.kafka.local import LocalKafka
    from tests.support.deployment import Deployment

    workload, experiments = Workload(options.rows // 3), {EXPERIMENT: {}}
    (scratch / "kafka").mkdir()
    with (
        LocalKafka(scratch / "kafka") as broker,
        Deployment(scratch, broker.address, experiments) as site,
        Deployment(scratch, broker.address, experiments) as empty,
    ):
        site.create_inputs(workload.partitions, workload.partitions)
        topics = {"impressions": site.kafka.impressions_topic, "clicks": site.kafka.clicks_topic}
        workload.clicks = apart(workload.load, broker.address, topics, "lz4")
        measure("record", "record", site.file, scratch / "recorded", events=workload.events)
        size = sum(path.stat().st_size for path in (scratch / "recorded").rglob("*.parquet"))
        print(f"the recording: {workload.events:,} events, {size / workload.events:.0f} bytes each")
        measure("replay of that", "replay", site.file, scratch / "recorded", events=workload.events)
        measure("replay of the topics", "replay", site.file, events=workload.events)
        events = apart(write_log, scratch / "played", PLAYED_ROWS, has_context=False)
        measure("play", "play", empty.file, scratch / "played", events=events)


def intervals(_scratch: Path, options: argparse.Namespace) -> None:
    for name, world in WORLDS.items():
        held = coverage(world, options.runs, seed=1)
        print(f"{name}: " + ", ".join(f"{key} {np.mean(each):.1%}" for key, each in held.items()), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (example, replay, evaluate, kafka, intervals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, default=12_000_000)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--obd", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Path(scratch), options)


if __name__ == "__main__":
    main()
