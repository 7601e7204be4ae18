"""The selector, as the endpoints use it: a decision is sent and counted, and never blocks the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Tag

from bandit_worker.client.selector import Selector
from bandit_worker.config import Config
from bandit_worker.config.templates import table_of
from bandit_worker.messages.events import Feature, Impression, Name

_Result = TypeVar("_Result")
_STORE_THREADS = 16
_UNLISTED = "(other)"

_Arm = TypeVar("_Arm")
Eligible = Annotated[
    Annotated[list[_Arm], Tag("[list]")] | Annotated[dict[Name, dict[Name, Feature] | None], Tag("[object]")],
    # So that an error speaks only of the form that was sent.
    Discriminator(lambda value: "[object]" if isinstance(value, dict) else "[list]"),
]


class MayKeep(BaseModel):
    """The part of a request that is for a caller who stores each unit's arm."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    keep: Name | Literal[""] | None = None
    """If you store each unit's arm yourself: that arm, or null or "" while it has none."""

    @property
    def keep_option(self) -> dict[str, Any]:
        """To the selector, a `keep` of None is not the same as none."""
        return {"keep": self.keep} if "keep" in self.model_fields_set else {}


class Decisions:
    def __init__(self, config: Config, selector: Selector) -> None:
        self.config, self.selector = config, selector
        self.counts = Counter(dict.fromkeys(config.experiments, 0))
        """By the config's tables, so that no request can add a series."""
        may_block = selector.assignments and selector.assignments.is_remote
        self._threads = ThreadPoolExecutor(_STORE_THREADS, "bandit-assignments") if may_block else None

    async def run(self, select: Callable[[], _Result], unit: object) -> _Result:
        """Only a unit is looked up in the assignment store. A thread would double the cost of the others."""
        if self._threads and unit is not None:
            return await asyncio.get_running_loop().run_in_executor(self._threads, select)
        return select()

    def record(self, experiment: str, impressions: list[Impression], send: bool, seen: bool = True) -> None:
        # The caller gets its answer even when the queue is full. The metrics show what was dropped.
        if send:
            self.selector.send(impressions, seen)
        self.counts[table_of(experiment, self.config.experiments) or _UNLISTED] += 1
