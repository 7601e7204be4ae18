"""The off-policy estimators, as functions of sums over rows, and their confidence intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.offline.evaluation import intervals
from bandit_worker.offline.evaluation.intervals import Interval, effective_count, gamma_interval
from bandit_worker.offline.evaluation.options import Options
from bandit_worker.offline.evaluation.results import ValueEstimate

# The others lean on the reward model, whose error no interval from the rows can show.
UNBIASED = ("replay", "ipw", "snipw", "dr", "sndr")
_SIGNIFICANCE, _TOLERATED_GAP = 0.0001, 0.01
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Terms:
    """For each row."""

    sample_weight: Floats
    reward: Floats
    weight: Floats
    """The candidate's probability of the logged arm, over the propensity."""
    replay_weight: Floats
    """One over the propensity where the candidate drew the logged arm, or else 0."""
    direct: Floats
    """The predicted reward of the candidate's choice."""
    predicted: Floats
    """That of the logged arm."""
    units: Ints | None = None
    """Numbered from 0, if some have several rows."""

    def take(self, some: slice) -> "Terms":
        columns: list[Any] = [None if each is None else each[some] for each in vars(self).values()]
        return Terms(*columns)

    def by_unit(self, values: Floats) -> Floats:
        """The sums that are independent of each other."""
        return values if self.units is None else np.asarray(np.bincount(self.units, values), np.float64)


