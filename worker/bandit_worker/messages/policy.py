"""The policy that the worker publishes."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from bandit_worker.messages.action import Action
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.messages.model import ContextModel
from bandit_worker.messages.versioned import Model, Versioned

# As the alert BanditCrossovers has them. A few are usual, as when the store of assignments is briefly away.
_ALARMING_CROSSOVERS, _ALARMING_CROSSOVER_RATIO = 20, 0.05


class BetaPosterior(Model):
    """A click rate."""

    family: Literal["beta"] = "beta"
    alpha: float
    beta: float


class GammaPosterior(Model):
    """A mean count."""

    family: Literal["gamma"] = "gamma"
    shape: float
    rate: float


class StudentPosterior(Model):
    """A mean amount: `location` plus `scale` times Student's t."""

    family: Literal["student-t"] = "student-t"
    location: float
    scale: float
    degrees_of_freedom: float


ArmStatus = Literal["serving", "new", "disabled", "unlisted", "retired", "stopped"]
WITHDRAWN: tuple[ArmStatus, ...] = ("disabled", "stopped", "unlisted")
"""By the config or a guardrail, which outranks an operator's hold and a unit's assignment."""


class MetricTotals(Model):
    """What an arm has been credited with since the metric was first watched."""

    clicks: int
    reward: float


class ArmPolicy(Model):
    arm: str
    weight: float
    """The probability with which to show this arm. 0 if it must not be served."""
    status: ArmStatus = Field(default_factory=lambda arm: "serving" if arm.get("weight") else "unlisted")
    """Why its weight is what it is. Only a `serving` arm has any."""
    reason: str | None = None
    """For a `stopped` arm, the guardrail that it broke."""
    impressions: int
    """Accepted so far."""
    clicks: int
    """Accepted so far."""
    reward: float
    """Accepted so far. A Bernoulli success counts 1."""
    metrics: dict[str, MetricTotals] = Field(default_factory=dict)
    """For each watched metric."""
    crossovers: int = 0
    """Exposures to another arm, of this arm's units, within their windows."""
    discounted_impressions: int = 0
    """Those that taught nothing: of outlying units such as bots, or of units that came back to a kept arm."""
    discounted_reward: float = 0.0
    """The part of `reward` that taught nothing: theirs, and what was over the cap."""
    mean: float
    """The posterior mean of the reward for one impression."""
    interval: tuple[float, float]
    """The central 95% of the posterior, corrected for skewed amounts and for delays not yet seen."""
    p_best: float
    """The posterior probability of being the best arm that may be served: with context, for one visitor."""
    traffic_share: float = 0.0
    """This arm's share of recent impressions, as observed."""
    score: float | None = None
    """What a deterministic policy ranks the arms by. The others rank by draws from the posteriors."""
    posterior: Annotated[BetaPosterior | GammaPosterior | StudentPosterior, Field(discriminator="family")]


class Verdict(Model):
    leader: str
    """The served arm with the highest posterior mean."""
    expected_loss: float
    """What showing only the leader is expected to lose against the best arm, for each impression."""
    decided: bool
    """Whether that loss is within `tolerated_loss`. It does not say that the other arms are worse."""


class Lift(Model):
    """The policy's traffic against the uniform holdout, as reward for each impression."""

    policy_mean: float
    holdout_mean: float
    difference: float
    interval: tuple[float, float]
    """A 95% confidence interval of the difference."""
    holdout_impressions: int


class Comparison(Model):
    """One arm against the control. An experiment's intervals hold at 95% together, whenever they are read."""

    metric: str
    arm: str
    lift: float
    """Relative: 0.1 is 10% more than the control."""
    interval: tuple[float, float]
    significant: bool
    cap: float | None = None
    """Where both arms' counts or amounts were winsorised."""


class Guardrail(Model):
    """The bounds on a watched metric's lift, beyond which an arm is stopped."""

    min_lift: float | None = None
    max_lift: float | None = None


