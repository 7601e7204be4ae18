"""The arms among which a policy shares out traffic."""

from dataclasses import dataclass
from functools import cached_property

from bandit_worker.columns.kernel import Ints
from bandit_worker.models.best_arm import Race, race
from bandit_worker.models.observations import Fit, Observations
from bandit_worker.models.posteriors import Posterior


@dataclass(frozen=True)
class Contest:
    observations: Observations
    fit: Fit
    arms: Ints
    """The contenders, as indexes into the observations and the fit."""

    @cached_property
    def posterior(self) -> Posterior:
        return self.fit.posterior.take(self.arms)

    @cached_property
    def race(self) -> Race:
        return race(self.posterior)
