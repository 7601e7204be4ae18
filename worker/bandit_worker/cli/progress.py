"""What long work shows on standard error: progress bars, and then the records that were invalid."""

import sys
import time
from contextlib import AbstractContextManager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TaskID

from bandit_worker.cli.text import printable
from bandit_worker.worker.checkup.rejections import Rejections

_QUIET_S = 1.0


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    def __init__(self) -> None:
        self._console, self._began_s = Console(stderr=True), time.monotonic()
        self._bars = Progress(
            console=self._console,
            transient=self._console.is_terminal,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._tasks: dict[str, TaskID] = {}
        self.rejections = Rejections()

    def __exit__(self, *_error: object) -> None:
        if self._tasks:
            self._bars.stop()
        for count, letter in self.rejections.commonest():
            place = f"line {letter.offset} of {letter.topic}"
            if not letter.topic.lower().startswith(("impressions.", "clicks.", "events.")):
                place = f"offset {letter.offset} of {letter.topic} (partition {letter.partition})"
            print(printable(f"{count:,} invalid, such as {place}: {letter.reason}"), file=sys.stderr)

    def progress(self, task: str, share: float) -> None:
        if time.monotonic() < self._began_s + _QUIET_S:
            return
        if task not in self._tasks:
            for earlier in self._tasks.values():
                self._bars.update(earlier, visible=False)
            self._tasks[task] = self._bars.add_task(escape(printable(task)), total=1)
            self._bars.start()
        self._bars.update(self._tasks[task], completed=share, visible=True)