class Gain(Model):
    """What the traffic has earned over an even split among the live arms, by the model's estimates."""

    reward: float
    interval: tuple[float, float]
    """A 95% interval around `reward`."""
    relative: float | None = None
    """0.1 is 10% more than an even split. None unless that would surely have earned above 0."""
    relative_interval: tuple[float, float] | None = None


class Jump(Model):
    """A sudden rise in an arm's reward for each impression, far beyond any that the other arms share."""

    arm: str
    since: datetime
    """In event time."""
    before: float
    after: float


class FeatureUse(Model):
    """The impressions in which a contextual model could not use a feature, since that model started."""

    name: str
    absent: int
    """It was missing, or should have been a number and was not."""
    unknown: int
    """Its category is not listed."""
    unusable_share: float
    """Both, as a share of recent impressions."""


class SegmentRate(Model):
    arm: str
    mean: float
    """The reward that is expected for one impression in the segment, at the first position."""
    interval: tuple[float, float]
    """The central 95% of its posterior."""
    p_best: float
    """The posterior probability of being the best listed arm, for the segment as a whole."""


class Segment(Model):
    """Visitors among whom a contextual model favours the same arm."""

    when: list[str]
    """Conditions that all hold, such as "country = de" or "age < 35". None at all means everyone."""
    share: float
    """Of recent impressions."""
    rates: list[SegmentRate]
    """Of the best few arms, the winner first."""


class OtherArms(Model):
    """The totals of a catalogue's arms that the policy does not list."""

    arms: int
    impressions: int
    clicks: int
    reward: float


class TemplateSummary(Model):
    """What the experiments of a template have learned together, and this one starts from."""

    name: str
    experiments: int
    """The latest ones, that `mean` and `arm_deviation` come from."""
    mean: float
    """The usual reward for one impression."""
    arm_deviation: float
    """The usual standard deviation of the means of one experiment's arms."""
    lifetime_impressions: int | None = None
    """The median traffic in an experiment's life. None until enough have ended."""


