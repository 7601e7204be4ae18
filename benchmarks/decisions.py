"""The cost of one decision by `Selector` and by `serve`, among few arms, the usual 80 and ten times as many.

Times are microseconds of CPU, and `growth` is the last over the one before. Vowpal Wabbit's row needs the
`peers` extra, those of `serve` wrk, and Redis's redis-server. The rows of assignments are elapsed time.
"""

import json
import logging
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from timeit import repeat
from urllib.request import urlopen

import numpy as np
import polars as pl
import psutil

from bandit_worker import Config, Engine, Policy, Selector
from bandit_worker.log.kafka.local import LocalKafka, free_ports
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Partition

ARM_COUNTS = (8, 80, 790)  # a model with 20 features holds at most 793
CONTEXT = {f"x{column}": 0.5 for column in range(20)}
_TRAINING_ROWS, _CONNECTIONS = 20_000, 32
_POST = 'wrk.method = "POST"; wrk.body = "{}"; wrk.headers["Content-Type"] = "application/json"'


def trained(policy: str, arms: int) -> Policy:
    settings = {"policy": policy, "arms": list(range(arms)), "features": dict.fromkeys(CONTEXT, "number")}
    engine, rng = Engine(Config.from_table({"experiments": {"x": settings}})), np.random.default_rng(0)
    numbers = np.arange(_TRAINING_ROWS)
    contexts = pl.DataFrame(rng.normal(size=(len(numbers), len(CONTEXT))), list(CONTEXT)).to_struct()
    shown = pl.DataFrame(
        {"impression_id": numbers, "arm": numbers % arms, "timestamp": 10**9 + numbers, "context": contexts}
    )
    engine.process(shown, shown.filter(rng.random(len(shown)) < 0.05))
    return engine.policy("x")


