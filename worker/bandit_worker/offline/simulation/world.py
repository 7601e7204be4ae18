"""The environment of a simulation: the true means, traffic and delays, which no policy sees."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bandit_worker.bandits.diagnostics.true_regret import true_regret
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config.experiment import Kind, Reward

_DELAYS = 128


@dataclass(frozen=True)
class World:
    """Time passes in steps. A policy is published at the start of each, and its visitors come midway."""

    arms: list[str]
    times_s: Floats
    """[step + 1] Where the steps begin and end."""
    visitors: Ints
    """[step] In a unit experiment, the visits that open a window."""
    means: Floats
    """[step, arm] The mean reward of an impression, or NaN while the arm does not exist."""
    window_s: float
    median_delay_s: float
    delay_spread: float = 1.5
    """The standard deviation of the delay's logarithm."""
    reward: Reward = "bernoulli"
    deviation: float = 1.0
    """Of one impression's amount, for Gaussian rewards."""
    returning: Ints | None = None
    """[step] How many of the visitors have had a window before."""
    watched: dict[str, "World"] = field(default_factory=dict)
    """For each further metric, this world with that metric's rewards and delays."""

    @cached_property
    def delays_s(self) -> Floats:
        """Equally likely delays: the quantiles of a log-normal that is cut off at the window."""
        if not self.median_delay_s:
            return np.zeros(1)
        within = special.ndtr(np.log(self.window_s / self.median_delay_s) / self.delay_spread)
        levels = within * (np.arange(_DELAYS) + 0.5) / _DELAYS
        return np.asarray(self.median_delay_s * np.exp(self.delay_spread * special.ndtri(levels)))

    @cached_property
    def best_means(self) -> Floats:
        """[step]"""
        return np.asarray(np.nanmax(self.means, axis=1))

    @cached_property
    def gaps(self) -> Floats:
        """[step, arm] What an impression loses against the best arm, or 0 while the arm does not exist."""
        return true_regret(self.best_means[:, None], self.means)


class Catalogue(NamedTuple):
    features: dict[str, Kind]
    products: list[dict[str, Any]]
    """[arm] Their features."""
    offered: int
    """How many of the live ones a request may choose among."""


@dataclass(frozen=True, kw_only=True)
class ContextWorld(World):
    """Its visitors differ, so `means` says only which arms exist."""

    features: dict[str, Kind]
    contexts: list[dict[str, Any]]
    """[visitor] Each is as likely to come."""
    segments: Ints
    """[visitor]"""
    rates: Floats
    """[segment, arm] The mean reward of an impression."""
    catalogue: Catalogue | None = None

    def requests(self, rng: np.random.Generator, step: int, count: int) -> tuple[Ints, Ints]:
        """[request] Who comes, and [request, offer] the arms that they may be shown."""
        offers = np.tile(np.flatnonzero(~np.isnan(self.means[step])), (count, 1))
        if self.catalogue:
            offers = rng.permuted(offers, axis=1)[:, : self.catalogue.offered]
        return rng.integers(len(self.contexts), size=count), offers

    def eligible(self, offer: Ints) -> dict[str, dict[str, Any]] | None:
        catalogue = self.catalogue
        return {self.arms[arm]: catalogue.products[arm] for arm in offer.tolist()} if catalogue else None


def time_unit(span_s: float) -> tuple[str, int]:
    """The unit in which a span reads best, and its length in seconds."""
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    return next((unit for unit in units if span_s >= 2 * unit[1]), ("second", 1))
