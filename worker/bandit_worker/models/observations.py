"""What a model is given, and what it returns."""

from dataclasses import dataclass

from bandit_worker.columns.kernel import Bools, Floats
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.models.posteriors import Posterior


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
    """[arm] What the config's prior is worth, or 0 if the arm has none."""


@dataclass(frozen=True)
class Fit:
    posterior: Posterior
    """Of each arm's mean reward now."""
    past_means: Floats
    """[epoch, arm], or [1, arm] if the model holds them constant."""