def _block_sums(terms: Terms, options: Options) -> dict[str, Any]:
    """A chunk of rows at a time, so that no summand is ever as long as the log."""
    rows, sums = len(terms.reward), dict[str, Any]()
    blocks = intervals.groups_of(rows, intervals.BLOCKS, terms.units)
    count = int(blocks.max()) + 1
    for start in range(0, rows, _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        part, groups = terms.take(some), blocks[some].astype(np.intp)
        for name, each in _summands(part, rows, options):
            sums[name] = sums.get(name, 0) + np.bincount(groups, part.sample_weight * each, count)
    return sums


def _summands(terms: Terms, rows: int, options: Options) -> Iterator[tuple[str, Any]]:
    reward, weight = terms.reward, terms.weight
    yield "rows", 1.0
    yield "reward", reward
    yield "weight", weight
    yield "weighted", weight * reward
    yield "matched", terms.replay_weight
    yield "replayed", terms.replay_weight * reward
    yield "direct", terms.direct
    error, shrinkage = reward - terms.predicted, options.shrinkage or rows
    yield "dr", weight * error
    yield "switch_dr", weight * error * (weight <= (options.switch_threshold or rows**0.5))
    yield "dr_os", error * shrinkage * weight / (weight**2 + shrinkage)
    if options.clip:
        yield "ipw_clipped", weight.clip(max=options.clip) * reward
        yield "dr_clipped", weight.clip(max=options.clip) * error


@np.errstate(divide="ignore", invalid="ignore")
def _values(sums: dict[str, Any]) -> dict[str, Any]:
    """With reward r, importance weight w, replay weight m, direct prediction d and residual e:

    replay     E[m r] / E[m]                  Li et al. 2011, reweighted for a log that is not uniform
    ipw        E[w r]                         Horvitz and Thompson 1952
    snipw      E[w r] / E[w]                  Swaminathan and Joachims 2015
    dm         E[d]                           Dudík, Langford and Li 2011
    dr         E[d + w e]                     Dudík, Langford and Li 2011
    sndr       E[d] + E[w e] / E[w]           Thomas and Brunskill 2016, as weighted DR
    switch_dr  E[d + w e 1(w ≤ λ)]            Wang, Agarwal and Dudík 2017
    dr_os      E[d + e λw / (w² + λ)]         Su et al. 2020
    *_clipped  with min(w, λ) in place of w   Ionides 2008
    """
    rows = sums["rows"]
    direct, snipw = sums["direct"] / rows, sums["weighted"] / sums["weight"]
    values = {
        "logged": sums["reward"] / rows,
        "difference": snipw - sums["reward"] / rows,
        "replay": sums["replayed"] / sums["matched"],
        "ipw": sums["weighted"] / rows,
        "snipw": snipw,
        "dm": direct,
        "dr": direct + sums["dr"] / rows,
        "sndr": direct + sums["dr"] / sums["weight"],
        "switch_dr": direct + sums["switch_dr"] / rows,
        "dr_os": direct + sums["dr_os"] / rows,
    }
    if "dr_clipped" in sums:
        values["dr_clipped"] = direct + sums["dr_clipped"] / rows
        values["ipw_clipped"] = sums["ipw_clipped"] / rows
    return values


class Estimator:
    """Every estimate of one candidate, with `logged` and `difference` among them."""

    def __init__(self, terms: Terms, is_binary: bool, options: Options) -> None:
        self._terms, self._is_binary, self._options = terms, is_binary, options
        self._blocks = _block_sums(terms, options)
        self._sums = {name: each.sum() for name, each in self._blocks.items()}
        self._values = {name: float(each) for name, each in _values(self._sums).items()}
        self.mean_weight = float(self._sums["weight"] / self._sums["rows"])
        self.effective_sample_size = effective_count(self._weights("ipw"))

    @cached_property
    def weights_average_one(self) -> bool:
        """E[w] = 1, unless the log lacks support for the candidate or its propensities are wrong."""
        weights = self._terms.by_unit(self._weights("ipw") / self._sums["rows"])
        low, high = gamma_interval(weights, float(weights.max()), _SIGNIFICANCE)
        return low <= 1 + _TOLERATED_GAP and high >= 1 - _TOLERATED_GAP

    def estimates(self, is_covered: bool) -> dict[str, ValueEstimate]:
        """Unless the log covers the candidate's arms, only the logged value has an interval."""
        is_unbiased = is_covered and self.weights_average_one
        valid = ("logged", "difference", *UNBIASED) if is_unbiased else ("logged",)
        return {name: self._estimate(name, has_interval=name in valid) for name in self._values}

    def has_enough_clicks(self, name: str) -> bool:
        kind = name if name in ("logged", "replay") else "ipw"
        return self._effective_clicks[kind] >= intervals.ENOUGH_CLICKS

    @cached_property
    def _effective_clicks(self) -> dict[str, float]:
        reward, by_unit, counts = self._terms.reward, self._terms.by_unit, {}
        for kind in ("logged", "replay", "ipw"):
            weights = self._weights(kind)
            # Also the number expected, since large weights may have had no click yet.
            expected = effective_count(weights) * effective_count(reward) / len(reward)
            counts[kind] = min(effective_count(by_unit(weights * reward)), expected)
            if self._is_binary:
                counts[kind] = min(counts[kind], effective_count(by_unit(weights * (1 - reward))))
        return counts

    @cached_property
    def _resampled(self) -> dict[str, Any]:
        return _values(intervals.resampled(self._blocks, self._options.resamples, self._options.seed))

    def _weights(self, name: str) -> Floats:
        terms = self._terms
        weights: Any = {"logged": 1.0, "replay": terms.replay_weight}.get(name, terms.weight)
        return np.asarray(terms.sample_weight * weights)

    def _estimate(self, name: str, has_interval: bool) -> ValueEstimate:
        if not np.isfinite(value := self._values[name]):
            return ValueEstimate(value=None)
        # The verdict never rests on a bootstrap that was forced.
        is_forced = self._options.force_bootstrap and name != "difference"
        if has_interval and (self.has_enough_clicks(name) or is_forced):
            interval = intervals.percentiles(self._resampled[name])
            return ValueEstimate(value=value, interval=interval, method="bootstrap" if interval else None)
        if has_interval and self._is_binary:  # an amount that has not been seen yet could be of any size
            interval = self._difference() if name == "difference" else self._gamma_interval(name)
            return ValueEstimate(value=value, interval=interval, method="gamma")
        return ValueEstimate(value=value)

    def _gamma_interval(self, name: str) -> Interval:
        terms, weights, value = self._terms, self._weights(name), self._values[name]
        weights /= self._sums["rows"] if name in ("ipw", "dr") else weights.sum()
        clicked = terms.by_unit(weights * (terms.reward > 0))
        largest = float(max(weights.max(), clicked.max()))
        low, high = gamma_interval(clicked, largest)
        if name in ("dr", "sndr"):  # the weighted clicks, plus a correction whose expectation is 0
            correction = terms.sample_weight * terms.direct / self._sums["rows"] - weights * terms.predicted
            margin = intervals.Z * float(np.linalg.norm(terms.by_unit(correction - correction.mean())))
            low, high = intervals.combined(value, (float(clicked.sum()), (low, high)), (0, (-margin, margin)))
            # The correction must not take away what the clicks alone leave open.
            high = max(high, gamma_interval(clicked[:0], largest)[1])
        return min(max(low, 0.0), 1.0), min(high, 1.0)

    def _difference(self) -> Interval:
        """A click counts for the candidate or against it, by whether its weight is above the mean."""
        sums, is_clicked = self._sums, self._terms.reward > 0
        gaps = self._weights("ipw") / sums["weight"] - self._weights("logged") / sums["rows"]
        parts, clicked = [], self._terms.by_unit(gaps * is_clicked)
        for sign in (1, -1):
            amounts = (sign * clicked).clip(0)
            low, high = gamma_interval(amounts, float(max((sign * gaps).max(), amounts.max())))
            parts.append((sign * float(amounts.sum()), (low, high) if sign > 0 else (-high, -low)))
        return intervals.combined(self._values["difference"], *parts)
