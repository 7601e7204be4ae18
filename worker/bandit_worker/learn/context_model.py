"""A contextual experiment's regression, kept up to date in mini-batches.

The newest rows stay whole, and are refitted at each publication. Older ones are summed into a few
cohorts by age, so that each can count as the share of its clicks that has arrived.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.contextual.encoding import Encoder
from bandit_worker.formats.evidence import Samples
from bandit_worker.formats.snapshot import (
    POSITION_CLASSES,
    Cohort,
    ContextState,
    HistoryState,
    position_class,
)
from bandit_worker.join.attribution import EARLY
from bandit_worker.learn.delay import delay_curve, shares_by_curve
from bandit_worker.learn.history import extents
from bandit_worker.learn.reservoir import Reservoir
from bandit_worker.learn.scaling import described_features, learn_scales
from bandit_worker.messages.model import Feature
from bandit_worker.models import regression, visibility
from bandit_worker.models.regression import Estimate, Quadratic, Scale
from bandit_worker.units import NEVER, micros

_BATCH_ROWS, _BATCH_GROWTH, _LARGEST_BATCH = 2000, 20, 50_000
# Laplace's approximation about a wild guess would be wrong for good, so the first rows wait for these.
_FIRST_ROWS, _FIRST_CLICKS, _MOST_WAITING_VALUES = 1000, 30, 4_000_000
_MOST_COHORTS = 8
_MOST_STEPS, _CLOSE_ENOUGH, _LONGEST_STEP = 12, 0.01, 1.5


class Conditions:
    """What the experiment's plain history says of rewards and their delays."""

    def __init__(self, history: HistoryState, settings: ExperimentConfig, now: int, click_clock: int) -> None:
        self.now, self.click_clock, self._window = now, click_clock, micros(settings.attribution_window)
        first, last = extents(history.epochs)
        self._curve = delay_curve(history.delays, click_clock - last)
        heard, (impressions, reward, squares) = first <= click_clock + EARLY, history.sums.sum(axis=1).T
        exposure, self.clicks = self.arrived(first, last) @ impressions, history.delays[heard].sum()
        if settings.reward == "bernoulli":
            self.mean = (reward[heard].sum() + 0.5) / (max(exposure, reward[heard].sum()) + 1)
            self.variance = self.mean * (1 - self.mean)
        else:
            self.mean, mean_square = (each[heard].sum() / max(exposure, 1) for each in (reward, squares))
            self.variance = max(mean_square - self.mean**2, mean_square / (1 + exposure)) or 1.0

    def arrived(self, first: Ints, last: Ints) -> Floats:
        """The share of clicks that is in, for impressions between these times."""
        return shares_by_curve(self._curve, first, last, self.click_clock, self._window)


class ContextFit(NamedTuple):
    features: list[Feature]
    encoder: Encoder
    estimate: Estimate
    visibility: Floats


def new_state(settings: ExperimentConfig, arms: int) -> ContextState:
    features, size = len(settings.features), settings.vector_size
    empty = Samples.none(features)
    return ContextState(
        model_key=settings.model_key,
        scales=np.zeros((2, features)),
        waiting=empty,
        cohorts=[],
        rewards=np.zeros((arms, size)),
        coefficients=np.full((arms, size), np.nan),
        spreads=np.empty(0),
        position_rewards=np.zeros(POSITION_CLASSES),
        reservoir=empty,
        impressions=0,
        decayed_at=NEVER,
    )


