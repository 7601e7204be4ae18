"""The time of one decision among 80 arms: `Selector`, Vowpal Wabbit's Python binding, and `serve`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from timeit import repeat

import numpy as np
from vowpalwabbit import Workspace

from bandit_worker import Config, Engine, Selector
from bandit_worker.kafka.local import LocalKafka, free_ports
from bandit_worker.kafka.store import KafkaStore
from bandit_worker.kafka.topics import TopicPlan, create_topics

ARMS, FEATURES = 80, [f"x{column}" for column in range(20)]
CONTEXT = dict.fromkeys(FEATURES, 0.5)


def trained(policy: str) -> Selector:
    rng, experiment = (
        np.random.default_rng(0),
        {"policy": policy, "features": dict.fromkeys(FEATURES, "number")},
    )
    engine = Engine(Config.from_table({"experiments": {"x": experiment}}))
    contexts = [
        dict(zip(FEATURES, row, strict=True)) for row in rng.normal(size=(20_000, len(FEATURES))).tolist()
    ]
    shown = [
        {"impression_id": n, "arm": n % ARMS, "timestamp": 10**9 + n, "context": each}
        for n, each in enumerate(contexts)
    ]
    engine.process(shown, [each for each in shown if rng.random() < 0.05])
    return Selector([engine.policy("x")])


def report(name: str, decide: Callable[[], object]) -> None:
    print(f"{name:<46}{min(repeat(decide, number=500, repeat=20)) / 500 * 1e6:7.1f} µs", flush=True)


def time_selector() -> None:
    model, selector = Workspace(f"--cb_explore {ARMS} --quiet"), trained("adaptive")
    for arm in range(ARMS):
        model.learn(f"{arm + 1}:{-(arm % 7) / 7}:0.0125 |")
    report("Vowpal Wabbit, probabilities only", lambda: model.predict("|"))
    report("context-free", lambda: selector.select("x"))
    report("context-free, 40 eligible, with a unit", lambda: selector.select("x", eligible=range(40), unit=7))
    report("context-free slate of 3", lambda: selector.select_slate("x", 3))
    for policy in ("lin-ucb", "logistic-ts"):
        contextual = trained(policy)
        report(f"{policy}, 20 features", lambda each=contextual: each.select("x", CONTEXT))
        report(
            f"{policy}, 20 features, slate of 3", lambda each=contextual: each.select_slate("x", 3, CONTEXT)
        )


def time_serve() -> None:
    """Every decision is also sent to Kafka. The broker and wrk run on the same machine."""
    with tempfile.TemporaryDirectory() as scratch, LocalKafka(Path(scratch, "kafka")) as broker:
        (port,), config, script = free_ports(1), Path(scratch, "bandit.toml"), Path(scratch, "post.lua")
        config.write_text(
            f'[kafka]\nbootstrap_servers = "{broker.address}"\n[serve]\nport = {port}\n'
            f"[experiments.x]\narms = {json.dumps(list(range(ARMS)))}\n"
        )
        script.write_text(
            'wrk.method = "POST"; wrk.body = "{}"; wrk.headers["Content-Type"] = "application/json"'
        )
        with KafkaStore(Config.load(config).kafka) as store:
            create_topics(store, dict.fromkeys(store.kafka.input_topics, TopicPlan(1, {})))
        command = [sys.executable, "-m", "bandit_worker"]
        with (
            subprocess.Popen(
                [*command, "run", config],
                stderr=subprocess.DEVNULL,
                env=os.environ | {"BANDIT_METRICS__PORT": "0"},
            ) as worker,
            Selector.connect(config) as follower,
        ):
            while not follower.policy("x") and worker.poll() is None:
                time.sleep(0.2)
            worker.terminate()
        with subprocess.Popen([*command, "serve", config], stderr=subprocess.PIPE) as server:
            try:
                server.stderr.readline()
                load = [
                    "wrk",
                    "-t1",
                    "-c32",
                    "-d10s",
                    "--latency",
                    "-s",
                    script,
                    f"http://127.0.0.1:{port}/decide",
                ]
                output = subprocess.run(load, capture_output=True, text=True, check=True).stdout
            finally:
                server.terminate()
    if "Non-2xx" in output:
        raise RuntimeError(output)
    rate, slowest = (re.search(pattern, output)[1] for pattern in (r"Requests/sec:\s+(\S+)", r"99%\s+(\S+)"))
    print(f"serve, one process, 32 connections: {float(rate):,.0f} decisions a second, 99% within {slowest}")


if __name__ == "__main__":
    time_selector()
    if shutil.which("wrk"):
        time_serve()
    else:
        print("Install wrk to time `serve`.")
