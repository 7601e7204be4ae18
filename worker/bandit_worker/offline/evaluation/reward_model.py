"""Predicts each arm's reward on each row, from a model that did not see that row.

That is cross-fitting (Chernozhukov et al. 2018), which keeps DR unbiased when the model overfits.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.validation import has_fit_parameter

from bandit_worker.bandits.models.regression import predict
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.core.errors import BanditError
from bandit_worker.offline.evaluation.features import FrameEncoder
from bandit_worker.offline.evaluation.intervals import groups_of
from bandit_worker.offline.evaluation.log import BanditLog
from bandit_worker.offline.evaluation.offers import Pairs
from bandit_worker.offline.evaluation.results import ModelFit
from bandit_worker.offline.progress import OnProgress
from bandit_worker.pipeline.formats.snapshot import position_class

FOLDS = 3
_MOST_ROWS, _MOST_ENTRIES = 200_000, 8_000_000
# scikit-learn's C for the default model. They are tried in turn until one does worse.
_INVERSE_PENALTIES = (0.03, 0.3, 3.0, 30.0)
_RIDGE = 30.0
_FEATURE_SCALE = 0.5  # of each side's features, so that interactions are held down more than main effects

_MOST_OWN_COLUMNS = 50  # for the arms of a catalogue, in a given estimator's inputs, which are not sparse
_ROWS_AT_ONCE = 1 << 15

Predictor = Callable[[Ints, Pairs | None], Floats]
"""From rows to [row, arm] rewards, or to those of some pairs of a row and an arm's version."""


