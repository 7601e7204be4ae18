"""What an operator does to an experiment."""

import getpass
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args
from uuid import uuid4

from pydantic import Field, ValidationError

from bandit_worker.core.errors import ControlError
from bandit_worker.core.limits import MAX_NAME_LENGTH
from bandit_worker.messages.events import Name
from bandit_worker.messages.problems import describe_problems
from bandit_worker.messages.timestamps import Timestamp
from bandit_worker.messages.versioned import Model

ActionName = Literal["freeze", "resume", "rollback", "ship", "exclude", "reset", "archive"]
_OPTIONS = {"rollback": ("to",), "ship": ("arm",), "exclude": ("since", "until")}  # the first is required


class Action(Model):
    id: str
    action: ActionName
    time: datetime
    author: Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
    """As its sender gave it."""
    arm: Name | None = None
    to: Timestamp | None = None
    """Once it is done, the time of the weights that a rollback really took."""
    since: Timestamp | None = None
    until: Timestamp | None = None
    """Once it is done, the span that was really taken out."""
    outcome: str = ""
    """What it did, or why it was refused."""
    refused: bool = False

    @classmethod
    def of(cls, action: str, author: str | None = None, **options: Any) -> Self:
        """One that is asked for now. Raises `ControlError`."""
        if action not in get_args(ActionName):
            raise ControlError(
                f"There is no action {action!r}; choose from {', '.join(get_args(ActionName))}."
            )
        takes, given = _OPTIONS.get(action, ()), {key for key, each in options.items() if each is not None}
        if stray := sorted(given - set(takes)):
            raise ControlError(f"{action} does not take `{stray[0]}`; leave it out.")
        if takes and takes[0] not in given:
            raise ControlError(f"{action} needs `{takes[0]}`.")
        fields = {"id": uuid4().hex, "action": action, "time": datetime.now(UTC), "author": author or _user()}
        try:
            made = cls.model_validate(fields | options)
        except ValidationError as error:
            raise ControlError(f"{action}: {describe_problems(error)}") from None
        if made.since and made.since >= (made.until or made.time):
            raise ControlError("`since` must be before `until`, which is now if it is left out.")
        return made


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return "unknown"
