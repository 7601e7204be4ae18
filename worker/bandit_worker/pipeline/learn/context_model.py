"""A contextual experiment's regression, kept up to date in mini-batches.

The newest rows stay whole, and are refitted at each publication. Older ones are summed into a few sets of
sufficient statistics by age, so that each can count as the share of its clicks that has arrived.
"""

from copy import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from bandit_worker.bandits.models import regression
from bandit_worker.bandits.models.position_bias import click_ratios, is_significant
from bandit_worker.bandits.models.regression import Quadratic, RegressionPosterior, RewardScale
from bandit_worker.columns.kernel import Bools, Floats, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import NEVER, micros
from bandit_worker.decision.encoding import Encoder
from bandit_worker.messages.model import Feature
from bandit_worker.pipeline.formats.evidence import Samples
from bandit_worker.pipeline.formats.snapshot import (
    POSITION_CLASSES,
    ContextState,
    SufficientStatistics,
    position_class,
)
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.epochs import settled_time
from bandit_worker.pipeline.learn.rescaling import described_features, rescale
from bandit_worker.pipeline.learn.reservoir import Reservoir

_BATCH_ROWS, _BATCH_GROWTH, _LARGEST_BATCH = 2000, 20, 50_000
# Laplace's approximation about a wild guess would be wrong for good, so the first rows wait for these.
_FIRST_ROWS, _FIRST_CLICKS, _MOST_WAITING_VALUES = 1000, 30, 4_000_000
# Sums take each arm's rows to be even in time, which is far off while traffic shifts and clicks are due.
_SETTLED_SHARE, _MOST_UNSETTLED_ROWS = 0.9, 8000
_MOST_STATISTICS = 8
_MOST_STEPS, _CLOSE_ENOUGH, _LONGEST_STEP = 12, 0.01, 1.5


class ContextFit(NamedTuple):
    features: list[Feature]
    encoder: Encoder
    posterior: RegressionPosterior
    examination: Floats


def new_state(settings: ExperimentConfig, arms: int) -> ContextState:
    features, size = len(settings.features), settings.vector_size
    empty = Samples.none(features)
    return ContextState(
        model_key=settings.model_key,
        scales=np.zeros((2, features)),
        waiting=empty,
        statistics=[],
        rewards=np.zeros((arms, size)),
        coefficients=np.full((arms, size), np.nan),
        prior_variances=np.empty(0),
        position_rewards=np.zeros(POSITION_CLASSES),
        reservoir=empty,
        impressions=0,
        decayed_at=NEVER,
    )


