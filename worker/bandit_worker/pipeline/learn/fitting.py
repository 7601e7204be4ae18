"""Makes the learner's experiments into policies, so that one whose model fails hurts no other."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import TypeVar

from msgspec.structs import replace

from bandit_worker.bandits.models.observations import Observations
from bandit_worker.bandits.policies.loading import BUILT_IN_CLASSES, load_policies
from bandit_worker.config import Config
from bandit_worker.config.templates import is_template
from bandit_worker.core.errors import PolicyError
from bandit_worker.core.units import NEVER
from bandit_worker.messages.policy import Policy
from bandit_worker.pipeline.learn import past_weights
from bandit_worker.pipeline.learn.assessment import Assessment
from bandit_worker.pipeline.learn.clocks import EventClocks
from bandit_worker.pipeline.learn.endings import policy_without_arms
from bandit_worker.pipeline.learn.experiment import Experiment
from bandit_worker.pipeline.learn.experiments import LiveExperiments
from bandit_worker.pipeline.learn.holding import steered
from bandit_worker.pipeline.learn.siblings import Siblings

_Result = TypeVar("_Result")
Publishable = tuple[Policy, Assessment | None]
"""A policy that is only held has no assessment."""


class Fitter:
    def __init__(self, experiments: LiveExperiments, clocks: EventClocks, siblings: Siblings) -> None:
        self._experiments, self._clocks, self._siblings = experiments, clocks, siblings
        self._failures, self._policies = experiments.failures, BUILT_IN_CLASSES

    def allow_policies_of(self, config: Config) -> bool:
        """Import those of the process's own config, and return whether they are others than before.

        Settings in the log can only choose among them.
        """
        before, self._policies = self._policies, load_policies(config)
        return self._policies != before

    def publication(self, name: str, version: int, published_at: datetime) -> Publishable | None:
        """With what operators have done. Its weights are remembered, for a rollback."""
        if (experiment := self._experiments.get(name)) is None or experiment.settings is None:
            return None
        found = self.with_actions(experiment, name, version, published_at)
        if found and not experiment.is_archived and self._clocks.now > NEVER:
            past_weights.remember(experiment.state.past, found[0], self._clocks.now)
        return found

    def starting_policy(self, name: str, version: int, published_at: datetime) -> Policy | None:
        """What a template gives its new experiments, or what an experiment with no arm yet is served."""
        if (settings := self._experiments.settings_of(name)) is None:
            return None
        if (experiment := self._experiments.get(name)) is None:
            if not is_template(name):
                return None
            experiment = Experiment()
            experiment.state.template = name
            experiment.configure(settings, self._clocks.now)
        if found := self.with_actions(experiment, name, version, published_at):
            return found[0]
        policy = policy_without_arms(name, experiment, version, published_at)
        return steered(policy, experiment.state.steering)

    def with_actions(
        self, experiment: Experiment, name: str, version: int, published_at: datetime
    ) -> Publishable | None:
        steering = experiment.state.steering
        held = steering.held if steering else None
        with suppress(Exception) if held else nullcontext():  # a hold needs no model
            if assessment := self.assess(name, experiment):
                return steered(assessment.policy(name, version, published_at), steering), assessment
        if not (steering and held):
            return None
        policy = steered(Policy.model_validate_json(held), replace(steering, held=None))
        return policy.model_copy(update={"version": version, "published_at": published_at}), None

    def assessment(self, name: str) -> Assessment | None:
        """As of the last tick. None if the experiment is not configured or has no arm to serve."""
        return self.assess(name, self._experiments.get(name))

    def assess(self, name: str, experiment: Experiment | None, now: int | None = None) -> Assessment | None:
        if (
            experiment is None
            or experiment.settings is None
            or experiment.is_archived
            or not experiment.served.any()
        ):
            return None
        settings = experiment.settings
        if not settings.is_contextual and settings.policy not in self._policies:
            raise PolicyError(
                f"This worker's config does not name the policy {settings.policy!r}, so it is not imported. "
                "Give all workers the same file."
            )
        policy = None if settings.is_contextual else self._policies[settings.policy]()
        lesson = self._siblings.lesson(name, experiment)
        return Assessment(experiment, policy, now or self._clocks.now, self._clocks.of, lesson)

    def in_isolation(self, name: str, work: Callable[[], _Result]) -> _Result | None:
        """An error in one experiment's model becomes a trouble, until it has a result again."""
        try:
            result = work()
        except Exception as error:
            cause = f"{' '.join(str(error).split()):.400}"
            if not isinstance(error, PolicyError):
                cause = f"Choose another policy for it, and report this: {type(error).__name__}: {cause}"
            self._failures[name] = (
                f"The model of {name!r} failed, so its last policy stays while its counts go on. {cause}"
            )
            return None
        if result is not None:
            self._failures.pop(name, None)
        return result

    def has_failed(self, name: str) -> bool:
        return name in self._failures

    def observations(self, name: str) -> Observations | None:
        return assessment.observations if (assessment := self.assessment(name)) else None
