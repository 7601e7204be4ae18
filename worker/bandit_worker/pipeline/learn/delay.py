"""How much of each epoch's reward has arrived, from the delays seen so far."""

import math
from functools import cached_property, lru_cache

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, kernel
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import micros
from bandit_worker.pipeline.formats.evidence import DELAY_EDGES
from bandit_worker.pipeline.formats.snapshot import (
    IMPRESSION_SUMS,
    REWARD_SUMS,
    HistoryState,
)
from bandit_worker.pipeline.learn.epochs import extents
from bandit_worker.pipeline.learn.history import impressions_by_epoch

_WITHIN_EPOCH = (np.arange(8) + 0.5) / 8
_LOWER_EDGES = np.append(0, DELAY_EDGES[:-1])
# A bin's growth is the rise of ln F across it, its cumulative reverse hazard. Uniform delays give
# ln √2, and the usual skewed ones lose about a quarter of it from each bin to the next.
_EVEN_GROWTH, _GROWTH_KEPT = math.log(2) / 2, 0.75
_PSEUDO_CLICKS, _MOST_PSEUDO_CLICKS = 2.0, 200.0
_Z_95 = 1.96


class DelayDistribution:
    """The distribution function F of an experiment's delays, weighted by reward, and its value by epoch.

    Young impressions can show only short delays, so the data are right-truncated. The product-limit estimator
    (Lynden-Bell, 1971) is F(t) = Π (1 - d / n) over the bins above t, where d and n are the clicks in the bin
    and up to it, of impressions old enough to have shown it. In the first window F is extrapolated.
    """

    def __init__(self, history: HistoryState, settings: ExperimentConfig, click_clock: int) -> None:
        """The history's amounts must have been capped."""
        self.history, self.clock, self.window = history, click_clock, micros(settings.attribution_window)
        self.first, self.last = first, last = extents(history.epochs)
        self._edges, self._widths = _bins(self.window)
        by_epoch, by_bin = np.zeros((3, len(first))), np.zeros((4, len(self._edges)))
        self._seen = _count_arrivals(
            history.arrivals, first, last, click_clock, self._edges, by_epoch, by_bin
        )
        self.due = by_epoch[0]
        """[epoch] The share of its reward that is not ahead of the clock. The rest waits for its exposure."""
        self.clicks = by_epoch[1]
        """[epoch] Those that earned something."""
        self._in_bin, self._at_risk, self._growth = by_bin[0], by_bin[1], by_bin[3]
        _estimate_growth(self._in_bin, self._at_risk, self._widths, self._growth)
        self.shown = impressions_by_epoch(history)
        """[epoch] Impressions."""
        self.shares = self.between(first, last)
        """[epoch] The share of its reward that is expected by now. Exactly 1 once its windows have closed."""
        if settings.reward == "bernoulli" and self._growth[self._seen :].any():
            self._keep_rates_below_one()

    def between(self, first: Ints, last: Ints) -> Floats:
        """As `shares`, for impressions that are spread evenly between these times."""
        shares = np.zeros(len(first))
        curve = np.exp(self._growth.cumsum() - self._growth.sum())
        _average_curve(self._edges, curve, self.clock - last, last - first, self.window, shares)
        return shares

    def widen(self, means: Floats, intervals: Floats) -> Floats:
        """[end, arm] 95% intervals that also allow for an error in F, which scales all arms alike."""
        if self._error is None:
            return intervals
        wider = np.empty((2, len(means)))
        _widen_all(means, intervals, *self._error, wider)
        return wider

    def widen_one(self, mean: float, low: float, high: float) -> tuple[float, float]:
        return (
            (low, high) if self._error is None else _widen(float(mean), float(low), float(high), *self._error)
        )

    @cached_property
    def _error(self) -> tuple[float, float, float] | None:
        """The relative margin from the bins that were seen, and the least and most factor from the others."""
        younger = np.zeros(len(self._edges))
        if not _share_younger(self.shown * self.shares, self.clock - self.first, self._edges, younger):
            return None
        # At the most, every impression earns something.
        most = max(math.log((max(self.shown.sum(), 0) + 1) / (max(self.clicks.sum(), 0) + 1)), 0.0)
        return _errors(self._in_bin, self._at_risk, self._growth, self._widths, younger, self._seen, most)

    def _keep_rates_below_one(self) -> None:
        exposure = self.shares @ self.history.sums[:, :, IMPRESSION_SUMS]
        clicks = self.due @ self.history.sums[:, :, REWARD_SUMS]
        excess, unseen = (clicks / (exposure + _PSEUDO_CLICKS)).max(initial=0), self._growth[self._seen :]
        if excess > 1:
            unseen *= max(1 - math.log(excess) / unseen.sum(), 0)
            self.shares = self.between(self.first, self.last)


@lru_cache(256)
def _bins(window: int) -> tuple[Floats, Floats]:
    """Their upper edges, and their widths in half octaves."""
    edges = np.minimum(DELAY_EDGES, window)
    return edges, np.diff(np.log(edges), prepend=np.log(edges[0])) / _EVEN_GROWTH