class ContextLearner:
    """Works on a state in place. In its samples, `arm` is the arm's column."""

    def __init__(
        self, state: ContextState, settings: ExperimentConfig, delays: DelayDistribution, now: int
    ) -> None:
        self.state, self._settings, self._delays = state, settings, delays
        self._now, self._is_logistic = now, settings.is_logistic
        impressions, rewards, squares = delays.history.sums.sum(axis=1).T
        exposure, reward = delays.shares @ impressions, delays.due @ rewards
        if settings.reward == "bernoulli":
            mean = (reward + 0.5) / (max(exposure, reward) + 1)  # under Jeffreys' prior
            unit = variance = mean * (1 - mean)
        else:
            mean, mean_square = reward / max(exposure, 1), delays.due @ squares / max(exposure, 1)
            variance = max(mean_square - mean**2, mean_square / (1 + exposure)) or 1.0
            unit = max(abs(mean), np.sqrt(variance) / 10)
        self._mean, self._variance, self._scale = mean, variance, RewardScale(mean, unit, noise=variance)
        if self._is_logistic:
            self._scale = RewardScale(level=np.log(mean / (1 - mean)), unit=1.0, noise=1.0)

    def add(self, samples: Samples) -> None:
        state, rows = self.state, samples.rows
        if self._now > NEVER:
            rows["time"] = np.minimum(rows["time"], self._now)  # or a wild one would wait for ever
        Reservoir(state).add(samples)
        classes = position_class(rows["position"])
        state.position_rewards += np.bincount(classes, rows["reward"], POSITION_CLASSES)
        waiting = Samples.merge([state.waiting, samples])
        state.waiting = waiting.take(np.lexsort((waiting.rows["is_click"], waiting.rows["time"])))
        # The present may be misdated, and decay cannot be undone.
        self._decay(settled_time(self._delays.history.epochs["start"], self._delays.shown, self._now))
        shown = np.flatnonzero(state.waiting.rows["is_click"] == 0)
        done, start, held = 0, 0, state.waiting.take(slice(0))
        # Until the delays are known every rate looks low, which is no point for Laplace's approximation.
        room = _LARGEST_BATCH if self._is_logistic and not state.statistics else _MOST_UNSETTLED_ROWS
        room = min(room, _MOST_WAITING_VALUES // self._settings.vector_size)
        while len(shown) - done >= (size := self._batch_size(len(shown) - done)):
            newest = state.waiting.rows["time"][shown[done + size - 1 : done + size]]
            if len(shown) - done - size < room and not self._is_settled(newest):
                break
            if not done:
                rescale(state, self._settings)
            done += size
            end = shown[done] if done < len(shown) else len(state.waiting.rows)
            held, start = self._summarise(Samples.merge([held, state.waiting.take(slice(start, end))])), end
        if done:  # a copy, or the few rows that are left would keep all of them in memory
            left = state.waiting.take(np.arange(start, len(state.waiting.rows)))
            state.waiting = Samples.merge([held, left])

    def fit(self) -> ContextFit:
        """Includes the rows that wait for their batch to fill."""
        waiting = self.state.waiting.where(~self._is_ahead(self.state.waiting.rows))
        # On a copy, since the state must not depend on when policies were published.
        present = copy(self)
        present.state = replace(self.state)
        rescale(present.state, self._settings)
        present._decay(self._now)
        features, encoder = present._encoder()
        refitted = present._refit(encoder, waiting.rows, encoder.vectors(waiting.values))
        return ContextFit(features, encoder, *refitted)

    def _batch_size(self, waiting: int) -> int:
        state, size = self.state, self._settings.batch_size
        if state.statistics:
            grown = (state.impressions - waiting) // _BATCH_GROWTH
            return size or min(max(grown, _BATCH_ROWS), _LARGEST_BATCH)
        clicks = self._delays.clicks.sum() * min(_BATCH_ROWS / max(waiting, 1), 1)
        for_clicks = _BATCH_ROWS * _FIRST_CLICKS / clicks if clicks else np.inf
        most = _MOST_WAITING_VALUES // self._settings.vector_size
        return int(min(max(size or _BATCH_ROWS, _FIRST_ROWS, for_clicks), most))

    def _is_settled(self, time: Ints) -> bool:
        """Whether nearly all clicks were in by half this age: a young experiment has seen no long delays."""
        clock = self._delays.clock
        if int(time[0]) + self._delays.window <= clock:
            return True
        halfway = time // 2 + clock // 2
        return bool(self._delays.between(halfway, halfway)[0] >= _SETTLED_SHARE)

    def _is_ahead(self, rows: Table) -> Bools:
        """Clicks that a backlog or a slow clock brought before their impressions have any exposure."""
        return np.asarray((rows["is_click"] == 1) & (rows["time"] > self._delays.clock))

    def _encoder(self) -> tuple[list[Feature], Encoder]:
        features = described_features(self.state.scales, self._settings)
        return features, Encoder(features, not self._settings.raw_features)

    def _discounts(self, times: Ints) -> Floats:
        if not (half_life := self._settings.half_life):
            return np.ones(len(times))
        return np.asarray(0.5 ** ((self.state.decayed_at - times).clip(0) / micros(half_life)))

    def _decay(self, until: int) -> None:
        state, before = self.state, self.state.decayed_at
        state.decayed_at = max(before, until)
        if self._settings.half_life:
            kept = self._discounts(np.array([before]))[0]
            state.rewards = kept * state.rewards
            state.statistics = [
                replace(each, precision=kept * each.precision, gradient=kept * each.gradient)
                for each in state.statistics
            ]

    def _reward_sums(self, rows: Table, vectors: Floats) -> Floats:
        sums, is_click = self.state.rewards.copy(), np.flatnonzero(rows["is_click"])
        clicks = rows.take(is_click)
        rewards = clicks["reward"] * self._discounts(clicks["time"])
        np.add.at(sums, clicks["arm"], vectors[is_click] * rewards[:, None])
        return sums

    def _weights(self, rows: Table) -> Floats:
        """What each row counts as an impression, once its window has closed."""
        return np.asarray((1 - rows["is_click"] - rows["is_withdrawn"]) * self._discounts(rows["time"]))

    def _exposure(self, rows: Table, vectors: Floats, shares: Floats, at: Floats) -> Floats:
        """What each row counts as an impression now, when `shares` of its clicks can have come.

        The logistic likelihood has no maximum if clicks outnumber exposure. So there a click brings its
        impression up to a whole one, and the others count for less by as much on average.
        """
        exposure = self._weights(rows) * shares
        if not self._is_logistic:
            return exposure
        summed_until = max((each.last for each in self.state.statistics), default=NEVER)
        misses = regression.miss_weights(vectors, rows["arm"], at, shares)
        clicked = np.sign(rows["reward"]) * (1 - misses)  # a correction may take a click back
        clicked -= rows["is_withdrawn"] * misses
        censored = np.where(rows["is_click"], clicked, misses) * self._discounts(rows["time"])
        return np.where((shares < 1) & (rows["time"] > summed_until), censored, exposure)

    def _refit(self, encoder: Encoder, rows: Table, vectors: Floats) -> tuple[RegressionPosterior, Floats]:
        """Newton's method on these rows, with the sufficient statistics as the prior."""
        state, scale = self.state, self._scale
        rewards, classes = self._reward_sums(rows, vectors), position_class(rows["position"])
        arrived = self._delays.between(rows["time"], rows["time"])
        past = Quadratic(np.zeros((*rewards.shape, encoder.size)), np.zeros(rewards.shape))
        spans = np.array([(each.first, each.last) for each in state.statistics], np.int64).reshape(-1, 2)
        for each, share in zip(state.statistics, self._delays.between(*spans.T), strict=True):
            past = Quadratic(past.precision + share * each.precision, past.gradient + share * each.gradient)
        start = (np.arange(encoder.size) == 0) * (0 if self._settings.raw_features else scale.level)
        at = np.where(np.isnan(state.coefficients), start, state.coefficients)
        if not len(variances := state.prior_variances):
            variances = regression.initial_variances(encoder.size, scale)
        positions = Reservoir(state).expected_by_position(encoder, self._delays.between, self._is_logistic)
        clicks = state.position_rewards.clip(0) * abs(self._mean) / self._variance
        factors = np.empty(0)
        for _ in range(_MOST_STEPS):
            expected, before = positions(at), factors
            factors = (
                click_ratios(clicks, expected) if is_significant(clicks, expected) else np.ones(len(clicks))
            )
            if self._is_logistic or not np.array_equal(factors, before):  # a linear sum is the same anywhere
                exposure = self._exposure(rows, vectors, arrived * factors[classes], at)
                new = regression.expand(vectors, rows["arm"], exposure, at, self._is_logistic)
                whole = Quadratic(past.precision + new.precision, past.gradient + new.gradient)
            if self._settings.ridge:
                posterior = regression.ridge(whole, rewards, self._settings.ridge)
            else:
                posterior = regression.hierarchical(whole, rewards, scale, variances)
            step, variances = posterior.coefficients - at, posterior.prior_variances
            lengths = np.abs(step).max(axis=1, keepdims=True) / scale.unit
            at = at + (step / np.maximum(lengths / _LONGEST_STEP, 1) if self._is_logistic else step)
            if lengths.max() < _CLOSE_ENOUGH:
                break
        return posterior._replace(coefficients=at), factors

    def _summarise(self, batch: Samples) -> Samples:
        """Sum a batch into sufficient statistics. Returns its clicks that must wait."""
        state, is_ahead = self.state, self._is_ahead(batch.rows)
        held, batch = batch.where(is_ahead), batch.where(~is_ahead)
        (_, encoder), rows = self._encoder(), batch.rows
        vectors = encoder.vectors(batch.values)
        (state.coefficients, _, state.prior_variances), factors = self._refit(encoder, rows, vectors)
        state.rewards = self._reward_sums(rows, vectors)
        times = rows["time"][rows["is_click"] == 0]
        examined, ends = factors[position_class(rows["position"])], times.max(keepdims=True)
        exposure, pending = self._weights(rows) * examined, 1 - examined * self._delays.between(ends, ends)
        summed = regression.expand(
            vectors, rows["arm"], exposure, state.coefficients, self._is_logistic, pending
        )
        state.statistics.append(SufficientStatistics(int(times.min()), int(times.max()), *summed))
        self._merge_statistics()
        return held

    def _merge_statistics(self) -> None:
        """Closed ones first, and then the neighbours that span the least time for their age."""
        statistics = self.state.statistics
        clock, window = self._delays.clock, self._delays.window
        statistics.sort(key=lambda each: each.last)
        while len(statistics) > 1:
            costs = [
                0
                if newer.last + window <= clock
                else (newer.last - older.first + 1) / (abs(clock - newer.last) + window / 20)
                for older, newer in pairwise(statistics)
            ]
            if min(costs) and len(statistics) <= _MOST_STATISTICS:
                return
            at = costs.index(min(costs))
            older, newer = statistics[at : at + 2]
            sums = (older.precision + newer.precision, older.gradient + newer.gradient)
            statistics[at : at + 2] = [SufficientStatistics(min(older.first, newer.first), newer.last, *sums)]


def add_arms(state: ContextState, count: int) -> None:
    state.rewards = np.pad(state.rewards, ((0, count), (0, 0)))
    state.coefficients = np.pad(state.coefficients, ((0, count), (0, 0)), constant_values=np.nan)
    for each in state.statistics:
        each.precision = np.pad(each.precision, ((0, count), (0, 0), (0, 0)))
        each.gradient = np.pad(each.gradient, ((0, count), (0, 0)))


def keep_arms(state: ContextState, keep: Bools) -> None:
    state.rewards, state.coefficients = state.rewards[keep], state.coefficients[keep]
    for each in state.statistics:
        each.precision, each.gradient = each.precision[keep], each.gradient[keep]
    columns = np.where(keep, np.cumsum(keep) - 1, -1)
    state.waiting, state.reservoir = state.waiting.renumbered(columns), state.reservoir.renumbered(columns)
