"""A peer: Quix Streams, with `join_interval` on RocksDB and its changelog topics.

python quix.py SERVERS IMPRESSIONS_TOPIC CLICKS_TOPIC EVENTS

The counts for each arm stay in memory, and the last checkpoint is not timed. Both favour the peer.
"""

import gc
import os
import subprocess
import sys
import tempfile
import time
import uuid
import venv
from collections import Counter
from importlib.util import find_spec

from outcome import print_outcome

VERSION = "3.28.1"
WINDOW_MS, EARLY_MS, GRACE_MS = 600_000, 120_000, 60_000


def own_python() -> str:
    """Quix Streams needs older releases of pydantic and confluent-kafka than ours, so it is kept apart."""
    from platformdirs import user_cache_path

    folder = user_cache_path("bandit-worker") / f"quixstreams-{VERSION}"
    python, is_whole = folder / "bin" / "python", folder / "installed"
    if not is_whole.exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", f"quixstreams=={VERSION}"]
        subprocess.run(install, stdout=sys.stderr, check=True)
        is_whole.touch()
    return str(python)


def join(servers: str, topics: tuple[str, str], events: int, state_folder: str) -> None:
    from quixstreams import Application

    app = Application(
        servers,
        consumer_group=f"quix-{uuid.uuid4()}",
        auto_offset_reset="earliest",
        state_dir=state_folder,
        loglevel="ERROR",
        consumer_extra_config={"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5},
        producer_extra_config={"linger.ms": 100},
    )
    impressions, clicks, first_and_last_s, read = Counter(), Counter(), [], 0

    def take(event: dict) -> str | None:
        """Keeps only the arm for the join's stores."""
        nonlocal read
        read += 1
        if read in (1, events):
            first_and_last_s.append(time.perf_counter())
            if read == events:
                app.stop()
        if arm := event.get("arm"):
            impressions[arm] += 1
        return arm

    def credit(arm: str) -> None:
        clicks[arm] += 1

    shown, clicked = (
        app.dataframe(app.topic(name, timestamp_extractor=lambda event, *_: event["timestamp"])).apply(take)
        for name in topics
    )
    shown.join_interval(
        clicked,
        on_merge=lambda arm, _click: arm,
        grace_ms=WINDOW_MS + GRACE_MS,
        backward_ms=EARLY_MS,
        forward_ms=WINDOW_MS,
    ).update(credit)
    app.run()
    print_outcome(events, first_and_last_s[1] - first_and_last_s[0], impressions.total(), clicks.total())


def main(servers: str, impressions_topic: str, clicks_topic: str, events: str) -> None:
    if not find_spec("quixstreams"):
        python = own_python()
        os.execv(python, [python, *sys.argv])
    gc.set_threshold(100_000)  # a checkpoint's pending writes are many small objects
    with tempfile.TemporaryDirectory() as state_folder:
        join(servers, (impressions_topic, clicks_topic), int(events), state_folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
