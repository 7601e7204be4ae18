"""`[experiments.NAME]`: what to learn, and how."""

from datetime import timedelta
from math import inf
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bandit_worker.config.durations import Duration
from bandit_worker.config.section import Section, suggestion
from bandit_worker.limits import MAX_ARMS, MAX_REWARD, MAX_WINDOW_DAYS
from bandit_worker.messages.events import Name

Reward = Literal["bernoulli", "poisson", "gaussian"]
PolicyName = Literal["adaptive", "thompson", "epsilon-greedy", "ucb", "random"]
Share = Annotated[float, Field(ge=0, le=1)]


class Prior(Section):
    """What is believed of an arm before its first event."""

    mean: Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]
    """Its mean reward."""
    impressions: Annotated[float, Field(ge=1, le=1e15)]
    """How many impressions the belief is worth."""


class ExperimentConfig(Section):
    arms: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_ARMS)] | None = None
    """The arms to serve. Left out, they are discovered from events."""
    disabled: tuple[Name, ...] = ()
    """Arms that get weight 0. Their events still count."""
    pinned: dict[Name, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """Fixed weights. The policy shares out the rest among the other arms."""
    reward: Reward = "bernoulli"
    """What an impression earns: one click at most, a count, or an amount."""
    policy: PolicyName = "adaptive"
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
    tolerated_loss: Share = 0.002
    """Decided means that choosing the leader is expected to lose at most this share of its reward."""

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if not timedelta(0) < self.attribution_window <= timedelta(days=MAX_WINDOW_DAYS):
            raise ValueError(f"attribution_window must be above 0 and at most {MAX_WINDOW_DAYS}d")
        if timedelta(0) in (self.half_life, self.retire_after):
            raise ValueError("half_life and retire_after must be above 0")
        return self

    @model_validator(mode="after")
    def _check_arms(self) -> Self:
        listed = set(self.arms or ())
        if self.arms and len(listed) < len(self.arms):
            raise ValueError("arms names an arm twice; remove the repeat")
        for key, names in (("disabled", self.disabled), ("pinned", self.pinned), ("priors", self.priors)):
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
        least, most = {"bernoulli": (0, 1), "poisson": (0, inf), "gaussian": (-inf, inf)}[self.reward]
        for name, prior in self.priors.items():
            if not least < prior.mean < most:
                raise ValueError(
                    f"the prior mean of {name!r} must be above {least} and below {most} for {self.reward} "
                    "rewards"
                )
        return self
