"""What `status` and `replay` report."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from bandit_worker.messages.policy import Policy
from bandit_worker.messages.versioned import Model, Versioned


class ImpressionCounts(Model):
    """`read` is the sum of the others."""

    read: int = 0
    accepted: int = 0
    duplicate: int = 0
    late: int = 0
    invalid: int = 0
    waiting: int = 0
    skipped: int = 0


class ClickCounts(Model):
    """`read` is the sum of the others."""

    read: int = 0
    accepted: int = 0
    duplicate: int = 0
    late: int = 0
    orphan: int = 0
    invalid: int = 0
    waiting: int = 0
    skipped: int = 0


class EventCounts(Model):
    impressions: ImpressionCounts = ImpressionCounts()
    clicks: ClickCounts = ClickCounts()


class Trouble(Model):
    """One thing that is going wrong while the rest goes on."""

    kind: Literal["write-refused", "throttled", "model-failed", "stalled", "registry-unavailable"]
    subject: str
    """The topic or experiment that it is about."""
    text: str
    """The cause and the remedy."""


class Tally(Versioned):
    """The counts as of one policy version."""

    version: int = 0
    events: EventCounts = EventCounts()
    lost_offsets: int = 0
    """Input offsets that were deleted or skipped before they were read."""
    untracked_events: int = 0
    """Accepted events that are in no arm's totals, because there were too many arms or experiments."""
    archived_experiments: int = 0
    """How many times an experiment has ended: by silence, by an operator or by leaving the config."""
    troubles: list[Trouble] = Field(default_factory=list)
    """Of all workers."""

    def warnings(self) -> list[str]:
        found = []
        if self.lost_offsets:
            found.append(
                f"The counts are incomplete: {self.lost_offsets:,} input offsets were deleted or skipped "
                "before they were read. Keep the input topics for longer than the worker can be down."
            )
        if self.untracked_events:
            found.append(
                f"{self.untracked_events:,} accepted events are in no arm's totals, because there are too "
                "many arms or experiments. Check the names that producers send, or list the real `arms`."
            )
        return found


class Status(Model):
    """The current policies, and what became of every record."""

    policies: list[Policy]
    events: EventCounts
    warnings: list[str] = Field(default_factory=list)
    """Reasons not to trust the counts or the models."""

    @classmethod
    def of(cls, policies: list[Policy], tally: Tally, problems: Iterable[str] = ()) -> Self:
        warnings = [
            *problems,
            *(each.text for each in tally.troubles),
            *tally.warnings(),
            *(text for each in policies if each.state != "archived" for text in each.warnings()),
        ]
        return cls(policies=policies, events=tally.events, warnings=warnings)


def with_results(live: list[Policy], results: Iterable[Policy]) -> list[Policy]:
    """The last result of each run that has ended. One that left the config and came back has not."""
    runs = {(each.experiment, each.started_at): each for each in results}
    for each in live:
        runs.pop((each.experiment, each.started_at), None)
        runs.pop((each.experiment, None), None)
    return [*live, *runs.values()]
