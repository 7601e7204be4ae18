"""What goes into the drafting of a config, and what comes out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bandit_worker.core.errors import BanditError


class UndecidedError(BanditError):
    """There is not even a guess. The message names the option that settles it."""


@dataclass(frozen=True)
class Hints:
    """What the user has settled. Each is the option of its name."""

    impressions_where: str | None = None
    clicks_where: str | None = None
    each: str | None = None
    id: tuple[str, ...] = ()
    id_in_clicks: tuple[str, ...] = ()
    arm: str | None = None
    time_format: str | None = None
    experiment: str | None = None


class Answer(NamedTuple):
    label: str
    hints: dict[str, Any]


class Doubt(NamedTuple):
    question: str
    answers: list[Answer]
    """The first is the guess."""


class Setting(NamedTuple):
    key: str
    value: str | int | list[str]
    comment: str = ""
    doubt: Doubt | None = None


@dataclass
class Draft:
    impression: list[Setting]
    click: list[Setting]
    experiments: list[str]
    experiment: list[Setting] = field(default_factory=list)
    """Of each of them."""

    @property
    def is_by_unit(self) -> bool:
        return any(each.key == "attribution" for each in self.experiment)

    @property
    def doubts(self) -> list[Doubt]:
        return [each.doubt for each in (*self.impression, *self.click) if each.doubt]
