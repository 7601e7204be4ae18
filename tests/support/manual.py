"""Finds the commands and programs in the manual, and runs them as a reader would type them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.deployment import COMMAND

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/**/*.md")]
_PROGRAMS = r"bandit-worker|make|python3?|pip|pytest|docker|docker-compose|kubectl|promtool|curl|kafka-\S+"
_COMMAND_IN_TEXT = rf"`((?:\w+=\S+ )*(?:(?:{_PROGRAMS})\s[^`]+|\.\w*/\S+))`"


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.DOTALL)


def commands_on(page):
    script = "".join(blocks(page, "sh|bash|shell")).replace("\\\n", "")
    session = "".join(blocks(page, "console")).replace("\\\n", "")
    found = [
        *script.splitlines(),
        *re.findall(r"^\$ (.*)", session, re.MULTILINE),
        *re.findall(_COMMAND_IN_TEXT, prose(page)),
    ]
    return list(filter(None, (" ".join(re.sub(r"(^|\s)#.*", "", each).split()) for each in found)))


def python_on(page):
    (program,) = blocks(page, "python")
    return program


def typed(command, *more):
    """The arguments that run a command of the manual. tests/test_docs.py looks for these calls.

    `more` is for keeping off a fixed port, saving time or asking for JSON.
    """
    first, *rest = shlex.split(command)
    if program := {"bandit-worker": COMMAND, "python": [sys.executable]}.get(first):
        return [*program, *rest, *map(str, more)]
    return ["sh", "-c", command]


def output_of(arguments, folder, **environment):
    done = subprocess.run(
        arguments, cwd=folder, capture_output=True, text=True, timeout=240, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
