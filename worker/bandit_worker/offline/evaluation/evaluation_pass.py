"""Takes one candidate through the log, in chunks, so that no table has a cell for every row and arm."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from bandit_worker.bandits.diagnostics.true_regret import true_regret
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.offline.evaluation.estimators import Terms
from bandit_worker.offline.evaluation.learning_candidate import LearningCandidate
from bandit_worker.offline.evaluation.propensities import Propensities
from bandit_worker.offline.evaluation.results import TimeSeries
from bandit_worker.offline.evaluation.reward_model import RewardModel

_PERIODS, _NAMED_ARMS = 40, 6
_FIRST_BATCH, _BATCH_GROWTH = 10, 20


class Predictions:
    """The reward model's value of each row's logged arm and best arm, which every pass shares."""

    def __init__(self, model: RewardModel, advance: Callable[[float], None]) -> None:
        log = model.log
        self.log, self.model = log, model
        self.periods = min(_PERIODS, len(log))
        self.predicted, self.best = np.empty(len(log)), np.empty(len(log), np.float32)
        self.totals = PeriodTotals(self)
        start = 0
        while start < len(log):
            rows = log.chunk(start, len(log))
            distinct, which = log.distinct(rows, model.folds[rows])
            rewards = model.predict(distinct) if log.is_dense else None
            self.predicted[rows] = (
                model.predict_logged(rows) if rewards is None else rewards[which, log.arm[rows]]
            )
            self.best[rows] = self._best_at(distinct, rewards)[which]
            self.totals.add(rows, self.predicted[rows], log.arm[rows], sparse.eye_array(len(log.arms)))
            start += len(rows)
            advance(start / len(log))

    def _best_at(self, rows: Ints, rewards: Floats | None) -> Floats:
        """The best slate has the second best arm in its second position, and so on."""
        offers, best = self.log.offers, np.empty(len(rows))
        sizes = offers.sizes[offers.sets[rows]]
        if rewards is None or not offers.is_unrestricted:
            pairs = offers.pairs(rows)
            rewards = self.model.predict_pairs(rows, pairs) if rewards is None else rewards[pairs]
        for size in np.unique(sizes).tolist():
            is_own = sizes == size
            ranked = np.sort((rewards if is_own.all() else rewards[is_own.repeat(sizes)]).reshape(-1, size))
            places = self.log.position[rows[is_own]].astype(np.int64).clip(max=size - 1)
            best[is_own] = ranked[np.arange(len(ranked)), -1 - places]
        return best


class PeriodTotals:
    """Traffic and regret in each period of the log. The reward model stands in for the true means."""

    def __init__(self, predictions: Predictions, start: int = 0) -> None:
        """The rows before `start` lose what they did in the log, so that all candidates can be compared."""
        self._predictions = predictions
        self.traffic = np.zeros((predictions.periods, len(predictions.log.arms)))
        self._regret = np.zeros(predictions.periods)
        columns = (predictions.best, predictions.predicted, predictions.log.sample_weight)
        self._regret[0] = true_regret(*(each[:start] for each in columns)).sum()

    def add(self, rows: Ints, expected: Floats, which: Ints, propensities: Any) -> None:
        log, count, best = self._predictions.log, self._predictions.periods, self._predictions.best
        periods, weights = rows * count // len(log), log.sample_weight[rows]
        self._regret += np.bincount(periods, true_regret(best[rows], expected, weights), count)
        counts = sparse.coo_array((weights, (periods, which)), (count, propensities.shape[0]))
        if sparse.issparse(added := counts @ propensities):
            cells = added.tocoo()
            np.add.at(self.traffic, cells.coords, cells.data)
        else:
            self.traffic += added

    def time_series(self) -> TimeSeries:
        totals, arms = self.traffic.sum(axis=1), self._predictions.log.arms
        shown = self.traffic.sum(axis=0)[: self._predictions.log.offers.named]

        def series(values: Floats) -> list[float | None]:
            return [value if total else None for value, total in zip(values.tolist(), totals, strict=True)]

        named = [arm for arm in np.argsort(-shown, kind="stable")[:_NAMED_ARMS].tolist() if shown[arm]]
        shares = {arms[arm]: series(self.traffic[:, arm] / totals.clip(1e-300)) for arm in named}
        return TimeSeries(shares=shares, regret=series(self._regret.cumsum()))


class EvaluationPass:
    def __init__(self, shared: Predictions, start: int, seed: int, advance: Callable[[float], None]) -> None:
        self._predictions, self._log, self._start, self._advance = shared, shared.log, start, advance
        self._weight, self._replay_weight, self._direct = np.zeros((3, len(self._log)))
        self._uniforms = np.random.default_rng([seed, 1]).random(len(self._log), np.float32)
        self._next, self.totals = start, PeriodTotals(shared, start)

    def fixed(self, propensities: Propensities) -> None:
        while self._next < len(self._log):
            self._step(propensities, len(self._log), len(self._log))

    def learning(self, learner: LearningCandidate, batch_size: int | None) -> None:
        """Replay (Li et al. 2011): it draws an arm for each row, and learns only where that was logged."""
        rows_per_match = self._log.offers.mean_size
        while self._next < len(self._log):
            wanted = batch_size or max(_FIRST_BATCH, learner.learned_from // _BATCH_GROWTH)
            propensities, began, matched, count = learner.propensities(), self._next, [], 0
            while count < wanted and self._next < len(self._log):
                length = int((wanted - count + 3) * rows_per_match)
                matched.append(self._step(propensities, length, wanted - count))
                count += len(matched[-1])
                rows_per_match = max((self._next - began) / (count or 0.5), 1)
            if self._next < len(self._log):
                learner.learn(np.concatenate(matched), self._next)

    def terms(self) -> Terms:
        terms, log = self._terms(), self._log
        if not len(rows := log.offers.windowed_rows[log.offers.windowed_rows >= self._start]):
            return terms
        # Windows lie around the arms that were shown. This weighs them back to windows that lie anywhere.
        direct = terms.direct.copy()
        direct[rows - self._start] /= log.offers.full_sizes[log.offers.sets[rows]] * log.propensity[rows]
        return replace(terms, direct=direct)

    def _terms(self) -> Terms:
        log, logged = self._log, self._predictions.predicted
        columns = (self._weight, self._replay_weight, self._direct, logged)
        terms = Terms(log.sample_weight, log.reward, *columns, log.units).take(slice(self._start, None))
        if not self._start:
            return terms
        # The reward model knows the level of the whole log, and these rows may have another.
        shift = np.average(terms.reward - terms.predicted, weights=terms.sample_weight)
        ends = log.reward.min(), log.reward.max()
        direct, predicted = (np.clip(each + shift, *ends) for each in (terms.direct, terms.predicted))
        return replace(terms, direct=direct, predicted=predicted)

    def _step(self, policy: Propensities, length: int, most_matches: int) -> Ints:
        """Returns the rows that matched."""
        log, model = self._log, self._predictions.model
        rows = log.chunk(self._next, length)
        distinct, which = log.distinct(rows)
        propensities = policy(distinct)
        propensity = propensities[which, log.arm[rows]]
        matched: Ints = rows[self._uniforms[rows] < propensity][:most_matches]
        if len(matched) == most_matches:
            end = matched[-1] - rows[0] + 1
            rows, which, propensity = rows[:end], which[:end], propensity[:end]
        self._weight[rows] = log.offers.coverage(rows) * propensity / log.propensity[rows]
        self._replay_weight[matched] = log.offers.coverage(matched) / log.propensity[matched]
        folded, which_folded = log.distinct(rows, model.folds[rows])
        expected = model.expected(folded, propensities[which[folded - rows[0]]])
        self._direct[rows] = expected[which_folded]
        self.totals.add(rows, self._direct[rows], which, propensities)
        self._next = int(rows[-1]) + 1
        self._advance(self._next / len(log))
        return matched