def decisions(arms: int) -> Iterator[tuple[str, Callable[[], object]]]:
    with suppress(ModuleNotFoundError):
        from vowpalwabbit import Workspace

        model = Workspace(f"--cb_explore {arms} --quiet")
        for arm in range(arms):
            model.learn(f"{arm + 1}:{-(arm % 7) / 7}:{1 / arms} |")
        yield "Vowpal Wabbit, probabilities only", lambda: model.predict("|")
    selector = Selector([trained("adaptive", arms)])
    yield "context-free", lambda: selector.select("x")
    yield "context-free, half eligible, a unit", lambda: selector.select("x", None, range(arms // 2), 7)
    yield "context-free, slate of 3", lambda: selector.select_slate("x", 3)
    for policy in ("lin-ucb", "logistic-ts"):
        selector = Selector([trained(policy, arms)])
        if len({each.arm for each in selector.select_slate("x", 3, CONTEXT)}) != 3:
            raise RuntimeError("A slate of 3 does not have 3 different arms.")
        yield f"{policy}, 20 features", lambda each=selector: each.select("x", CONTEXT)
        yield f"{policy}, 20 features, slate of 3", lambda each=selector: each.select_slate("x", 3, CONTEXT)


def time_selector(arms: int, calls: int) -> dict[str, float]:
    return {
        name: min(repeat(decide, timer=time.thread_time, number=calls, repeat=10)) / calls * 1e6
        for name, decide in decisions(arms)
    }


def time_assignments(folder: Path, arms: int, calls: int) -> dict[str, float]:
    """Redis is on loopback. Kafka is not needed, and nothing listens at its address."""
    (port, nowhere), policy, figures = free_ports(2), trained("adaptive", arms), {}
    urls = {"a dict": None, "SQLite": f"sqlite:///{folder}/{arms}.db"}
    with ExitStack() as stack:
        if shutil.which("redis-server"):
            command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
            server = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
            stack.callback(server.kill)
            next(line for line in server.stdout if b"Ready to accept" in line)
            urls["Redis"] = f"redis://127.0.0.1:{port}"
        for name, url in urls.items():
            table = {"experiments": {"x": {}}, "kafka": {"bootstrap_servers": f"127.0.0.1:{nowhere}"}}
            config = Config.from_table(table | {"assignments": url and {"url": url}})
            with Selector.connect(config, 0, None if url else {}) as selector:
                selector.update(policy)
                for kind in ("new", "kept"):
                    decide = partial(next, map(partial(selector.select, "x", None, None), count()))
                    figures[f"a {kind} unit, in {name}"] = (
                        min(repeat(decide, number=calls, repeat=10)) / calls * 1e6
                    )
                    if selector.assignments.counts[kind] != 10 * calls:
                        raise RuntimeError(f"In {name}, the decisions were {selector.assignments.counts}.")
    return figures


def time_serve(folder: Path, servers: str, arms: int, seconds: int) -> dict[str, float]:
    """Every decision is also sent to Kafka. The broker and wrk run on the same machine."""
    (port,), config, script = free_ports(1), folder / "bandit.toml", folder / "post.lua"
    topics = {f"{role}_topic": f"{role}-{arms}" for role in ("impressions", "policies")}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in topics.items())
    config.write_text(
        f'[kafka]\nbootstrap_servers = "{servers}"\n{lines}[serve]\nport = {port}\n[experiments.x]\n'
    )
    script.write_text(_POST)
    kafka, address = Config.load(config).kafka, f"http://127.0.0.1:{port}"
    load = [
        "wrk",
        "-t1",
        f"-c{_CONNECTIONS}",
        f"-d{seconds}s",
        "--latency",
        "-s",
        script,
        f"{address}/decide",
    ]
    with KafkaStore(kafka) as store, KafkaWriter(kafka) as writer:
        create_topics(store, dict.fromkeys(topics.values(), TopicPlan(1, {})))
        writer.publish(kafka.policies_topic, trained("adaptive", arms).model_dump_json().encode(), b"x")
        writer.flush()
        with psutil.Popen(
            [sys.executable, "-m", "bandit_worker", "serve", config], stderr=subprocess.PIPE
        ) as server:
            try:
                server.stderr.readline()
                urlopen(f"{address}/policies/x", timeout=30).close()
                cpu_s = -sum(server.cpu_times()[:2])
                output = subprocess.run(load, capture_output=True, text=True, check=True).stdout
                cpu_s += sum(server.cpu_times()[:2])
                time.sleep(0.2)  # for the requests that wrk left unanswered
                with urlopen(f"{address}/metrics", timeout=30) as metrics:
                    made = float(re.search(rb"decisions_total\{.*\} (\S+)", metrics.read())[1])
            finally:
                server.terminate()
        (sent,) = store.ends([Partition(kafka.impressions_topic, 0)]).values()
    if "Non-2xx" in output or sent != made:
        raise RuntimeError(f"serve made {made:.0f} decisions, and Kafka has {sent}.\n{output}")
    slowest, unit = re.search(r"99%\s+([\d.]+)(\w+)", output).groups()
    return {
        "serve, each also sent to Kafka": cpu_s / made * 1e6,
        f"  answers a second, {_CONNECTIONS} connections": float(
            re.search(r"Requests/sec:\s+(\S+)", output)[1]
        ),
        "  99% within, ms": float(slowest) * {"us": 0.001, "ms": 1, "s": 1000}[unit],
    }


def print_rows(columns: list[dict[str, float]]) -> None:
    for name in columns[0]:
        figures = [column[name] for column in columns]
        growth = f"{figures[-1] / figures[-2]:8.1f}" if len(figures) > 1 and not name.startswith(" ") else ""
        print(f"{name:<40}{''.join(f'{each:10,.1f}' for each in figures)}{growth}", flush=True)


def main(quick: bool = False) -> None:
    """With `quick`, only briefly and with few arms: it shows that everything runs and counts."""
    counts, calls, seconds = (ARM_COUNTS[:1], 10, 1) if quick else (ARM_COUNTS, 100, 3)
    print(f"{'µs for each decision':<40}{''.join(f'{each:>5} arms' for each in counts)}  growth")
    print_rows([time_selector(arms, calls) for arms in counts])
    logging.getLogger("bandit_worker.client.connection").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        print_rows([time_assignments(Path(scratch), arms, calls) for arms in counts])
    if not shutil.which("wrk"):
        print("Install wrk to time `serve`.")
        return
    with tempfile.TemporaryDirectory() as scratch, LocalKafka(Path(scratch, "kafka")) as broker:
        print_rows([time_serve(Path(scratch), broker.address, arms, seconds) for arms in counts])


if __name__ == "__main__":
    main()
