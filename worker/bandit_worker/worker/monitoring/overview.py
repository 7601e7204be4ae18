"""What the status page shows, cut down to a size that a person can read."""

from collections.abc import Callable, Iterable

from pydantic import Field

from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Mismatch, Report
from bandit_worker.messages.status import EventCounts, Status, Tally
from bandit_worker.messages.versioned import Model
from bandit_worker.worker.monitoring.readings import (
    Reading,
    caveats,
    has_context,
    leading_arms,
    readings,
    totals,
)

MOST_EXPERIMENTS, MOST_ARMS, MOST_COMPARISONS = 10, 12, 12

Lookup = Callable[[str], tuple[Policy | None, Report | None]]


class ExperimentView(Model):
    name: str
    policy: Policy | None = None
    """With only the leading arms, and no comparisons or model."""
    report: Report | None = None
    mismatch: Mismatch | None = None
    """Only if it is alarming."""
    comparisons: list[Reading] = Field(default_factory=list)
    """The most telling ones."""
    more_comparisons: int = 0
    caveats: list[str] = Field(default_factory=list)
    """To the verdict."""
    has_context: bool = False
    arms: int = 0
    impressions: int = 0
    clicks: int = 0


class Overview(Model):
    experiments: list[ExperimentView]
    matching: int
    configured: int
    events: EventCounts
    warnings: list[str]


def overview_of(
    names: Iterable[str], find: str, look_up: Lookup, tally: Tally, problems: list[str]
) -> Overview:
    """The experiments whose names contain `find`. The shortest come first, so that any can be reached."""
    names = list(names)
    matching = [name for name in names if find.casefold() in name.casefold()]
    if find:
        matching.sort(key=len)
    found = {name: look_up(name) for name in matching[:MOST_EXPERIMENTS]}
    return Overview(
        experiments=[_view(name, *each) for name, each in found.items()],
        matching=len(matching),
        configured=len(names),
        events=tally.events,
        warnings=Status.of([policy for policy, _ in found.values() if policy], tally, problems).warnings,
    )


def _view(name: str, policy: Policy | None, report: Report | None) -> ExperimentView:
    if policy is None:
        return ExperimentView(name=name)
    shown, read = {arm.arm for arm in leading_arms(policy, MOST_ARMS)}, readings(policy)
    return ExperimentView(
        name=name,
        # In the policy's own order, so that rows do not jump about.
        policy=policy.model_copy(
            update={
                "arms": [arm for arm in policy.arms if arm.arm in shown],
                "comparisons": [],
                "model": None,
            }
        ),
        report=report,
        mismatch=report.mismatch if report and report.mismatch and report.mismatch.is_alarming else None,
        comparisons=read[:MOST_COMPARISONS],
        more_comparisons=max(len(read) - MOST_COMPARISONS, 0),
        caveats=caveats(policy, read),
        has_context=has_context(policy),
        **totals(policy).model_dump(exclude={"reward"}),
    )
