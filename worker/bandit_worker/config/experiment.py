"""`[experiments.NAME]`: what to learn, and how."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bandit_worker.config.durations import Duration
from bandit_worker.config.section import Section
from bandit_worker.limits import MAX_ARMS, MAX_WINDOW_DAYS
from bandit_worker.messages.events import Name

Reward = Literal["bernoulli", "poisson", "gaussian"]
PolicyName = Literal["thompson"]
Share = Annotated[float, Field(ge=0, le=1)]


class ExperimentConfig(Section):
    arms: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_ARMS)] | None = None
    """The arms to serve. Left out, they are discovered from events."""
    disabled: tuple[Name, ...] = ()
    """Arms that get weight 0. Their events still count."""
    reward: Reward = "bernoulli"
    """What an impression earns: one click at most, a count, or an amount."""
    policy: PolicyName = "thompson"
    attribution_window: Duration = timedelta(minutes=10)
    """How long after an impression a click is credited to it."""
    exploration_floor: Share = 0.005
    """This share of decisions is uniformly random."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not timedelta(0) < self.attribution_window <= timedelta(days=MAX_WINDOW_DAYS):
            raise ValueError(f"attribution_window must be above 0 and at most {MAX_WINDOW_DAYS}d")
        if self.arms and len(set(self.arms)) < len(self.arms):
            raise ValueError("arms names an arm twice; remove the repeat")
        return self
