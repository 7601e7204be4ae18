"""A uniform sample of a contextual experiment's impressions, for questions that sums cannot answer."""

from collections.abc import Callable

import numpy as np

from bandit_worker.bandits.diagnostics.context_regret import (
    Comparators,
    draws_of_regression,
    expected_gaps,
    regrets_by_epoch,
)
from bandit_worker.bandits.diagnostics.regret import Regrets
from bandit_worker.bandits.models.regression import RegressionPosterior, predict
from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.decision.encoding import Encoder
from bandit_worker.pipeline.formats.evidence import Samples
from bandit_worker.pipeline.formats.snapshot import POSITION_CLASSES, ContextState, position_class
from bandit_worker.pipeline.learn.lifecycle import were_live

_SIZE = 4096
# With many arms, regret is worked out on a part of the sample.
_MOST_PAIRS, _THINNEST = 100_000, 0.25
_GOLDEN = (5**0.5 - 1) / 2


class Reservoir:
    """Each impression gets a key in [0, 1), in its unused `reward`. Those below the sampling rate stay."""

    def __init__(self, state: ContextState) -> None:
        self._state = state

    @property
    def _sampling_rate(self) -> float:
        return _SIZE / max(self._state.impressions, _SIZE)

    def add(self, samples: Samples) -> None:
        state, shown = self._state, np.flatnonzero(samples.rows["is_click"] == 0)
        # Multiples of the golden ratio fall evenly, whatever cycle the rows come in.
        keys = (state.impressions + np.arange(len(shown))) * _GOLDEN % 1
        state.impressions += len(shown)
        old = state.reservoir.where(state.reservoir.rows["reward"] < self._sampling_rate)
        is_kept = keys < self._sampling_rate
        new = samples.take(shown[is_kept])
        new.rows["reward"] = keys[is_kept]
        state.reservoir = Samples.merge([old, new])

    def expected_by_position(
        self, encoder: Encoder, arrived: Callable[[Ints, Ints], Floats], is_logistic: bool
    ) -> Callable[[Floats], Floats]:
        """From coefficients to the reward that each position would have had by now, were it the first."""
        rows, values = self._state.reservoir.rows, self._state.reservoir.values
        classes = position_class(rows["position"])
        if not classes.any():
            return lambda _: np.zeros(POSITION_CLASSES)
        vectors, exposure = encoder.vectors(values), arrived(rows["time"], rows["time"])

        def expected(coefficients: Floats) -> Floats:
            means = predict(np.einsum("ij,ij->i", vectors, coefficients[rows["arm"]]), is_logistic)
            return np.bincount(classes, exposure * means, POSITION_CLASSES).clip(0).astype(np.float64)

        return expected

    def regrets(
        self,
        encoder: Encoder,
        posterior: RegressionPosterior,
        is_logistic: bool,
        examination: Floats,
        arms: Table,
        shown: Floats,
    ) -> Regrets:
        """Against the live arms that are best for each context. `shown` is [epoch] impressions."""
        sample = self._state.reservoir
        share = self._sampling_rate * np.clip(
            _MOST_PAIRS / max(len(sample.rows) * len(arms), 1), _THINNEST, 1
        )
        chosen = np.flatnonzero(sample.rows["reward"] < share)
        if not len(chosen):
            return Regrets(np.zeros(len(shown)), np.zeros(len(shown)), (0.0, 0.0))
        sample = sample.take(chosen[np.argsort(sample.rows["time"][chosen])])
        rows, values = sample.rows, sample.values
        weights = examination[position_class(rows["position"])] * self._state.impressions / len(rows)
        comparators = Comparators(rows["position"], rows["arm"], were_live(arms, rows["time"]))
        draws = draws_of_regression(encoder.vectors(values), posterior)
        gaps, variances = expected_gaps(comparators, weights, draws, is_logistic)
        # For the impressions that are not in the sample.
        variances += (1 - share) * len(rows) * np.var([gaps[0], gaps[1] - gaps[0]], axis=1)
        return regrets_by_epoch(gaps, variances, shown)
