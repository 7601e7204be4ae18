"""Policies that choose for each context: `contextual`, and the named regressions.

An arm's score is m + α s z, from the mean and deviation of its posterior, with z = 1 for UCB and z ~ N(0, 1)
for Thompson sampling (Li et al. 2010; Agrawal and Goyal 2013). `contextual` does some of each.

The real choice is made from the published model. The weights are what that comes to over recent contexts.
"""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from bandit_worker.bandits.diagnostics.segments import find_segments
from bandit_worker.bandits.models.regression import RegressionPosterior, predict, square_roots
from bandit_worker.bandits.policies.protocol import BasePolicy, CandidateArms
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.feature_values import arm_keys
from bandit_worker.decision.effects import Effects
from bandit_worker.decision.encoding import Encoder
from bandit_worker.decision.propensities import mix_uniform, thompson_shares
from bandit_worker.decision.scoring import DRAWS, Scorer, regression_moments
from bandit_worker.messages.model import ArmModel, ContextModel, Feature
from bandit_worker.messages.policy import Segment, SegmentRate

_OPTIMISM, _LEAST_OPTIMISM, _MOST_OPTIMISM = 0.28, 0.6, 2.2
_SPREAD, _FEW_ARMS = 0.35, 64
_EXPLORATION = {"ucb": 1.0, "thompson": 0.5}
_COEFFICIENT_DIGITS, _FACTOR_DIGITS = 10, 5
_MOST_EXACT_NUMBERS = 60_000
MOST_CONTEXTS = 1024
_MOST_PAIRS, _MOST_DRAWS, _RATES_IN_SEGMENT = 50_000, 1000, 5
_LEAST_SHARE = 1e-9  # a weight of 0 would mean that the arm may not be served


def exploration_for(information: float, arms: int) -> tuple[float, float]:
    """The optimism of `contextual`, and the spread of its draws, in standard deviations.

    Optimism grows with the data for each parameter, so that no arm's bad luck lasts (after Lai, 1987).
    Among many arms, less noise is enough to spread the traffic.
    """
    optimism = float(np.clip(_OPTIMISM * np.log1p(information), _LEAST_OPTIMISM, _MOST_OPTIMISM))
    return optimism, _SPREAD * (_FEW_ARMS / max(arms, _FEW_ARMS)) ** 0.2


def _rounded(rows: Floats, digits: int) -> list[list[float]]:
    """To this many digits of each row's largest number, which keeps the message small."""
    decimals = digits - np.ceil(np.log10(np.abs(rows).max(axis=1, keepdims=True) + 1e-290))
    rounded: list[list[float]] = (np.round(rows * 10**decimals) / 10**decimals).tolist()
    return rounded


