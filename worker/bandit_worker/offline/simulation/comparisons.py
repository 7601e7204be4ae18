"""When each comparison with the control first became significant, and each arm was stopped."""

import math
from collections.abc import Iterable, Iterator, Sequence

from bandit_worker.messages.policy import Policy
from bandit_worker.messages.versioned import Model
from bandit_worker.offline.simulation.world import World


class Milestones:
    """Of one run."""

    def __init__(self) -> None:
        self.significant_s: dict[tuple[str, str], float] = {}
        """By metric and arm."""
        self.stopped_s: dict[str, float] = {}

    def note(self, policy: Policy, time_s: float) -> None:
        for each in policy.comparisons:
            if each.significant:
                self.significant_s.setdefault((each.metric, each.arm), time_s)
        for arm in policy.arms:
            if arm.status == "stopped":
                self.stopped_s.setdefault(arm.arm, time_s)


class ComparisonReport(Model):
    metric: str
    arm: str
    true_lift: float | None
    """Relative to the control. None if the control earns nothing."""
    significant_runs: int
    """Those in which it was significant at any publication."""
    median_significant_s: float | None
    """By when half of the runs had got there. None if fewer did."""
    slow_significant_s: float | None
    """By when nine in ten had."""


class StopReport(Model):
    arm: str
    stopped_runs: int
    """Those in which a guardrail stopped it."""
    median_stopped_s: float | None


def reached_by(times_s: Iterable[float], runs: int, share: float) -> float | None:
    """`times_s` has only the runs that got there."""
    ordered, needed = sorted(times_s), math.ceil(share * runs)
    return ordered[needed - 1] if needed <= len(ordered) else None


def comparison_reports(
    world: World, goal: str, control: str, runs: Sequence[Milestones]
) -> Iterator[ComparisonReport]:
    for metric, truth in ({goal: world} | world.watched).items():
        means = dict(zip(world.arms, truth.means[0].tolist(), strict=True))
        base = means.pop(control)
        for arm, mean in means.items():
            times_s = [run.significant_s[metric, arm] for run in runs if (metric, arm) in run.significant_s]
            yield ComparisonReport(
                metric=metric,
                arm=arm,
                true_lift=(mean - base) / abs(base) if base else None,
                significant_runs=len(times_s),
                median_significant_s=reached_by(times_s, len(runs), 0.5),
                slow_significant_s=reached_by(times_s, len(runs), 0.9),
            )


def stop_reports(arms: Iterable[str], runs: Sequence[Milestones]) -> Iterator[StopReport]:
    for arm in arms:
        times_s = [run.stopped_s[arm] for run in runs if arm in run.stopped_s]
        yield StopReport(
            arm=arm, stopped_runs=len(times_s), median_stopped_s=reached_by(times_s, len(runs), 0.5)
        )
