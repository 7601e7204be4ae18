"""`control`: checks an action, asks if it destroys something, and waits for it to take effect."""

import sys
from contextlib import suppress
from pathlib import Path

from bandit_worker.cli.text import printable, say
from bandit_worker.config import Config
from bandit_worker.config.durations import parse_time_or_age
from bandit_worker.core.errors import ControlError
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Clock
from bandit_worker.messages.action import Action
from bandit_worker.pipeline.learn.control import check
from bandit_worker.worker.control import RemoteControl

_WAIT_S = 15
_LOSSES = {
    "exclude": "takes that span out of what {!r} has learned, and the rest of any epoch that it touches",
    "reset": "forgets all that {!r} has learned",
    "archive": "ends {!r}: its model is dropped, and selectors stop serving it",
}


def run_control(
    config: Path,
    experiment: str,
    action: str,
    arm: str | None,
    author: str | None,
    yes: bool,
    **times: str | None,
) -> int:
    moments = {name: parse_time_or_age(f"--{name}", text) for name, text in times.items() if text}
    asked, settings = Action.of(action, author, arm=arm, **moments), Config.load(config)
    kafka = settings.kafka
    with KafkaStore(kafka) as store, KafkaWriter(kafka) as writer:
        remote = RemoteControl(kafka, store, experiment)
        if (policy := remote.policy()).state == "archived" and not settings.settings_of(experiment):
            raise ControlError(f"{experiment!r} has left the config. To start it again, add its table.")
        check(asked, policy)
        if action in _LOSSES and not yes:
            _confirm(f"This {_LOSSES[action].format(experiment)}. It cannot be undone.")
        done = remote.send(asked, writer, Clock(), _WAIT_S)
    if done is None:
        raise ControlError(
            f"The action is stored, but no worker has carried it out within {_WAIT_S} s. One will when it "
            "runs, and `bandit-worker status` then lists it."
        )
    if done.refused:
        raise ControlError(done.outcome)
    say(f"{experiment}: {done.outcome}")
    return 0


def _confirm(warning: str) -> None:
    if not sys.stdin.isatty():
        raise ControlError(f"{warning} Add --yes to go ahead.")
    with suppress(EOFError):
        if input(f"{printable(warning)} Go ahead? [y/N] ").strip().lower() in ("y", "yes"):
            return
    raise ControlError("Nothing was changed.")
