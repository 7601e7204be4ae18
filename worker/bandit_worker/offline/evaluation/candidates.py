"""What a candidate can be, and how it is named."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from bandit_worker.bandits.policies.loading import load_class
from bandit_worker.columns.kernel import Floats
from bandit_worker.config import Config
from bandit_worker.config.experiment import REGRESSION_KEYS, ExperimentConfig
from bandit_worker.config.policies import BUILT_IN_POLICIES, is_policy_name, policy_spec
from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import BanditError
from bandit_worker.core.feature_values import ARM_FEATURE
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.problems import describe_problems
from bandit_worker.messages.status import Status
from bandit_worker.offline.evaluation.features import commonest
from bandit_worker.offline.evaluation.log import BanditLog

_NO_CATEGORIES = ("none",)


@dataclass(frozen=True)
class PolicySettings:
    """A policy to be trained on the log. A frozen one learns only from the first rows."""

    settings: ExperimentConfig
    is_frozen: bool = False
    unlisted: tuple[str, ...] = ()
    """Features of a named regression whose categories are to come from the log."""

    def settings_for(self, log: BanditLog) -> ExperimentConfig:
        """With as many of the commonest categories as fit a model of the log's arms."""
        if not self.unlisted:
            return self.settings
        common = {name: commonest(log.contexts[name]) or _NO_CATEGORIES for name in self.unlisted}
        arms = len(self.settings.arms or log.arms)
        for most in range(max(map(len, common.values())), 0, -1):
            features = self.settings.features | {name: each[:most] for name, each in common.items()}
            if (settings := self.settings.model_copy(update={"features": features})).most_arms >= arms:
                break
        return settings

    @property
    def keeps_learning(self) -> bool:
        return not (self.is_frozen or self.settings.is_uniform)


@dataclass(frozen=True)
class FixedTable:
    """Each arm's probability at each position, or one for all positions."""

    propensities: Mapping[str, Sequence[float]]

    def table(self, log: BanditLog) -> Floats:
        """[position, arm]"""
        lengths = set(map(len, self.propensities.values()))
        if len(lengths) != 1 or not (lengths == {1} or min(lengths) >= log.positions):
            raise BanditError(f"The log has {log.positions} positions. Give a slate or a table one for each.")
        table = np.zeros((log.positions, len(log.arms)))
        for arm, propensities in self.propensities.items():
            table[:, log.columns[arm]] = propensities[: log.positions]
        if not ((table >= 0).all() and np.allclose(table.sum(axis=1), 1, atol=1e-4)):
            raise BanditError(
                "A table's probabilities must not be negative, and must sum to 1 at each position."
            )
        return table


Candidate = PolicySettings | FixedTable | Policy


def arms_of(candidate: Candidate) -> Sequence[str]:
    if isinstance(candidate, PolicySettings):
        return candidate.settings.arms or list(candidate.settings.pinned)
    if isinstance(candidate, FixedTable):
        return list(candidate.propensities)
    return [arm.arm for arm in candidate.arms if arm.weight > 0]


def features_of(candidate: Candidate) -> dict[str, bool]:
    """And whether each is a number. An arm's have their prefix."""
    if isinstance(candidate, PolicySettings):
        return {name: kind == "number" for name, kind in candidate.settings.model_features.items()}
    if not (isinstance(candidate, Policy) and (model := candidate.model)):
        return {}
    of_arms = {ARM_FEATURE + each.name: each.kind == "number" for each in model.arm_features}
    return {each.name: each.kind == "number" for each in model.features} | of_arms


def as_candidate(given: Any, config: Config, experiment: str) -> Candidate:
    """From a name as on the command line, a `Policy`, or a mapping from arms to their probabilities."""
    if isinstance(given, Policy):
        return given
    if isinstance(given, Mapping):
        return FixedTable({str(arm): np.atleast_1d(each).tolist() for arm, each in given.items()})
    if not isinstance(given, str):
        raise BanditError("A candidate is a name, a Policy, or a mapping from arms to their probabilities.")
    if given not in config.variants:
        kind, _, rest = given.partition(":")
        if rest and kind == "frozen":
            return replace(_trainable(rest, config, experiment), is_frozen=True)
        if rest and kind in ("arm", "slate"):
            arms = [rest] if kind == "arm" else [arm.strip() for arm in rest.split(",")]
            return FixedTable({arm: [float(arm == other) for other in arms] for arm in arms})
        if given.lower().endswith(".json"):
            return _saved(Path(given), experiment)
    return _trainable(given, config, experiment)


def _trainable(name: str, config: Config, experiment: str) -> PolicySettings:
    if name in config.variants:
        changes = config.variants[name].model_dump(exclude_unset=True)
    elif is_policy_name(name):
        changes = {"policy": name}
    else:
        raise BanditError(
            f"There is no policy or variant {name!r} (nor is it frozen:NAME, arm:ARM, slate:A,B,C, "
            f"FILE.json or MODULE:CLASS); {suggestion(name, [*BUILT_IN_POLICIES, *config.variants])}"
        )
    own = config.settings_for(experiment)
    spec = policy_spec(changes.get("policy", own.policy))
    table = own.model_dump(exclude=set(REGRESSION_KEYS if spec.discovers else ())) | changes
    unlisted = tuple(name for name, kind in table["features"].items() if spec.link and kind == "category")
    table["features"] |= dict.fromkeys(unlisted, _NO_CATEGORIES)
    try:
        settings = ExperimentConfig.model_validate(table)
    except ValidationError as error:
        raise BanditError(f"{name}: {describe_problems(error)}") from None
    if settings.policy not in BUILT_IN_POLICIES:
        load_class(settings.policy)  # fails now, and not after the log has been read
    return PolicySettings(settings, unlisted=unlisted)


def _saved(path: Path, experiment: str) -> Policy:
    try:
        saved: Policy | Status = TypeAdapter(Policy | Status).validate_json(path.read_text("utf-8-sig"))
    except (ValidationError, UnicodeDecodeError):
        raise BanditError(
            f"{path} is not a policy in UTF-8 JSON. Save a message of the policies topic, or what "
            "`status --json` or `replay --json` prints."
        ) from None
    if isinstance(saved, Policy):
        return saved
    for policy in saved.policies:
        if policy.experiment == experiment:
            return policy
    raise BanditError(f"{path} has no policy for {experiment!r}.")
