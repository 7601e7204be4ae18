"""`[experiments.NAME]`: what to learn, and how."""

import json
import zlib
from datetime import timedelta
from functools import cached_property
from math import inf
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, StringConstraints, model_validator

from bandit_worker.config.durations import Duration
from bandit_worker.config.policies import PolicyName, PolicySpec, policy_spec
from bandit_worker.config.section import Section, suggestion
from bandit_worker.core import limits
from bandit_worker.core.feature_values import ARM_FEATURE, as_category
from bandit_worker.messages.events import CLICK_METRIC, Name, as_name

Reward = Literal["bernoulli", "poisson", "gaussian"]
REWARD_RANGES = {"bernoulli": (0, 1), "poisson": (0, inf), "gaussian": (-inf, inf)}
"""Of an arm's mean."""
SUBJECT_KEYS = ("reward", "goal", "attribution")
"""They say what is learned, so nothing carries over a change to one. Snapshots hold them in this order."""
REGRESSION_KEYS = ("exploration", "ridge", "batch_size", "raw_features")
_subject_of = attrgetter(*SUBJECT_KEYS)
Share = Annotated[float, Field(ge=0, le=1)]
FeatureName = Annotated[str, StringConstraints(pattern=r'^[^"\\\x00-\x1f]{1,256}$')]


Kind = Literal["number", "category"] | tuple[str, ...]
"""A number, categories that are discovered, or those that are listed."""


def _feature_kind(kind: object) -> object:
    if kind in ("number", "category"):
        return kind
    if isinstance(kind, list | tuple) and all(isinstance(each, str | int) and each != "" for each in kind):
        categories = tuple(str(as_category(each)) for each in kind)
        if categories and len(set(categories)) == len(categories):
            return categories
    raise ValueError(
        'a feature is "number", "category", or a list of different categories such as ["kr", "jp"]'
    )


FeatureKind = Annotated[
    Kind,
    BeforeValidator(
        _feature_kind, json_schema_input_type=Literal["number", "category"] | list[str | int | bool]
    ),
]


def _cap(cap: object) -> object:
    if cap in ("auto", "none") or (type(cap) in (int, float) and 0 < cap <= limits.MAX_REWARD):  # type: ignore[operator]
        return cap
    raise ValueError('a cap is a number above 0, "auto" or "none"')


Cap = Annotated[Annotated[float, Field(gt=0)] | Literal["auto", "none"], BeforeValidator(_cap)]


class Prior(Section):
    """An arm's prior, before its first event."""

    mean: Annotated[float, Field(ge=-limits.MAX_REWARD, le=limits.MAX_REWARD)]
    """Its mean reward."""
    impressions: Annotated[float, Field(ge=1, le=1e15)]
    """The prior's strength, in impressions."""


class WatchedMetric(Section):
    """A further metric, which is measured and not optimised. With a bound on its lift it is a guardrail."""

    reward: Reward = "bernoulli"
    cap: Cap = "auto"
    min_lift: Annotated[float, Field(ge=-1, le=0)] | None = None
    """An arm is stopped once it is surely further below the control than this. -0.02 is 2% less."""
    max_lift: Annotated[float, Field(ge=0)] | None = None
    """An arm is stopped once it is surely further above the control than this. 0.1 is 10% more."""

    @property
    def is_guardrail(self) -> bool:
        return self.min_lift is not None or self.max_lift is not None