class Policy(Versioned):
    """How to choose among an experiment's arms. Readers keep the highest version that they have seen."""

    experiment: str
    version: int
    """Grows with every publication. One version always means one set of weights."""
    published_at: datetime
    policy: str
    arms: list[ArmPolicy]
    state: Literal["learning", "frozen", "shipped", "archived"] = "learning"
    """When `shipped`, one arm has a weight of 1 and the others 0, and units leave their arms for it."""
    template_name: str | None = None
    """The table that it started from. Under that name itself is what its new experiments are served."""
    started_at: datetime | None = None
    """The time of its first impression. A name that is used again starts anew."""
    attribution: Literal["impression", "unit"] = "impression"
    """With `unit`, an arm's `impressions` are its units."""
    sticky: bool = True
    """Whether a selector keeps a unit on its first arm. In a unit experiment it then must."""
    goal: str = CLICK_METRIC
    rewards: dict[str, Literal["bernoulli", "poisson", "gaussian"]] = Field(default_factory=dict)
    """The kind of the goal and of each watched metric."""
    control: str | None = None
    comparisons: list[Comparison] = Field(default_factory=list)
    guardrails: dict[str, Guardrail] = Field(default_factory=dict)
    """For each watched metric that has one."""
    crossovers: int = 0
    """Of all arms."""
    has_data: bool = True
    """False until a served arm's reward has been learned from. Until then the estimates mean nothing."""
    estimated_regret: float = 0.0
    """The reward lost so far against the best live arm at each time: its posterior expectation."""
    regret_interval: tuple[float, float] | None = None
    """A 90% interval around `estimated_regret`."""
    gain: Gain | None = None
    verdict: Verdict | None = None
    jump: Jump | None = None
    """The surest of the last hour, in what was learned from."""
    holdout: float = 0.0
    """The uniform share that the weights include. docs/policies.md says how to mark its impressions."""
    lift: Lift | None = None
    uniform_share: float = 0.0
    """The share of decisions that is uniformly random: the floor, the holdout, epsilon or the warm-up."""
    new_arm_share: float | None = None
    """How much of an even share an eligible arm gets if it is new, retired or absent. None: leave it out."""
    visibility: list[float] = Field(default_factory=list)
    """How much each position multiplies the reward, from the first. Empty without positions."""
    model: ContextModel | None = None
    """For a contextual policy."""
    features: list[FeatureUse] = Field(default_factory=list)
    segments: list[Segment] = Field(default_factory=list)
    """For a contextual policy, the largest first. Together they hold every visitor."""
    effects: list[list[str]] = Field(default_factory=list)
    """The features, alone or together, that `contextual` has found to change which arm is best."""
    other_arms: OtherArms | None = None
    """Under `contextual`, `arms` has only the most shown of a large catalogue."""
    actions: list[Action] = Field(default_factory=list)
    """What operators have done, oldest first: the last 100."""
    excluded: list[tuple[datetime, datetime]] = Field(default_factory=list)
    """The spans whose impressions are in the totals, but in no estimate."""
    template: TemplateSummary | None = None
    """For an `adaptive` experiment of a template, once five of them have had some traffic."""
    discarded_events: int = 0
    """Accepted events that the model did not learn from, since they were read under other settings."""

    @property
    def impressions(self) -> int:
        others = self.other_arms.impressions if self.other_arms else 0
        return others + sum(arm.impressions for arm in self.arms)

    @property
    def has_results(self) -> bool:
        """Whether it is of an experiment, and not a template, and has had an arm to serve."""
        return self.experiment != self.template_name and any(arm.weight for arm in self.arms)

    @property
    def is_live(self) -> bool:
        return self.state != "archived" and self.has_results

    @property
    def watched(self) -> list[str]:
        return list(self.arms[0].metrics) if self.arms else []

    @property
    def stopped_arms(self) -> list[ArmPolicy]:
        return [arm for arm in self.arms if arm.status == "stopped"]

    @property
    def crossover_ratio(self) -> float | None:
        """Crossovers for each unit that should have stayed: those of an arm with no weight must leave it."""
        if self.attribution != "unit" or not self.sticky:
            return None
        served = [arm for arm in self.arms if arm.weight > 0]
        return sum(arm.crossovers for arm in served) / max(sum(arm.impressions for arm in served), 1)

    def warnings(self) -> list[str]:
        found = [
            f"{self.experiment!r} cannot use the feature {each.name!r} in {each.unusable_share:.0%} of "
            f"recent impressions. So far {each.absent:,} lacked it"
            + f", and {each.unknown:,} had a category that is not listed" * bool(each.unknown)
            + ". `bandit-worker check` shows what the events hold."
            for each in self.features
            if each.unusable_share > 0.5
        ]
        if stopped := self.stopped_arms:
            others = f" and {len(stopped) - 1:,} more arms" if len(stopped) > 1 else ""
            found.append(
                f"A guardrail has stopped {stopped[0].arm!r}{others} in {self.experiment!r}. To accept that, "
                "list the arm in `disabled`. To serve it again, loosen the guardrail."
            )
        if jump := self.jump:
            found.append(
                f"In {self.experiment!r}, the mean of {jump.arm!r} jumped from {jump.before:.3g} to "
                f"{jump.after:.3g} at {jump.since:%Y-%m-%d %H:%M} UTC, unlike the other arms'. Look for a "
                "bot, or for a fault in the logging. Bots are discounted if events have a unit_id."
            )
        ratio = self.crossover_ratio or 0
        if ratio > _ALARMING_CROSSOVER_RATIO and self.crossovers >= _ALARMING_CROSSOVERS:
            found.append(
                f"The units of {self.experiment!r} do not stay on their arms: there are {100 * ratio:,.0f} "
                "crossovers for each 100 units, which makes the arms look more alike than they are. Unless "
                "an arm was out of service for a while, check that every process that selects has the same "
                "`[assignments]`, and can reach it."
            )
        return found