class ContextLearner:
    """Works on a state in place. In its samples, `arm` is the arm's column."""

    def __init__(self, state: ContextState, settings: ExperimentConfig, conditions: Conditions) -> None:
        self.state, self._settings, self._conditions = state, settings, conditions
        self._is_logistic = settings.is_logistic
        mean, variance = conditions.mean, conditions.variance
        if self._is_logistic:
            self._scale = Scale(level=np.log(mean / (1 - mean)), unit=1.0, noise=1.0)
        else:
            unit = variance if settings.reward == "bernoulli" else max(abs(mean), np.sqrt(variance) / 10)
            self._scale = Scale(level=mean, unit=unit, noise=variance)

    def add(self, samples: Samples) -> None:
        state, rows = self.state, samples.rows
        if self._conditions.now > NEVER:
            rows["time"] = np.minimum(rows["time"], self._conditions.now)  # or a wild one would wait for ever
        Reservoir(state).add(samples.take(np.flatnonzero(rows["is_click"] == 0)))
        np.add.at(state.position_rewards, position_class(rows["position"]), rows["reward"])
        waiting = Samples.merge([state.waiting, samples])
        state.waiting = waiting.take(np.lexsort((waiting.rows["is_click"], waiting.rows["time"])))
        self._decay()
        shown = np.flatnonzero(state.waiting.rows["is_click"] == 0)
        done, start, held = 0, 0, state.waiting.take(slice(0))
        while len(shown) - done >= (size := self._batch_size(len(shown) - done)):
            done += size
            end = shown[done] if done < len(shown) else len(state.waiting.rows)
            held, start = self._absorb(Samples.merge([held, state.waiting.take(slice(start, end))])), end
        state.waiting = Samples.merge([held, state.waiting.take(slice(start, None))])

    def fit(self) -> ContextFit:
        """Includes the rows that wait for their batch to fill."""
        waiting = self.state.waiting.take(np.flatnonzero(~self._is_ahead(self.state.waiting.rows)))
        scales = learn_scales(self.state.scales, waiting.values, self._settings)
        encoder = self._encoder(scales)
        refitted = self._refit(encoder, waiting.rows, encoder.vectors(waiting.values))
        return ContextFit(described_features(scales, self._settings), encoder, *refitted)

    def _batch_size(self, waiting: int) -> int:
        state, size = self.state, self._settings.batch_size
        if state.cohorts:
            return size or int(
                np.clip((state.impressions - waiting) // _BATCH_GROWTH, _BATCH_ROWS, _LARGEST_BATCH)
            )
        most = _MOST_WAITING_VALUES // self._settings.vector_size
        heard = self._conditions.clicks * min(_BATCH_ROWS / max(waiting, 1), 1)
        return (
            int(min(max(size or _BATCH_ROWS, _FIRST_ROWS, _BATCH_ROWS * _FIRST_CLICKS / heard), most))
            if heard
            else most
        )

    def _is_ahead(self, rows: Table) -> Bools:
        """Clicks that a backlog brought before their impressions have any exposure."""
        return np.asarray((rows["is_click"] == 1) & (rows["time"] > self._conditions.click_clock + EARLY))

    def _encoder(self, scales: Floats) -> Encoder:
        return Encoder(described_features(scales, self._settings), not self._settings.raw_features)

    def _memory(self, times: Ints) -> Floats:
        half_life, state = self._settings.half_life, self.state
        return (
            0.5 ** ((state.decayed_at - times).clip(0) / micros(half_life))
            if half_life
            else np.ones(len(times))
        )

    def _decay(self) -> None:
        state, before = self.state, self.state.decayed_at
        state.decayed_at = max(before, self._conditions.now)
        if self._settings.half_life:
            for sums in (
                state.rewards,
                *(each for cohort in state.cohorts for each in (cohort.curvature, cohort.slope)),
            ):
                sums *= self._memory(np.array([before]))[0]

    def _reward_sums(self, rows: Table, vectors: Floats) -> Floats:
        sums, is_click = self.state.rewards.copy(), rows["is_click"] == 1
        clicks = rows[is_click]
        np.add.at(
            sums,
            clicks["arm"],
            vectors[is_click] * (clicks["reward"] * self._memory(clicks["time"]))[:, None],
        )
        return sums

    def _expand(
        self, rows: Table, vectors: Floats, exposure: Floats, at: Floats, factors: Floats
    ) -> Quadratic:
        exposure = (
            exposure
            * (1 - rows["is_click"])
            * self._memory(rows["time"])
            * factors[position_class(rows["position"])]
        )
        return regression.expand(vectors, rows["arm"], exposure, at, self._is_logistic)

    def _refit(self, encoder: Encoder, rows: Table, vectors: Floats) -> tuple[Estimate, Floats]:
        """Newton's method on these rows, with the cohorts as the prior."""
        state, scale, conditions = self.state, self._scale, self._conditions
        rewards, exposure = self._reward_sums(rows, vectors), conditions.arrived(rows["time"], rows["time"])
        past = Quadratic(np.zeros((*rewards.shape, encoder.size)), np.zeros(rewards.shape))
        for cohort, share in zip(state.cohorts, self._cohort_shares(), strict=True):
            past = Quadratic(past.curvature + share * cohort.curvature, past.slope + share * cohort.slope)
        start = (np.arange(encoder.size) == 0) * (0 if self._settings.raw_features else scale.level)
        at = np.where(np.isnan(state.coefficients), start, state.coefficients)
        spreads = state.spreads if len(state.spreads) else regression.first_spreads(encoder.size, scale)
        positions = Reservoir(state).position_check(encoder, conditions.arrived, self._is_logistic)
        for _ in range(_MOST_STEPS):
            clicks, expected = (
                state.position_rewards.clip(0) * abs(conditions.mean) / conditions.variance,
                positions(at),
            )
            factors = (
                visibility.ratios(clicks, expected)
                if visibility.differ(clicks, expected)
                else np.ones(len(clicks))
            )
            new = self._expand(rows, vectors, exposure, at, factors)
            whole = Quadratic(past.curvature + new.curvature, past.slope + new.slope)
            if self._settings.ridge:
                estimate = regression.ridge(whole, rewards, self._settings.ridge)
            else:
                estimate = regression.pooled(whole, rewards, scale, spreads)
            step, spreads = estimate.coefficients - at, estimate.spreads
            lengths = np.abs(step).max(axis=1, keepdims=True) / scale.unit
            at = at + (step / np.maximum(lengths / _LONGEST_STEP, 1) if self._is_logistic else step)
            if lengths.max() < _CLOSE_ENOUGH:
                break
        return estimate._replace(coefficients=at), factors

    def _absorb(self, batch: Samples) -> Samples:
        """Sum a batch into a cohort. Returns its clicks that must wait."""
        state, is_ahead = self.state, self._is_ahead(batch.rows)
        held, batch = batch.take(np.flatnonzero(is_ahead)), batch.take(np.flatnonzero(~is_ahead))
        state.scales = learn_scales(state.scales, batch.values, self._settings)
        encoder, rows = self._encoder(state.scales), batch.rows
        vectors = encoder.vectors(batch.values)
        (state.coefficients, _, state.spreads), factors = self._refit(encoder, rows, vectors)
        state.rewards = self._reward_sums(rows, vectors)
        times = rows["time"][rows["is_click"] == 0]
        summed = self._expand(rows, vectors, np.ones(len(rows)), state.coefficients, factors)
        state.cohorts.append(Cohort(int(times.min()), int(times.max()), *summed))
        self._merge_cohorts()
        return held

    def _cohort_shares(self) -> Floats:
        first, last = (
            np.array([(each.first, each.last) for each in self.state.cohorts], np.int64).reshape(-1, 2).T
        )
        return self._conditions.arrived(first, last)

    def _merge_cohorts(self) -> None:
        """Closed ones first, and then the neighbours that span the least time for their age."""
        cohorts, clock, window = (
            self.state.cohorts,
            self._conditions.click_clock,
            micros(self._settings.attribution_window),
        )
        cohorts.sort(key=lambda cohort: cohort.last)
        while len(cohorts) > 1:
            costs = [
                0
                if newer.last + window <= clock
                else (newer.last - older.first + 1) / (abs(clock - newer.last) + window / 20)
                for older, newer in pairwise(cohorts)
            ]
            if min(costs) and len(cohorts) <= _MOST_COHORTS:
                return
            at = costs.index(min(costs))
            older, newer = cohorts[at : at + 2]
            sums = (older.curvature + newer.curvature, older.slope + newer.slope)
            cohorts[at : at + 2] = [Cohort(min(older.first, newer.first), newer.last, *sums)]


def add_arms(state: ContextState, count: int) -> None:
    state.rewards = np.pad(state.rewards, ((0, count), (0, 0)))
    state.coefficients = np.pad(state.coefficients, ((0, count), (0, 0)), constant_values=np.nan)
    for cohort in state.cohorts:
        cohort.curvature = np.pad(cohort.curvature, ((0, count), (0, 0), (0, 0)))
        cohort.slope = np.pad(cohort.slope, ((0, count), (0, 0)))


def keep_arms(state: ContextState, keep: Bools) -> None:
    state.rewards, state.coefficients = state.rewards[keep], state.coefficients[keep]
    for cohort in state.cohorts:
        cohort.curvature, cohort.slope = cohort.curvature[keep], cohort.slope[keep]
    columns = np.where(keep, np.cumsum(keep) - 1, -1)
    state.waiting, state.reservoir = state.waiting.renumbered(columns), state.reservoir.renumbered(columns)
