"""The `check` command: the worker's checks, and that of the store which only selectors use."""

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from bandit_worker.cli.text import make_console, say
from bandit_worker.client.assignments.keeper import open_store
from bandit_worker.client.assignments.store import StoreError
from bandit_worker.config import Config
from bandit_worker.config.assignments import AssignmentsConfig
from bandit_worker.core.errors import ConfigError
from bandit_worker.worker.checkup.cluster import run_checks
from bandit_worker.worker.checkup.finding import Finding, format_names
from bandit_worker.worker.checkup.sample import Sample

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red", "": ""}
_SQLITE_HEADER = b"SQLite format 3\0"


def run_check(config: Path, sample: Sample | None = None) -> int:
    """Returns the exit status."""
    settings, console, problems = Config.load(config), make_console(), 0
    for finding in chain(run_checks(settings, sample), assignment_findings(settings)):
        console.print(f"{finding.level:<8}", style=_STYLES[finding.level], end="")
        say(finding.text)
        problems += finding.level == "problem"
    console.print(
        f"\nFix {problems} problem{'s' * (problems > 1)} before running." if problems else "\nReady to run."
    )
    return min(problems, 1)


def assignment_findings(config: Config) -> Iterator[Finding]:
    """None is a problem: the worker needs no store, and selectors may run on other machines."""
    if config.assignments:
        try:
            yield Finding("ok", _probe(config.assignments))
        except (StoreError, ConfigError, OSError) as error:
            yield Finding("note", f"A selector on this machine could not use [assignments]. {error}")
            yield Finding("", "Without its store, a selector does not keep units on their arms.")
    elif sticky := [name for name, each in config.experiments.items() if each.is_by_unit and each.sticky]:
        yield Finding(
            "note",
            f"The units of {format_names(sticky)} must keep their arms, and there is no [assignments]. "
            "Add it, unless your application keeps the arms itself.",
        )


def _probe(config: AssignmentsConfig) -> str:
    if not (file := config.sqlite_file):
        with closing(open_store(config)) as store:
            store.get("probe")
        return "The Redis of [assignments] answers."
    _inspect(file)  # opening it would create it
    return f"Assignments can be kept in {file}."


def _inspect(file: Path) -> None:
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise StoreError(f"{file.parent} is not a folder that may be written.")
    if file.exists():
        with file.open("r+b") as opened:
            if opened.read(len(_SQLITE_HEADER)) not in (_SQLITE_HEADER, b""):
                raise StoreError(f"{file} is not a SQLite file.")
