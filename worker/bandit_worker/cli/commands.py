"""One function for each command. Its docstring is its help."""

import gc
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from threading import Event, Timer
from typing import Any

from bandit_worker.cli.outputs import check_plot
from bandit_worker.core.errors import BanditError

logger = logging.getLogger(__name__)

_STOP_WITHIN_S = 15


def demo(seconds: int, plot: Path, in_process: bool, keep_running: bool) -> None:
    """Watch the whole loop with simulated visitors."""
    from bandit_worker.offline.simulation.demo.terminal import run_demo

    check_plot(plot)
    run_demo(seconds, plot, in_process, keep_running)


def visit(config: Path, rate: int) -> None:
    """Send the demo's simulated visitors to a broker until stopped. CONFIG must be the demo's."""
    from bandit_worker.config import Config
    from bandit_worker.offline.simulation.demo.website import visit_broker

    with suppress(KeyboardInterrupt):
        visit_broker(Config.load(config), rate)


def kafka(port: int, data: Path | None) -> None:
    """Run a local Apache Kafka for trying things out."""
    from bandit_worker.log.kafka.local import LocalKafka

    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="bandit-kafka-") as scratch,
        LocalKafka(data or Path(scratch), port) as broker,
    ):
        print(f"Kafka is ready at {broker.address}. Press Ctrl-C to stop it.", flush=True)
        while broker.is_running:
            time.sleep(0.5)
        raise BanditError("Kafka stopped by itself. With --data, its log stays in that folder.")


def run(config: Path) -> None:
    """Run the worker."""
    stopping = Event()

    def give_up() -> None:
        logger.warning("Stopped without handing over, since Kafka did not answer. Nothing is lost.")
        os._exit(0)

    def stop(*_signal: object) -> None:
        stopping.set()
        timer = Timer(_STOP_WITHIN_S, give_up)
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    from bandit_worker.config.watch import ConfigFile

    file = ConfigFile(config)
    from bandit_worker.worker.service import Service

    Service(file.config, stopping, file).run()


def check(config: Path) -> int:
    """Check the config, the connection, the topics and a sample of events. Changes nothing."""
    from bandit_worker.cli.check import print_checks
    from bandit_worker.config import Config

    return print_checks(Config.load(config))


def status(config: Path, experiment: str | None, all: bool, json: bool) -> None:
    """Show the current policies and counts."""
    from bandit_worker.cli.status import print_status
    from bandit_worker.config import Config
    from bandit_worker.log.kafka.store import KafkaStore
    from bandit_worker.worker.status import read_status

    settings = Config.load(config)
    with KafkaStore(settings.kafka) as store:
        print_status(read_status(settings, store, archived=all), json, experiment, is_asked=all)


def letters(config: Path, resend: Path | None) -> None:
    """Print the dead letters, or send their records again."""
    from bandit_worker.cli.letters import print_letters, resend_letters
    from bandit_worker.config import Config

    if resend:
        resend_letters(Config.load(config), resend)
    else:
        print_letters(Config.load(config))


def _deferred(name: str, summary: str) -> Callable[..., int | None]:
    """The command `module:function` of this package, which is slow to import."""

    def command(**arguments: Any) -> int | None:
        # Libraries leave no garbage, yet the collector would traverse their objects again and again.
        gc.disable()
        function = resolve_name(f"{__package__}.{name}")
        gc.freeze()
        gc.enable()
        status: int | None = function(**arguments)
        return status

    command.__doc__ = summary
    return command


init = _deferred(
    "init:run_init", "Write a config from a sample of your impressions and clicks, and check it."
)
control = _deferred("control:run_control", "Freeze, roll back, ship, mend or end one running experiment.")
record = _deferred(
    "recordings:run_record", "Copy the topics to disk. Run it again to resume, or to add what is new."
)
play = _deferred("recordings:run_play", "Write a recording to the input topics.")
replay = _deferred(
    "recordings:run_replay", "Run the worker's logic over a recording, or over the topics. Publishes nothing."
)
import_log = _deferred(
    "recordings:run_import", "Convert a public log into a recording, with a config that fits it."
)
evaluate = _deferred(
    "evaluate:run_evaluate", "Estimate what other policies would have earned on a recording."
)
simulate = _deferred(
    "simulate:run_simulation",
    "Compare policies on simulated traffic: how long will a test take, and what will it save?",
)


def serve(config: Path) -> None:
    """Serve decisions over HTTP."""
    from bandit_worker.client.serve.server import serve as serve_decisions
    from bandit_worker.config import Config

    with suppress(KeyboardInterrupt):
        serve_decisions(Config.load(config))