@kernel
def _count_arrivals(
    arrivals: Table, first: Ints, last: Ints, clock: int, edges: Floats, by_epoch: Floats, by_bin: Floats
) -> int:
    """Fills in `due` and `clicks` by epoch, and d and n by bin. Returns how many bins have been seen."""
    due, clicks, totals = by_epoch[0], by_epoch[1], by_epoch[2]
    in_bin, at_risk, closed = by_bin[0], by_bin[1], by_bin[2]
    rewards = squares = 0.0
    for row in arrivals:
        epoch, at, reward = row["epoch"], row["bin"], row["reward"]
        rewards, squares = rewards + reward, squares + row["square"]
        totals[epoch] += reward
        clicks[epoch] += row["count"]
        due[epoch] -= reward * (clock - first[epoch] < _LOWER_EDGES[at])
        age = clock - last[epoch]
        in_bin[at] += reward * (age >= edges[at])
        if age >= edges[-1]:
            closed[at] += reward
        else:
            while age >= edges[at]:
                at_risk[at] += reward
                at += 1
    for epoch in range(len(due)):
        due[epoch] = (1 + due[epoch] / totals[epoch] if totals[epoch] > 0 else 1) * (first[epoch] <= clock)
        clicks[epoch] *= due[epoch]
    size, up_to, seen = squares / (rewards or 1.0) or 1.0, 0.0, 1
    for at in range(len(edges)):
        up_to += closed[at]
        in_bin[at], at_risk[at] = in_bin[at] / size, (at_risk[at] + up_to) / size
        seen = at + 1 if at_risk[at] else seen
    return seen


@kernel
def _average_curve(
    edges: Floats, curve: Floats, ages: Ints, lengths: Ints, window: int, shares: Floats
) -> None:
    """Over spans of time that ended `ages` ago. F is taken to be linear within a bin."""
    for span in range(len(shares)):
        if ages[span] >= window:
            shares[span] = 1.0
        elif ages[span] + lengths[span] >= 0:
            above = 1
            for point in _WITHIN_EPOCH:
                age = max(ages[span] + lengths[span] * point, edges[0])
                if age >= edges[-1]:
                    shares[span] += 1 / len(_WITHIN_EPOCH)
                    continue
                while edges[above] <= age:
                    above += 1
                part = (age - edges[above - 1]) / (edges[above] - edges[above - 1])
                shares[span] += (curve[above - 1] + part * (curve[above] - curve[above - 1])) / len(
                    _WITHIN_EPOCH
                )


@kernel
def _share_younger(exposure: Floats, ages: Ints, edges: Floats, younger: Floats) -> bool:
    """[bin] The share of the exposure that is younger than its upper edge. Returns whether any is."""
    total = exposure.sum() or 1.0
    for epoch in range(len(ages)):
        at = len(edges) - 1
        while at >= 0 and ages[epoch] < edges[at]:
            younger[at] += exposure[epoch] / total
            at -= 1
    return bool(younger[-1])


@kernel
def _errors(
    in_bin: Floats, at_risk: Floats, growth: Floats, widths: Floats, younger: Floats, seen: int, most: float
) -> tuple[float, float, float]:
    # Greenwood's formula. An error in a bin scales the exposure of the impressions that are younger.
    variance = 0.0
    for at in range(1, seen):
        variance += math.expm1(growth[at]) * younger[at] ** 2 / (at_risk[at] + _PSEUDO_CLICKS)
    # Beyond the delays seen, F may stop rising, or go on as steeply as it ended.
    clicks, risked = in_bin[max(seen - 2, 1) : seen].sum(), at_risk[max(seen - 2, 1) : seen].sum()
    hazard = (clicks + _Z_95 * math.sqrt(clicks) + _PSEUDO_CLICKS) / (risked + _PSEUDO_CLICKS)
    steepest, guess = min(-math.log1p(-min(hazard, 0.5)) * widths[seen:].sum(), most), growth[seen:].sum()
    if_flat = 1 / (1 - younger[-1] + younger[-1] * math.exp(guess))
    if_steep = 1 / (1 - younger[-1] + younger[-1] * math.exp(guess - steepest))
    return _Z_95 * math.sqrt(variance), min(if_flat, if_steep, 1.0), max(if_flat, if_steep, 1.0)


@kernel
def _widen(
    mean: float, low: float, high: float, margin: float, least: float, most: float
) -> tuple[float, float]:
    low, high = mean - math.hypot(low - mean, margin * mean), mean + math.hypot(high - mean, margin * mean)
    return min(low * least, low * most), max(high * least, high * most)


@kernel
def _widen_all(
    means: Floats, intervals: Floats, margin: float, least: float, most: float, wider: Floats
) -> None:
    for arm, mean in enumerate(means):
        wider[0, arm], wider[1, arm] = _widen(mean, intervals[0, arm], intervals[1, arm], margin, least, most)


@kernel
def _estimate_growth(in_bin: Floats, at_risk: Floats, widths: Floats, growth: Floats) -> None:
    """The prior of each bin's reverse hazard continues the bin before it.

    It weighs more where few impressions are old enough for this bin, and many were for that one.
    """
    for index in range(1, len(growth)):
        if widths[index] > 0:
            weight = max(min(at_risk[index - 1] / 2, _MOST_PSEUDO_CLICKS) - at_risk[index], _PSEUDO_CLICKS)
            prior = -math.expm1(-_GROWTH_KEPT * min(growth[index - 1], _EVEN_GROWTH) * widths[index])
            shorter = max(at_risk[index] - in_bin[index], 0.0) + weight * (1 - prior)
            growth[index] = math.log((at_risk[index] + weight) / shorter)
