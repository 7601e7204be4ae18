"""The commands that only start something and wait. Each imports what it needs when it runs."""

import logging
import os
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Timer

from bandit_worker.cli.outputs import check_plot
from bandit_worker.core.errors import BanditError

logger = logging.getLogger(__name__)

_STOP_WITHIN_S = 15


def demo(seconds: int, plot: Path, in_process: bool, keep_running: bool) -> None:
    from bandit_worker.offline.simulation.demo.terminal import run_demo

    check_plot(plot)
    run_demo(seconds, plot, in_process, keep_running)


def visit(config: Path, rate: int) -> None:
    from bandit_worker.config import Config
    from bandit_worker.offline.simulation.demo.website import visit_broker

    with suppress(KeyboardInterrupt):
        visit_broker(Config.load(config), rate)


def kafka(port: int, data: Path | None) -> None:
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


def serve(config: Path) -> None:
    from bandit_worker.client.serve.server import serve as serve_decisions
    from bandit_worker.config import Config

    with suppress(KeyboardInterrupt):
        serve_decisions(Config.load(config))
