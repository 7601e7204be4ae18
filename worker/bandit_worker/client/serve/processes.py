"""Several processes that serve as one: they report to each other through their parent, and stop together.

One that dies is not replaced. The others finish, and the parent fails as a lone process would, so that
whatever restarts `serve` also sees the fault.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from bandit_worker.client.serve.monitoring import ProcessReport
from bandit_worker.core.errors import BanditError, ConfigError

logger = logging.getLogger(__name__)

_REPORT_WAIT_S = 2.0
_STOP_WAIT_S = 20.0  # for a process to answer its last requests, and deliver its queues
_POLL_S = 0.1


class _StopSignal:
    """It raises nothing, so a second signal cannot cut a delivery short. A fork inherits it."""

    def __init__(self) -> None:
        self.has_come = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, *_signal: object) -> None:
        self.has_come = True


class Siblings:
    """A child's view of the group."""

    def __init__(self, asking: Connection, answering: Connection, stop: _StopSignal) -> None:
        self._asking, self._answering, self._stop = asking, answering, stop
        self._parent, self._lock = os.getpid(), asyncio.Lock()

    @property
    def should_stop(self) -> bool:
        return self._stop.has_come or os.getppid() != self._parent

    def answer_with(self, report: Callable[[], ProcessReport]) -> None:
        """On the event loop, so that a process whose loop is stuck does not answer."""
        loop, line = asyncio.get_running_loop(), self._answering

        def answer() -> None:
            line.recv()
            line.send(report())

        loop.add_reader(line.fileno(), answer)

    async def gather(self) -> list[ProcessReport] | None:
        async with self._lock:
            return await asyncio.to_thread(self._ask)

    def _ask(self) -> list[ProcessReport] | None:
        self._asking.send(None)
        while not self._asking.poll(_POLL_S):
            if self.should_stop:
                return None
        reports: list[ProcessReport] | None = self._asking.recv()
        return reports


class _Child(NamedTuple):
    process: BaseProcess
    asking: Connection
    answering: Connection


def run_processes(works: Sequence[Callable[[Siblings], None]], on_started: Callable[[], None]) -> None:
    """Runs each in a fork, until a signal comes or one ends. Call it before any thread starts."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise ConfigError(
            "This system cannot fork, so serve.processes must be 1. Run several `serve` instead."
        )
    stop, children = _StopSignal(), []
    try:
        for work in works:
            (asking, its_asking), (answering, its_answering) = multiprocessing.Pipe(), multiprocessing.Pipe()
            siblings = Siblings(its_asking, its_answering, stop)
            process = multiprocessing.get_context("fork").Process(target=_run_child, args=(work, siblings))
            process.start()
            its_asking.close()
            its_answering.close()
            children.append(_Child(process, asking, answering))
        on_started()
        _relay_reports(children, stop)
        was_asked = stop.has_come
    finally:
        _stop_all([child.process for child in children])
    codes = {child.process.pid: child.process.exitcode or 0 for child in children}
    failures = [
        f"Process {pid} " + (f"was killed by {signal.Signals(-code).name}." if code < 0 else "failed.")
        for pid, code in codes.items()
        if code
    ]
    if failures or not was_asked:
        cause = " ".join(failures) or "A process was told to stop."
        raise BanditError(f"{cause} All have stopped; see the log above, and start `serve` again.")


def _run_child(work: Callable[[Siblings], None], siblings: Siblings) -> None:
    try:
        work(siblings)
    except BanditError as error:
        sys.exit(f"error: {error}")


def _relay_reports(children: list[_Child], stop: _StopSignal) -> None:
    askers, owing = [child.asking for child in children], set[Connection]()
    while not stop.has_come and all(child.process.is_alive() for child in children):
        ready = wait(askers, _POLL_S)
        with suppress(EOFError, ConnectionError):  # a child has just ended
            _read_reports(owing, 0)  # those that came too late
            if ready:
                reports = _gather(children, owing)
                for asker in (each for each in askers if each in ready):
                    asker.recv()
                    asker.send(reports)


def _gather(children: list[_Child], owing: set[Connection]) -> list[ProcessReport] | None:
    """A child that owes a report is not asked again, or its pipe would fill."""
    for line in {child.answering for child in children} - owing:
        line.send(None)
        owing.add(line)
    reports = _read_reports(owing, _REPORT_WAIT_S)
    for child in children:
        if child.answering in owing:
            logger.warning("Process %d does not answer.", child.process.pid)
    return None if owing else reports


def _read_reports(owing: set[Connection], wait_s: float) -> list[ProcessReport]:
    deadline, reports = time.monotonic() + wait_s, []
    while owing and (ready := wait(owing, max(deadline - time.monotonic(), 0))):
        for line in owing.intersection(ready):
            owing.remove(line)
            reports.append(line.recv())
    return reports


def _stop_all(processes: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _STOP_WAIT_S
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