class ExperimentConfig(Section):
    arms: Annotated[tuple[Name, ...], Field(min_length=1, max_length=limits.MAX_ARMS)] | None = None
    """The arms to serve. Left out, they are discovered from events."""
    disabled: tuple[Name, ...] = ()
    """Arms that get weight 0. Their events still count."""
    pinned: dict[Name, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """Fixed weights. The policy shares out the rest among the other arms."""
    reward: Reward = "bernoulli"
    """What an impression earns: one click at most, a count, or an amount."""
    goal: Name = CLICK_METRIC
    """The metric that is the reward."""
    watch: Annotated[dict[Name, WatchedMetric], Field(max_length=limits.MAX_WATCHED_METRICS)] = Field(
        default_factory=dict
    )
    """Further metrics. A click of any other does not touch this experiment."""
    attribution: Literal["impression", "unit"] = "impression"
    """What a reward is credited to: its impression, or its unit's first exposure."""
    control: Name | None = None
    """The arm that the others are compared with. Left out, the first of `arms`."""
    sticky: bool = True
    """Whether a selector with assignments keeps a unit on its first arm. A unit experiment needs them."""
    cap: Cap = "auto"
    """The model winsorises each impression's count or amount at this, either way. The totals stay exact."""
    policy: PolicyName = "adaptive"
    """A built-in policy, or a class of your own as "module:Class"."""
    attribution_window: Duration = timedelta(minutes=10)
    """How long after an impression a click is credited to it."""
    exploration_floor: Share = 0.005
    """This share of decisions is uniformly random."""
    epsilon: Share = 0.1
    """The share of random decisions under epsilon-greedy."""
    warm_up: Duration = timedelta(0)
    """Traffic is split evenly for this long after the first impression, in event time."""
    holdout: Share = 0
    """This share of traffic is uniform and marked, so that the policy's lift can be measured."""
    priors: dict[Name, Prior] = Field(default_factory=dict)
    half_life: Duration | None = None
    """Evidence loses half its weight in this much event time. The totals stay exact."""
    retire_after: Duration = timedelta(days=7)
    """A discovered arm is no longer served after this long without an impression."""
    archive_after: Duration | None = None
    """An experiment of this template ends after this long without an impression. Left out, 7 days."""
    tolerated_loss: Share = 0.0005
    """Decided means that choosing the leader is expected to lose at most this share of its reward."""
    features: dict[FeatureName, FeatureKind] = Field(default_factory=dict)
    """What a contextual policy reads from the context: "number", "category", or a list of categories."""
    arm_features: dict[FeatureName, FeatureKind] = Field(default_factory=dict)
    """What `contextual` reads of the arms themselves, so that it shares what it learns among them."""
    exploration: Annotated[float, Field(ge=0, le=1000)] | None = None
    """For a contextual policy: how many standard deviations a bonus or a draw spans."""
    ridge: Annotated[float, Field(ge=1e-6, le=1e15)] | None = None
    """Pulls each arm's coefficients to 0. Left out, they are pulled to what the arms have in common."""
    batch_size: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """The impressions that are refitted together. Left out, it grows with the data."""
    raw_features: bool = False
    """Use the numbers as they are, with no scaling and no intercept. Needs `ridge`."""

    @property
    def spec(self) -> PolicySpec:
        return policy_spec(self.policy)

    @property
    def is_by_unit(self) -> bool:
        return self.attribution == "unit"

    @property
    def id_field(self) -> str:
        """What joins a reward to its impression."""
        return "unit_id" if self.is_by_unit else "impression_id"

    @property
    def subject(self) -> tuple[str, str, str]:
        return _subject_of(self)

    @property
    def rewards(self) -> dict[str, Reward]:
        """The kind of each metric, with the goal first."""
        return {self.goal: self.reward} | {name: each.reward for name, each in self.watch.items()}

    @property
    def control_arm(self) -> str | None:
        return self.control or (self.arms[0] if self.arms else None)

    @cached_property
    def typed_arms(self) -> dict[str, int | bool]:
        """The arms that the config writes as integers or booleans, by name. It is not stored or compared."""
        return {}

    @property
    def wants_comparisons(self) -> bool:
        """Whether they are the point of the experiment, so that the control is guaranteed traffic."""
        return bool(self.is_by_unit or self.control or self.watch)

    @property
    def is_compared(self) -> bool:
        return (
            self.control_arm is not None
            and (self.wants_comparisons or len(self.arms or ()) <= limits.MAX_ARMS_COMPARED_UNASKED)
            and (self.holdout > 0 or not self.is_contextual)
        )

    @property
    def is_logistic(self) -> bool:
        return self.spec.link == "logit" or (self.discovers and self.reward == "bernoulli")

    @property
    def is_uniform(self) -> bool:
        return self.spec.is_uniform

    @property
    def is_contextual(self) -> bool:
        return self.spec.is_contextual

    @property
    def discovers(self) -> bool:
        """Whether its model finds its own categories and interactions, unlike a named regression."""
        return self.spec.discovers

    @property
    def used_features(self) -> dict[str, Kind]:
        return self.features if self.is_contextual else {}

    @property
    def used_arm_features(self) -> dict[str, Kind]:
        return self.arm_features if self.discovers else {}

    @property
    def declared_features(self) -> dict[str, Kind]:
        """The context's and then the arm's, whether or not the policy reads them."""
        return self.features | {ARM_FEATURE + name: kind for name, kind in self.arm_features.items()}

    @property
    def model_features(self) -> dict[str, Kind]:
        """All that the model reads, in the order of a sample's values."""
        return self.declared_features if self.discovers else self.used_features

    @property
    def vector_size(self) -> int:
        widths = (1 if kind == "number" else len(kind) for kind in self.features.values())
        return (not self.raw_features) + sum(widths)

    @property
    def most_arms(self) -> int:
        size = self.vector_size
        if not self.is_contextual or self.discovers:
            return limits.MAX_ARMS
        return min(limits.MAX_MODEL_NUMBERS // (size * (size + 3) // 2), limits.MAX_ARMS)

    @property
    def features_key(self) -> int:
        """Tells contexts that were read for other features. 0 if none are wanted."""
        read = [self.features, self.arm_features] if self.discovers else self.features
        return 1 + zlib.crc32(json.dumps(read).encode()) if self.is_contextual else 0

    @property
    def model_key(self) -> int:
        """Tells what a contextual model's coefficients stand for."""
        return self.features_key and 4 * self.features_key + 2 * self.is_logistic + self.raw_features

    def arm_order(self, names: list[str]) -> list[int]:
        """As `arms` lists them, and the others by name: never in their order of arrival."""
        places = {name: place for place, name in enumerate(self.arms or ())}
        return sorted(range(len(names)), key=lambda at: (places.get(names[at], len(places)), names[at]))

    @model_validator(mode="wrap")
    @classmethod
    def _note_typed_arms(cls, table: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        settings = validate(table)
        if isinstance(table, dict) and isinstance(written := table.get("arms"), list | tuple):
            settings.typed_arms.update({as_name(arm): arm for arm in written if isinstance(arm, int)})
        return settings

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if not self.is_contextual:
            return self
        if self.is_logistic and self.reward != "bernoulli":
            raise ValueError(f"{self.policy} is for bernoulli rewards; use lin-ucb or lin-ts")
        if self.priors:
            raise ValueError("priors are for context-free policies; remove them")
        if self.discovers:
            return self._check_discovering()
        if discovered := [name for name, kind in self.features.items() if kind == "category"]:
            raise ValueError(
                f'{self.policy} needs the categories of {discovered[0]!r} listed; policy = "contextual" '
                "discovers them"
            )
        if self.raw_features and not (self.ridge and self.features):
            raise ValueError("raw_features needs ridge and features")
        if max(len(self.arms or self.pinned), 2) > self.most_arms:
            raise ValueError(
                f"a model with {self.vector_size} coefficients for each arm fits in one Kafka message for "
                f"at most {self.most_arms} arms; use fewer arms, features or categories"
            )
        return self

    def _check_discovering(self) -> Self:
        for key in REGRESSION_KEYS:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"{key} is for the named regressions, and contextual sets its own; remove it"
                )
        if len(self.features) + len(self.arm_features) > limits.MAX_FEATURES:
            raise ValueError(f"contextual takes at most {limits.MAX_FEATURES} features; declare fewer")
        return self

    @model_validator(mode="after")
    def _check_feature_names(self) -> Self:
        if taken := [name for name in self.features if name.startswith(ARM_FEATURE)]:
            raise ValueError(f"the feature {taken[0]!r} would be taken for one of the arm's; rename it")
        return self

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if not timedelta(0) < self.attribution_window <= timedelta(days=limits.MAX_WINDOW_DAYS):
            raise ValueError(f"attribution_window must be above 0 and at most {limits.MAX_WINDOW_DAYS}d")
        if timedelta(0) in (self.half_life, self.retire_after, self.archive_after):
            raise ValueError("half_life, retire_after and archive_after must be above 0")
        return self

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        if self.goal in self.watch:
            raise ValueError(
                f"{self.goal!r} is the goal, so it is compared already. To watch it as another kind of "
                "reward, read its topic again in [sources], under another metric"
            )
        if any(each.is_guardrail for each in self.watch.values()):
            if self.control_arm is None:
                raise ValueError("a guardrail is relative to the control; set control, or list the arms")
            if self.control_arm in self.disabled:
                raise ValueError("a guardrail is relative to the control, which is disabled; choose another")
            if self.is_contextual and not self.holdout:
                raise ValueError(
                    "a contextual policy shows each arm to other visitors, so a guardrail can compare them "
                    "only in the holdout; set holdout"
                )
        return self

    @model_validator(mode="after")
    def _check_arms(self) -> Self:
        listed = set(self.arms or ())
        if self.arms and len(listed) < len(self.arms):
            raise ValueError("arms names an arm twice; remove the repeat")
        named = {"disabled": self.disabled, "pinned": self.pinned, "priors": self.priors}
        for key, names in (named | {"control": (self.control,) if self.control else ()}).items():
            for name in names:
                if self.arms and name not in listed:
                    raise ValueError(
                        f"{key} names {name!r}, which is not in arms; {suggestion(name, list(self.arms))}"
                    )
        if listed and listed <= set(self.disabled):
            raise ValueError("every arm is disabled; leave one to serve")
        total = sum(weight for name, weight in self.pinned.items() if name not in self.disabled)
        if total > 1 + 1e-9:
            raise ValueError(f"the pinned weights sum to {total:g}; they can be 1 at most")
        least, most = REWARD_RANGES[self.reward]
        for name, prior in self.priors.items():
            if not least < prior.mean < most:
                raise ValueError(
                    f"the prior mean of {name!r} must be above {least} and below {most} for {self.reward} "
                    "rewards"
                )
        return self