def _win_shares(means: Floats, stds: Floats, most_pairs: int = _MOST_PAIRS) -> Floats:
    """[arm] How often its draw is the highest, over all contexts. Identical arms get the same."""
    draws = int(np.clip(most_pairs // means.size, 1, _MOST_DRAWS))
    noise = np.random.default_rng(0).standard_normal((draws, *means.shape))
    winners = (means + stds * noise).argmax(axis=2).reshape(1, -1)
    return np.asarray(thompson_shares(winners, means.sum(axis=0)[None], stds.sum(axis=0)[None])[0])


class ContextualPolicy(BasePolicy):
    def __init__(
        self, settings: ExperimentConfig, features: list[Feature], recent: Floats, unit: float
    ) -> None:
        """`recent` are the values of some contexts, and `unit` the reward that a score of 1 is."""
        self._settings, self._features, self._unit = settings, features, unit
        self._recent = recent if len(recent) else np.full((1, len(features)), np.nan)
        self._is_telling = [True] * len(features)
        self.model: ContextModel | None = None
        """Of the arms that it was last asked to share among."""

    @abstractmethod
    def _moments(self, values: Floats, arms: CandidateArms) -> tuple[Floats, Floats]:
        """[context, arm] The posterior mean and standard deviation of each score."""

    def outlook(self, arms: CandidateArms) -> tuple[Floats, list[Segment]]:
        """Each arm's probability of being the best for a visitor, and the segments."""
        values, names = self._contexts(len(arms)), arms.names
        means, stds = self._moments(values, arms)
        low, rates, high = (
            self._unit * predict(means + z * stds, self._settings.is_logistic) for z in (-1.96, 0, 1.96)
        )
        segments = []
        for when, rows in find_segments(self._features, np.where(self._is_telling, values, np.nan), rates):
            least, mean, most = (each[rows].mean(axis=0) for each in (low, rates, high))
            best = np.argsort(-mean, kind="stable")
            p_best = _win_shares(mean[None], (most - least)[None] / (2 * 1.96), _MOST_PAIRS // 10)
            found = [
                SegmentRate(arm=names[at], mean=mean[at], interval=(least[at], most[at]), p_best=p_best[at])
                for at in best[:_RATES_IN_SEGMENT]
            ]
            segments.append(Segment(when=when, share=len(rows) / len(values), rates=found))
        return _win_shares(means, stds), segments

    def _contexts(self, arms: int) -> Floats:
        count, recent = max(_MOST_PAIRS // arms, DRAWS), self._recent
        return (
            recent if len(recent) <= count else np.random.default_rng(0).choice(recent, count, replace=False)
        )


class EffectsPolicy(ContextualPolicy):
    def __init__(
        self,
        settings: ExperimentConfig,
        model: ContextModel,
        recent: Floats,
        unit: float,
        effects: list[list[str]],
        arm_values: Callable[[Ints], Floats],
    ) -> None:
        """`arm_values` gives the last known features of the arms that have these keys."""
        super().__init__(settings, model.features, recent, unit)
        self._model, self._effects, self._arm_values = model, Effects(model), arm_values
        self._is_telling = [any(each.name in names for names in effects) for each in model.features]

    def shares(self, arms: CandidateArms) -> Floats:
        self.model = model = self._model.model_copy(update={"pinned": list(self._settings.pinned)})
        means, stds = self._moments(self._contexts(len(arms)), arms)
        shares = _win_shares(means + model.optimism * stds, model.exploration * stds)
        return mix_uniform(shares, _LEAST_SHARE, len(shares))

    def _moments(self, values: Floats, arms: CandidateArms) -> tuple[Floats, Floats]:
        keys, effects = np.array(arm_keys(arms.names), np.int64), self._effects
        entries = Encoder(self._features, intercept=True).vectors(values)
        return effects.moments(entries, effects.of_keys(keys, self._arm_values(keys)))


class RegressionPolicy(ContextualPolicy):
    def __init__(
        self,
        settings: ExperimentConfig,
        features: list[Feature],
        posterior: RegressionPosterior,
        recent: Floats,
    ) -> None:
        super().__init__(settings, features, recent, unit=1.0)
        self._posterior = posterior

    def shares(self, arms: CandidateArms) -> Floats:
        order = self._settings.arm_order(arms.names)
        self.model = self._describe(arms.observations.arms, arms.columns[order])
        scorer, shares = Scorer(self.model, seed=0), np.empty(len(order))
        values = self._recent[-DRAWS:]
        vectors = scorer.encoder.vectors(values[np.arange(DRAWS) % len(values)])
        shares[order] = scorer.mean_shares(*scorer.moments(vectors))
        return shares

    def _moments(self, values: Floats, arms: CandidateArms) -> tuple[Floats, Floats]:
        vectors = Encoder(self._features, not self._settings.raw_features).vectors(values)
        coefficients, covariances = (each[arms.columns] for each in self._posterior[:2])
        return regression_moments(coefficients, square_roots(covariances))(vectors)

    def _describe(self, names: list[str], arms: Ints) -> ContextModel:
        settings, covariances = self._settings, self._posterior.covariances[arms]
        factors = square_roots(covariances)[:, *np.tril_indices(covariances.shape[1])]
        coefficients = self._posterior.coefficients[arms]
        if settings.ridge and factors.size <= _MOST_EXACT_NUMBERS:  # it can be checked against a textbook
            numbers = (coefficients.tolist(), factors.tolist())
        else:
            numbers = (_rounded(coefficients, _COEFFICIENT_DIGITS), _rounded(factors, _FACTOR_DIGITS))
        link, rule = settings.spec.link, settings.spec.rule
        assert link is not None
        assert rule is not None
        return ContextModel(
            link=link,
            rule=rule,
            exploration=_EXPLORATION[rule] if settings.exploration is None else settings.exploration,
            intercept=not settings.raw_features,
            features=self._features,
            arms=[
                ArmModel(arm=names[arm], coefficients=coefficients, factor=factor)
                for arm, coefficients, factor in zip(arms, *numbers, strict=True)
            ],
        )
