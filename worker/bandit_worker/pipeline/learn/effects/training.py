"""The sample as it stands at one moment, made ready to be fitted."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects.fitting import Outcomes
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.pipeline.formats.evidence import Samples
from bandit_worker.pipeline.formats.snapshot import (
    EffectsState,
)
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.effects import sampling
from bandit_worker.pipeline.learn.effects.groups import Groups
from bandit_worker.pipeline.learn.effects.intake import discounts_at, priorities_of
from bandit_worker.pipeline.learn.effects.vocabulary import describe
from bandit_worker.pipeline.learn.epochs import widened

_CONTEXT_CATEGORIES, _ARM_CATEGORIES = 128, 2000
# Young epochs are narrow, so that their levels take up any error in the share of clicks that is due.
_FINEST_LEVEL = 16


class Training:
    def __init__(
        self,
        state: EffectsState,
        settings: ExperimentConfig,
        delays: DelayDistribution,
        caps: Callable[[Ints], Floats],
    ) -> None:
        """The state has been settled. `caps` gives those of the arms with these keys."""
        self.state, self.settings, self.delays = state, settings, delays
        self.rows = rows = state.sample.rows
        contexts, arms = np.split(state.sample.values, [len(settings.features)], axis=1)
        self.vocabulary = describe(settings.features, contexts, state.spellings, _CONTEXT_CATEGORIES)
        self.arm_vocabulary = describe(settings.arm_features, arms, state.spellings, _ARM_CATEGORIES)
        self.contexts, self.arm_values = self.vocabulary.indexed(contexts), self.arm_vocabulary.indexed(arms)
        self.known = Samples(state.arms.rows, self.arm_vocabulary.indexed(state.arms.values))

        times, shares, limits = rows["time"].copy(), np.ones(len(rows)), caps(rows["arm"])
        young = times[(first := times.searchsorted(delays.clock - delays.window)) :]
        shares[first:] = delays.between(young, young)
        weights = sampling.likelihood_weights(rows, priorities_of(state, settings, rows), state.cutoffs)
        weights *= self.discounts(times)
        rewards = rows["reward"].clip(-limits, limits)
        self._scale(rewards, weights * (shares > 0), shares)
        self.outcomes = self.outcomes_of(rewards, weights, shares)

    def discounts(self, times: Ints) -> Floats:
        return discounts_at(self.state, self.settings, times)

    def groups(self) -> Groups:
        rows, level = self.rows, _FINEST_LEVEL
        starts, which = np.unique(rows["time"] >> level << level, return_inverse=True)
        epochs = widened(starts, np.full(len(starts), level), self.state.now)[0][which]
        rate = np.count_nonzero(rows["reward"]) / max(len(rows), 1)
        return Groups(self.arm_vocabulary, self.arm_values, rows["arm"], epochs, rate)

    def outcomes_of(self, rewards: Floats, weights: Floats, shares: Floats) -> Outcomes:
        """A click that a backlog or a slow clock brought before its impression has any exposure must wait."""
        is_logistic = self.settings.is_logistic
        rewards = rewards.clip(0, 1) if is_logistic else rewards / self.unit
        weights = weights * (shares > 0) / self._noise
        return Outcomes(rewards, weights, shares, np.full(len(rewards), self.level), is_logistic)

    def recent_contexts(self, count: int) -> Floats:
        recency = sampling.priorities(sampling.newer_impressions(self.rows), np.ones(1))
        return self.contexts[sampling.evenly(self.rows, count, self.discounts(self.rows["time"]) * recency)]

    def _scale(self, rewards: Floats, weights: Floats, shares: Floats) -> None:
        """Sets the usual score, the reward that a score of 1 is, and a reward's variance in that unit."""
        exposure, total = float(weights @ shares), float(weights @ rewards)
        if self.settings.is_logistic:
            self.level = float(special.logit((total + 0.5) / (max(exposure, total) + 1)))
            self.unit = self._noise = 1.0
            return
        mean, square = total / max(exposure, 1), float(weights @ rewards**2) / max(exposure, 1)
        deviation = float(np.sqrt(max(square - mean**2, square / (1 + exposure)))) or 1.0
        self.unit = min(max(abs(mean), deviation / 10), deviation)
        self.level, self._noise = mean / self.unit, (deviation / self.unit) ** 2
