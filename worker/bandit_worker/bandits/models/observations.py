"""What a model is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

from bandit_worker.bandits.models.posteriors import Posterior
from bandit_worker.columns.kernel import Bools, Floats, Ints
from bandit_worker.config.experiment import ExperimentConfig


class Findings(NamedTuple):
    """What an experiment can teach similar ones. Those of several are stacked along a first axis."""

    moments: Floats
    """Its exposure, its arms' mean, one impression's variance, and the unit of its arms' variation."""
    variations: Floats
    models: Floats
    """The likelihood of each variation between arms, and of each model of change. The highest is 1."""


class Usual(NamedTuple):
    """Among similar experiments."""

    mean: float
    deviation: float
    """Of an experiment's mean reward."""
    reward_variance: float
    """Of one impression's."""
    arm_deviation: float
    """Of the means of one experiment's arms."""
    variations: Floats
    models: Floats
    """The prior probabilities of what `Findings` has likelihoods for."""


@dataclass(frozen=True)
class Observations:
    """An experiment's history. The matrices are [epoch, arm], with the oldest epoch first."""

    settings: ExperimentConfig
    arms: list[str]
    served: Bools
    ages: Floats
    """[epoch] Seconds from its middle to now."""
    impressions: Floats
    exposure: Floats
    """Impressions, each counted as the share of its clicks that would have arrived by now."""
    reward: Floats
    squares: Floats
    """The sum over impressions of the square of each one's reward."""
    clicks: float
    """In all, for all arms."""
    prior_means: Floats
    prior_impressions: Floats
    """[arm] The strength of the config's prior, or 0 if the arm has none."""
    usual: Usual | None = None
    remaining: float | None = None
    """The impressions that are expected still to come. Only a template's experiments know these two."""

    def of_served_arms(self) -> Self:
        """The other arms' clicks are taken to be in proportion to their squared rewards."""
        served = self.served
        if served.all():
            return self
        squares = self.squares[:, served]
        return replace(
            self,
            arms=list(compress(self.arms, served)),
            served=served[served],
            impressions=self.impressions[:, served],
            exposure=self.exposure[:, served],
            reward=self.reward[:, served],
            squares=squares,
            clicks=self.clicks * float(squares.sum() / (self.squares.sum() or 1)),
            prior_means=self.prior_means[served],
            prior_impressions=self.prior_impressions[served],
        )


class Exploration(NamedTuple):
    """[arm] The posterior of the mean's square root, as narrow as it will be once pending clicks are in."""

    means: Floats
    deviations: Floats
    horizon_ratios: Floats
    """The traffic to come, or else that so far, over the posterior's effective sample size."""
    forced: Floats
    """The traffic that it takes to detect that the arm has overtaken the leader, on top of a total of 1."""


class Trajectories(NamedTuple):
    """Posterior draws of the arms' mean rewards over time, up to a constant that all share."""

    means: Floats
    """[period, arm, draw]"""
    weights: Floats
    """[draw] They sum to 1."""
    periods: Ints
    """[epoch] The period that it is in."""


@dataclass(frozen=True)
class Fit:
    posterior: Posterior
    """Of each arm's mean reward now."""
    contrasts: Posterior | None = None
    """The posterior without the variance that all arms share, if there is any. The verdict uses it."""
    exploration: Exploration | None = None
    draw_trajectories: Callable[[int], Trajectories] | None = None
    """Takes the number of draws. Only a model that allows for change has it."""
