"""A long outage of the broker, which CI has no time for: `python -m tests.outage --minutes 60`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from bandit_worker.log.kafka.local import LocalKafka, free_ports
from tests.support.deployment import COMMAND, Deployment, eventually
from tests.support.serving import request

APPLICATION = """
import sys
from bandit_worker import Selector
selector = Selector.connect(sys.argv[1])
for _ in sys.stdin:
    shown = selector.select("x")
    assert selector.send(shown) and selector.reward(shown.impression_id)
"""
# Clients come and go as they try again, so a sample may catch one more of them than another does.
MOST_GROWTH = {"files": 12, "threads": 4, "MiB": 10}


def usage(process):
    return {
        "files": process.num_fds(),
        "threads": process.num_threads(),
        "MiB": process.memory_info().rss >> 20,
    }


def peak_usage(processes, seconds, visit):
    """The most that each process uses, with one visit a second."""
    peaks, deadline = {name: dict.fromkeys(MOST_GROWTH, 0) for name in processes}, time.monotonic() + seconds
    while time.monotonic() < deadline:
        visit()
        for name, process in processes.items():
            peaks[name] = {what: max(used, peaks[name][what]) for what, used in usage(process).items()}
        time.sleep(1)
    return peaks


def run_outage(minutes, folder, stack):
    broker = stack.enter_context(LocalKafka(folder / "kafka"))
    site = stack.enter_context(Deployment(folder, broker.address, {"x": {"arms": ["a", "b"]}}))
    worker, (port,), visits = site.create_inputs().start().wait_until_ready(), free_ports(1), []
    server = psutil.Popen([*COMMAND, "serve", site.file], env=os.environ | {"BANDIT_SERVE__PORT": str(port)})
    stack.callback(server.kill)
    application = psutil.Popen(
        [sys.executable, "-c", APPLICATION, site.file], stdin=subprocess.PIPE, bufsize=0
    )
    stack.callback(application.kill)
    eventually(lambda: request(port, "/readyz")[0] == 200)
    processes = {"worker": psutil.Process(worker.process.pid), "serve": server, "Selector": application}

    def visit():
        visits.append(json.loads(request(port, "/decide", {})[1])["impression_id"])
        assert request(port, "/reward", {"impression_id": visits[-1]})[0] == 202
        application.stdin.write(b"\n")
        if len(visits) % 30 == 0:
            worker.get("/status.json")

    print("before", peak_usage(processes, 10, visit), flush=True)
    broker.kill()
    peaks = []
    for minute in range(1, minutes + 1):
        peaks.append(peak_usage(processes, 60, visit))
        print(f"minute {minute}", peaks[-1], flush=True)
    print("CPU seconds", {name: round(sum(each.cpu_times()[:2])) for name, each in processes.items()})
    broker.start()
    broker.wait_until_ready()

    def has_all(topic):
        return len({json.loads(each.value)["impression_id"] for each in site.read(topic)}) == 2 * len(visits)

    worker.wait_until_ready()
    eventually(lambda: all(map(has_all, site.kafka.input_topics)), 120)
    eventually(lambda: all(each["read"] >= 2 * len(visits) for each in site.status()["events"].values()), 120)
    print(f"All {2 * len(visits):,} impressions and their clicks arrived:", site.status()["events"])
    for name in processes:
        for what, most in MOST_GROWTH.items():
            assert max(each[name][what] for each in peaks) - peaks[0][name][what] <= most, (
                f"The {what} of {name} grew."
            )
    print("Open files, threads and memory stayed flat.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        run_outage(parser.parse_args().minutes, Path(scratch), cleanup)
