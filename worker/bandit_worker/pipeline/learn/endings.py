"""What is published of an experiment before it has an arm to serve, and what is kept once it has ended."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from datetime import datetime

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.policy import ArmPolicy, BetaPosterior, Policy
from bandit_worker.pipeline.learn import lifecycle
from bandit_worker.pipeline.learn.experiment import Experiment


def policy_without_arms(name: str, experiment: Experiment, version: int, published_at: datetime) -> Policy:
    """Under it, a selector splits traffic evenly among the eligible arms that are not disabled."""
    settings = experiment.settings
    assert settings
    unused = {"weight": 0, "impressions": 0, "clicks": 0, "reward": 0, "mean": 0, "p_best": 0}
    disabled = {"status": "disabled", "interval": (0, 0), "posterior": BetaPosterior(alpha=1, beta=1)}
    return Policy(
        experiment=name,
        version=version,
        published_at=published_at,
        policy=settings.policy,
        arms=[ArmPolicy.model_validate({"arm": arm, **unused, **disabled}) for arm in settings.disabled],
        template_name=experiment.state.template,
        attribution=settings.attribution,
        sticky=settings.sticky,
        goal=settings.goal,
        rewards=settings.rewards,
        has_data=False,
        holdout=settings.holdout,
        uniform_share=1,
        new_arm_share=lifecycle.new_arm_share(0, settings, ()),
    )


class Endings:
    """Experiments that have ended. Their results are worked out when they are taken: thousands may wait."""

    def __init__(self, fit: Callable[[Experiment, str, datetime], Policy | None]) -> None:
        self._fit, self._waiting = fit, dict[str, list[Experiment | Policy]]()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, name: str, ended: Experiment | Policy) -> None:
        self._waiting.setdefault(name, []).append(ended)

    def withdraw(self, name: str, experiment: Experiment) -> None:
        """It is in the config again."""
        if left := [each for each in self._waiting.pop(name, ()) if each is not experiment]:
            self._waiting[name] = left

    def take(self, only: str | None, published_at: datetime, now: int) -> Iterator[Policy]:
        for name in list(self._waiting) if only is None else [only]:
            for ended in self._waiting.pop(name, ()):
                policy = ended if isinstance(ended, Policy) else None
                with suppress(Exception):  # a model that fails has no results
                    if isinstance(ended, Experiment):
                        policy = self._fit(_as_last_configured(ended, now), name, published_at)
                if policy:
                    yield policy.model_copy(update={"state": "archived"})


def _as_last_configured(experiment: Experiment, now: int) -> Experiment:
    if experiment.settings or not experiment.state.settings:
        return experiment
    restored = Experiment(deepcopy(experiment.state))
    restored.configure(ExperimentConfig.model_validate_json(experiment.state.settings), now)
    return restored
