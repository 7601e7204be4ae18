"""One run of one policy with its true regret, and summary statistics over many."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.diagnostics.true_regret import true_regret
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.versioned import Model
from bandit_worker.offline.simulation.comparisons import (
    ComparisonReport,
    Milestones,
    StopReport,
    comparison_reports,
    reached_by,
    stop_reports,
)
from bandit_worker.offline.simulation.loop import Step
from bandit_worker.offline.simulation.world import World


class FirstVerdict(NamedTuple):
    """The first moment at which the verdict was `decided`."""

    after_s: float
    loss: float
    """What its leader truly loses against the best arm at that moment, as a share of the best arm's mean."""


class Truth(NamedTuple):
    """[step] Sums over the visitors, of expected rewards."""

    best_reward: Floats
    regret: Floats
    even_split_regret: Floats
    on_best: Floats
    """How many were shown their best arm."""


class Trial(NamedTuple):
    world: World
    shown: Ints
    """[step, arm]"""
    decision: FirstVerdict | None
    milestones: Milestones
    by_visitor: Truth | None = None
    """Where the best arm depends on the visitor, so that `shown` does not tell what was lost."""

    def truth(self) -> Truth:
        world, shown = self.world, self.shown
        return self.by_visitor or Truth(
            world.visitors * world.best_means,
            (shown * world.gaps).sum(axis=1),
            true_regret(world.best_means, np.nanmean(world.means, axis=1), world.visitors),
            (shown * (world.gaps == 0)).sum(axis=1),
        )

    def regret(self) -> Floats:
        """[step] The expected reward lost so far against always showing the best arm."""
        return self.truth().regret.cumsum()

    def regret_of_even_split(self) -> Floats:
        return self.truth().even_split_regret.cumsum()


def record_trial(world: World, steps: Iterable[Step], on_step: Callable[[], None] = lambda: None) -> Trial:
    shown, decision = np.zeros(world.means.shape, np.int64), None
    milestones = Milestones()
    for number, step in enumerate(steps):
        shown[number], verdict = step.shown, step.policy.verdict
        if decision is None and verdict and verdict.decided:
            gap, best = world.gaps[number, world.arms.index(verdict.leader)], world.best_means[number]
            decision = FirstVerdict(float(world.times_s[number + 1]), float(gap / max(abs(best), 1e-300)))
        milestones.note(step.policy, float(world.times_s[number + 1]))
        on_step()
    return Trial(world, shown, decision, milestones)


class PolicyReport(Model):
    policy: str
    regret: float
    """The mean over the runs of the reward lost against always showing the best arm."""
    regret_error: float | None
    """Its standard error. None for a single run."""
    saved: float
    """The regret of an even split, less this policy's."""
    best_arm_share: float
    """The share of all visitors who were shown the best arm."""
    decided_runs: int
    wrong_runs: int
    """Those whose first `decided` named a leader that truly loses more than `tolerated_loss`."""
    median_decided_s: float | None
    """By when half of the runs were decided. None if fewer were."""
    slow_decided_s: float | None
    """By when nine in ten were."""
    comparisons: list[ComparisonReport]
    """Empty unless the experiment is by unit, names a control or watches a metric."""
    stops: list[StopReport]
    """Empty without a guardrail."""


class SimulationReport(Model):
    runs: int
    duration_s: float
    visitors: int
    """In one run."""
    best_reward: float
    """What always showing the best arm would earn."""
    even_split_regret: float
    policies: list[PolicyReport]


def summarise(trials: Mapping[str, Sequence[Trial]], settings: ExperimentConfig) -> SimulationReport:
    """Every policy must have met the same worlds."""
    runs = next(iter(trials.values()))
    worlds = [trial.world for trial in runs]
    even_split = float(np.mean([trial.regret_of_even_split()[-1] for trial in runs]))
    return SimulationReport(
        runs=len(runs),
        duration_s=worlds[0].times_s[-1],
        visitors=round(np.mean([world.visitors.sum() for world in worlds])),
        best_reward=float(np.mean([trial.truth().best_reward.sum() for trial in runs])),
        even_split_regret=even_split,
        policies=[_summarise_policy(*each, even_split, settings) for each in trials.items()],
    )


def _summarise_policy(
    policy: str, trials: Sequence[Trial], even_split: float, settings: ExperimentConfig
) -> PolicyReport:
    regrets = np.array([trial.regret()[-1] for trial in trials])
    shares = [trial.truth().on_best.sum() / max(trial.shown.sum(), 1) for trial in trials]
    decisions = [trial.decision for trial in trials if trial.decision]
    decided_s, milestones = [each.after_s for each in decisions], [trial.milestones for trial in trials]
    world, control = trials[0].world, settings.control_arm if settings.wants_comparisons else None
    has_guardrail = any(settings.watch[metric].is_guardrail for metric in world.watched)
    return PolicyReport(
        policy=policy,
        regret=regrets.mean(),
        regret_error=regrets.std(ddof=1) / len(trials) ** 0.5 if len(trials) > 1 else None,
        saved=even_split - regrets.mean(),
        best_arm_share=float(np.mean(shares)),
        decided_runs=len(decisions),
        wrong_runs=sum(decision.loss > settings.tolerated_loss for decision in decisions),
        median_decided_s=reached_by(decided_s, len(trials), 0.5),
        slow_decided_s=reached_by(decided_s, len(trials), 0.9),
        comparisons=list(comparison_reports(world, settings.goal, control, milestones)) if control else [],
        stops=list(stop_reports((arm for arm in world.arms if has_guardrail and arm != control), milestones)),
    )
