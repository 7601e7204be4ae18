"""What `evaluate` returns. Every value is a reward for one impression, or one unit."""

from typing import Literal

from pydantic import Field

from bandit_worker.messages.status import EventCounts
from bandit_worker.messages.versioned import Model, Versioned

Verdict = Literal["better", "worse", "cannot tell"]


class ValueEstimate(Model):
    value: float | None
    """None if no row supports one."""
    interval: tuple[float, float] | None = None
    """A 95% confidence interval, where one is valid."""
    method: Literal["bootstrap", "gamma"] | None = None
    relative_error: float | None = None
    """Against the true value, if one was given."""


class TimeSeries(Model):
    """One value for each period of `Evaluation.times`. None before a frozen candidate's first row."""

    shares: dict[str, list[float | None]]
    """The share of traffic of the most shown arms."""
    regret: list[float | None]
    """Lost so far against the arms that the reward model thinks best. Until a frozen candidate's first row,
    by the logged policy."""


class MetricEffect(Model):
    """What a candidate would have done to a watched metric."""

    snipw: ValueEstimate
    logged: ValueEstimate
    difference: ValueEstimate
    verdict: Literal["higher", "lower", "cannot tell"]


class CandidateResult(Model):
    name: str
    rows: int
    """That it was evaluated on."""
    estimates: dict[str, ValueEstimate]
    logged: ValueEstimate
    """Its baseline: what the logged policy earned on those rows. A frozen candidate's are the later ones."""
    difference: ValueEstimate
    """SNIPW less `logged`. The verdict follows from its interval."""
    verdict: Verdict
    watched: dict[str, MetricEffect] = Field(default_factory=dict)
    effective_sample_size: float
    largest_weight: float
    mean_weight: float
    """Near 1 if the log covers the candidate and its propensities are right."""
    untried_arms: list[str]
    learned_from: int
    truth: float | None
    warnings: list[str]
    course: TimeSeries


class ModelFit(Model):
    """How well the reward model predicts rows that it did not see. Lower is better."""

    metric: Literal["log loss", "squared error"]
    loss: float
    constant_loss: float


class Evaluation(Versioned):
    experiment: str
    attribution: Literal["impression", "unit"] = "impression"
    """What a row is: an impression, or a unit's first exposure with all that its window earned."""
    rows: int
    clicks: int
    """Rows with a reward."""
    logged: ValueEstimate
    """On the whole log."""
    candidates: list[CandidateResult]
    verdict: str
    warnings: list[str]
    reward_model: ModelFit
    times: list[str]
    """Where each period of the log ends: a time, or a row number if it has none."""
    logged_course: TimeSeries
    events: EventCounts | None = None
    """What became of a recording's records."""