class Design:
    """The context's and the arm's features, for the default model and for any other."""

    def __init__(self, log: BanditLog, is_default: bool) -> None:
        self.log, catalogue = log, log.catalogue
        self._encoder = FrameEncoder(log.contexts.gather_every(len(log) // _MOST_ROWS + 1))
        self._classes = int(position_class(np.array([log.positions]))[0]) + 1
        parts = [sparse.eye_array(len(log.arms), format="csr")[catalogue.arm_of]]
        if not log.is_dense:
            counts = np.bincount(log.arm)
            commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            parts[0] = parts[0][:, commonest if is_default else commonest[:_MOST_OWN_COLUMNS]]
        if catalogue.versions.width:
            encoder, slices = FrameEncoder(catalogue.versions), catalogue.versions.iter_slices(_ROWS_AT_ONCE)
            parts.append(
                sparse.vstack([sparse.csr_array(encoder.vectors(each, len(each))) for each in slices])
            )
        self.versions = sparse.hstack(parts, format="csr")
        """[version of an arm, feature]"""

    def contexts(self, rows: Ints) -> Floats:
        places = np.eye(self._classes)[position_class(self.log.position[rows] + 1)]
        vectors = self._encoder.vectors(self.log.contexts_at(rows), len(rows))
        return np.hstack([vectors, places if self._classes > 1 else places[:, :0]])

    def side_by_side(self, rows: Ints) -> Floats:
        return np.hstack([self.contexts(rows), self.versions[self.log.catalogue.shown(rows)].toarray()])

    def crossed(self, rows: Ints) -> Any:
        """Each of the context's features and a 1, times each of the arm's and a 1."""
        left, right = _with_one(self.contexts(rows)), _with_one(self.versions)[self.log.catalogue.shown(rows)]
        counts = np.diff(left.indptr)
        repeated = right[np.repeat(np.arange(len(rows)), counts)]
        sizes = np.diff(repeated.indptr)
        columns = np.repeat(left.indices, sizes) * right.shape[1] + repeated.indices
        parts = (np.repeat(left.data, sizes) * repeated.data, columns, repeated.indptr[left.indptr])
        return sparse.csr_array(parts, shape=(len(rows), left.shape[1] * right.shape[1]))


def _with_one(matrix: Any) -> Any:
    ones = sparse.csr_array(np.ones((matrix.shape[0], 1)))
    return sparse.hstack([ones, _FEATURE_SCALE * sparse.csr_array(matrix)], format="csr")


def _in_slices(score: Callable[[Floats, Ints], Floats], contexts: Floats, pairs: Pairs, width: int) -> Floats:
    step = max(_MOST_ENTRIES // 8 // width, 1)
    slices = (np.s_[start : start + step] for start in range(0, len(pairs.arms), step))
    return np.concatenate([score(contexts[pairs.owners[each]], pairs.arms[each]) for each in slices])


class RewardModel:
    def __init__(self, design: Design, is_binary: bool, given: Any, on_progress: OnProgress) -> None:
        """`given` is a scikit-learn estimator, each arm's reward at each position, or None."""
        self.log, self.is_binary, self._design = design.log, is_binary, design
        self.folds: Any = groups_of(len(self.log), FOLDS, self.log.units).astype(np.int8)
        self._rows, self._weights = self._sample(given)
        # Rows that share a fold are not evidence for each other.
        self._trainings = [self.folds[self._rows] != fold for fold in range(FOLDS)]
        if isinstance(given, Mapping):
            self._predictors = [self._table(given)] * FOLDS
        elif given is None:
            self._predictors = self._fit_default(on_progress)
        elif not hasattr(given, "fit"):
            raise BanditError("reward_model is a scikit-learn estimator, or a mapping from arms to rewards.")
        elif is_classifier(given) and not (is_binary and hasattr(given, "predict_proba")):
            raise BanditError("A classifier needs rewards of 0 or 1, and predict_proba. Give a regressor.")
        else:
            self._predictors = self._cross_fit(partial(self._fit_given, given))
        self.fit = ModelFit(
            metric="log loss" if is_binary else "squared error",
            loss=self._loss(self._predictors),
            constant_loss=self._loss([self._constant(each) for each in self._trainings]),
        )

    def predict(self, rows: Ints) -> Floats:
        """[row, arm] Each row by the predictor of its own fold."""
        rewards = np.empty((len(rows), len(self.log.arms)))
        for fold, predictor in enumerate(self._predictors):
            if (is_own := self.folds[rows] == fold).any():
                rewards[is_own] = predictor(rows[is_own], None)
        return rewards

    def predict_pairs(self, rows: Ints, pairs: Pairs, predictors: list[Predictor] | None = None) -> Floats:
        """[pair] As `predict`, with each arm's features as they were at that row."""
        rewards, versions = np.empty(len(pairs.arms)), self.log.catalogue.at(rows[pairs.owners], pairs.arms)
        for fold, predictor in enumerate(predictors or self._predictors):
            is_own = self.folds[rows] == fold
            if len(some := np.flatnonzero(is_own[pairs.owners])):
                owners = (is_own.cumsum() - 1)[pairs.owners[some]]
                rewards[some] = predictor(rows[is_own], Pairs(owners, versions[some]))
        return rewards

    def predict_logged(self, rows: Ints, predictors: list[Predictor] | None = None) -> Floats:
        return self.predict_pairs(rows, Pairs(np.arange(len(rows)), self.log.arm[rows]), predictors)

    def expected(self, rows: Ints, propensities: Any) -> Floats:
        """[row] The reward of a choice by a dense or sparse table of [row, arm] probabilities."""
        if self.log.is_dense:
            return np.asarray(np.vecdot(propensities, self.predict(rows)))
        cells = propensities.tocoo()
        rewards = self.predict_pairs(rows, Pairs(cells.row, cells.col))
        return np.asarray(np.bincount(cells.row, cells.data * rewards, len(rows)), np.float64)

    def _sample(self, given: Any) -> tuple[Ints, Floats]:
        """Of a long log, a sample. Where the model takes weights, it favours the rows with a reward."""
        log, design = self.log, self._design
        first = np.arange(min(len(log), 100))
        entries = design.side_by_side(first).size
        if given is None:
            entries = design.crossed(first).nnz
        most = min(_MOST_ROWS, max(_MOST_ENTRIES * len(first) // entries, 1000))
        if len(log) <= most:
            return np.arange(len(log)), np.array(log.sample_weight)
        is_rewarded, rates = log.reward != 0, np.full(2, most / len(log))
        if given is None or (hasattr(given, "fit") and has_fit_parameter(given, "sample_weight")):
            rates = (most / 2 / np.bincount(is_rewarded, minlength=2).clip(1)).clip(max=1)
        uniforms = np.random.default_rng(0).random(len(log), np.float32)
        rows = np.flatnonzero(np.where(is_rewarded, uniforms < rates[1], uniforms < rates[0]))
        return rows, log.sample_weight[rows] / rates[is_rewarded[rows].astype(np.int64)]

    def _constant(self, training: Any) -> Predictor:
        weights, prior = self._weights[training], float(self.is_binary)
        total = weights @ self.log.reward[self._rows[training]] + prior / 2
        mean = total / max(weights.sum() + prior, 1e-9)
        return lambda rows, pairs: np.full(
            len(pairs.arms) if pairs else (len(rows), len(self.log.arms)), mean
        )

    def _table(self, given: Mapping[Any, Any]) -> Predictor:
        log, named = self.log, {str(arm): each for arm, each in given.items()}
        for arm in np.flatnonzero(
            log.offers.is_offered & (np.bincount(log.arm, minlength=len(log.arms)) == 0)
        ):
            named.setdefault(log.arms[arm], log.reward.mean())
        try:
            table = np.column_stack([np.broadcast_to(named[arm], log.positions) for arm in log.arms])
        except (KeyError, ValueError):
            raise BanditError(
                "A reward table needs every arm, with one number or one for each position."
            ) from None

        def predictor(rows: Ints, pairs: Pairs | None) -> Any:
            places = log.position[rows]
            return table[places[pairs.owners], log.catalogue.arm_of[pairs.arms]] if pairs else table[places]

        return predictor

    def _cross_fit(self, fit: Callable[[Any], Predictor]) -> list[Predictor]:
        """One predictor for each fold. Where all rewards are equal, there is nothing to fit."""
        rewards = self.log.reward[self._rows]
        return [
            fit(each) if len(np.unique(rewards[each])) > 1 else self._constant(each)
            for each in self._trainings
        ]

    def _fit_given(self, given: Any, training: Any) -> Predictor:
        log, design, trained = self.log, self._design, self._rows[training]
        takes_weights = has_fit_parameter(given, "sample_weight")
        weights = {"sample_weight": self._weights[training]} if takes_weights else {}
        inputs = design.side_by_side(trained)
        model = clone(given).fit(inputs, log.reward[trained], **weights)
        width = inputs.shape[1]

        def some(contexts: Floats, versions: Ints) -> Any:
            inputs = np.hstack([contexts, design.versions[versions].toarray()])
            return model.predict_proba(inputs)[:, 1] if is_classifier(model) else model.predict(inputs)

        def predictor(rows: Ints, pairs: Pairs | None) -> Floats:
            if pairs:
                return _in_slices(some, design.contexts(rows), pairs, width)
            every = np.arange(len(rows)).repeat(len(log.arms)), np.tile(log.catalogue.usual, len(rows))
            return predictor(rows, Pairs(*every)).reshape(len(rows), -1)

        return predictor

    def _fit_default(self, on_progress: OnProgress) -> list[Predictor]:
        inputs = self._design.crossed(self._rows)
        best, least_loss = list[Predictor](), np.inf
        for step, inverse_penalty in enumerate(_INVERSE_PENALTIES):
            on_progress("Fitting the reward model", step / len(_INVERSE_PENALTIES))
            predictors = self._cross_fit(partial(self._fit_linear, inputs, inverse_penalty))
            if (loss := self._loss(predictors)) >= least_loss:
                break
            best, least_loss = predictors, loss
        on_progress("Fitting the reward model", 1)
        return best

    def _fit_linear(self, inputs: Any, inverse_penalty: float, training: Any) -> Predictor:
        # The default tolerance would stop before a rare click has moved anything.
        model = (
            LogisticRegression(C=inverse_penalty, solver="newton-cg", tol=1e-6)
            if self.is_binary
            else Ridge(_RIDGE / inverse_penalty)
        )
        model.fit(inputs[training], self.log.reward[self._rows[training]], self._weights[training])
        versions = _with_one(self._design.versions)
        weights = model.coef_.reshape(-1, versions.shape[1]).T.copy()
        weights[0, 0] += np.ravel(model.intercept_)[0]
        weights[:, 1:] *= _FEATURE_SCALE
        by_arm = (versions[self.log.catalogue.usual] @ weights).T if self.log.is_dense else weights[:0]

        def some(contexts: Floats, which: Ints) -> Any:
            coefficients = versions[which] @ weights
            return coefficients[:, 0] + np.vecdot(contexts, coefficients[:, 1:])

        def predictor(rows: Ints, pairs: Pairs | None) -> Floats:
            contexts = self._design.contexts(rows)
            if pairs:
                return predict(_in_slices(some, contexts, pairs, weights.shape[1]), self.is_binary)
            return predict(by_arm[0] + contexts @ by_arm[1:], self.is_binary)

        return predictor

    def _loss(self, predictors: list[Predictor]) -> float:
        log, losses = self.log, []
        for rows in np.array_split(self._rows, len(self._rows) // _ROWS_AT_ONCE + 1):
            distinct, which = log.distinct(rows, FOLDS * log.arm[rows] + self.folds[rows])
            miss = np.abs(log.reward[rows] - self.predict_logged(distinct, predictors)[which])
            losses.append(-np.log((1 - miss).clip(1e-12)) if self.is_binary else miss**2)
        return float(np.average(np.concatenate(losses), weights=self._weights))
