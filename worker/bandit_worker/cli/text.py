"""Results as text for a terminal."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from bandit_worker.messages.events import CLICK_METRIC


def printable(text: str) -> str:
    """Names come from events, and must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def make_console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 400)


def say(*lines: str, style: str | None = None) -> None:
    """Prints each line whole, however narrow the terminal."""
    make_console().print(*map(printable, lines), sep="\n", style=style, soft_wrap=True)


def print_table(header: Sequence[str], *rows: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column(header[0], overflow="fold")
    for name in header[1:]:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    make_console().print(table)


def reward_words(goal: str, is_counted: bool) -> str:
    """To follow an amount: "12 clicks", or "12 in purchase"."""
    if goal != CLICK_METRIC:
        return f"in {goal}"
    return "clicks" if is_counted else "in reward"
