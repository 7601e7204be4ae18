"""Which experiments' policies are out of date, and in what order they are published."""

from collections import OrderedDict, deque

from bandit_worker.messages.status import Tally
from bandit_worker.pipeline.learn.learner import Outdated


class PublicationQueue:
    """It also holds each tick's counts back, until every policy includes them."""

    def __init__(self) -> None:
        self._waiting = OrderedDict[str, int]()  # with the offset since which, oldest first
        self._urgent = OrderedDict[str, None]()
        self._tallies = deque[tuple[int, Tally]]()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def has_urgent(self) -> bool:
        return bool(self._urgent)

    def add(self, offset: int, outdated: Outdated, tally: Tally) -> None:
        """Call at each tick. An experiment that is waiting already keeps its place, or gets a better one."""
        new = [name for name in set().union(*outdated) if name not in self._waiting]
        self._waiting.update(dict.fromkeys(sorted(new), offset))
        self._urgent.update(outdated.clicked | dict.fromkeys(outdated.changed))
        for name in sorted(outdated.changed, reverse=True):
            self._urgent.move_to_end(name, last=False)
        self._tallies.append((offset, tally))

    def take(self, only_urgent: bool) -> str | None:
        """The most urgent experiment, or else the one that has waited longest."""
        if (name := next(iter(self._urgent if only_urgent else self._waiting), None)) is not None:
            del self._waiting[name]
            self._urgent.pop(name, None)
        return name

    def take_tally(self) -> tuple[int, Tally] | None:
        """The newest that all policies include, with its offset. Publish those that were taken first."""
        oldest, tally = next(iter(self._waiting.values()), None), None
        while self._tallies and (oldest is None or self._tallies[0][0] < oldest):
            tally = self._tallies.popleft()
        return tally

    def forget_tallies(self) -> None:
        """For when another worker may have published later ones."""
        self._tallies.clear()
