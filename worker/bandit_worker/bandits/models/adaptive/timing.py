"""The common level inside a period, where the arms were not all shown at the same times.

Sums over a period hide Simpson's paradox: while the level falls, an arm that is losing traffic looks better
than it is. The history holds no times for each arm, so they are inferred from the periods on either side:
ln(the level that it met / the period's) = the slope of the log level × the mean time of its impressions.
"""

import math

import numpy as np

from bandit_worker.columns.kernel import Floats, kernel

_LEVEL_ROUNDS, _LEVEL_PSEUDO_COUNTS = 4, 10.0
# The standard deviation of the mean time of a minor arm's impressions, as a share of the period.
_TIMING_ERROR = 0.25
_UNEVENNESS = 3
_LEAST_SHARE = 1e-4


def initial_levels(counts: Floats, exposure: Floats, mean: float) -> Floats:
    """[period] The common factor if no arm ever changed, so that a sale does not pass for a good arm."""
    levels = np.ones(len(counts))
    by_period, by_arm = np.maximum(counts.sum(axis=1), 0), np.maximum(counts.sum(axis=0), 0)
    _fit_margins(np.ascontiguousarray(exposure), by_period, by_arm, mean, np.empty(len(by_arm)), levels)
    return levels


@kernel
def _fit_margins(
    exposure: Floats, by_period: Floats, by_arm: Floats, mean: float, rates: Floats, levels: Floats
) -> None:
    """Iterative proportional fitting (Deming and Stephan, 1940), with a few pseudo-counts."""
    for _ in range(_LEVEL_ROUNDS):
        for arm in range(len(rates)):
            expected = 1 / mean
            for period in range(len(levels)):
                expected += levels[period] * exposure[period, arm]
            rates[arm] = (by_arm[arm] + 1) / expected
        for period in range(len(levels)):
            expected = _LEVEL_PSEUDO_COUNTS
            for arm in range(len(rates)):
                expected += rates[arm] * exposure[period, arm]
            levels[period] = (by_period[period] + _LEVEL_PSEUDO_COUNTS) / expected


def timing_of(shown: Floats, levels: Floats) -> tuple[Floats, Floats]:
    """[period, arm] ln(the level met / the period's), and its standard error. Time is measured in traffic."""
    offsets, errors = np.zeros(shown.shape), np.zeros(shown.shape)
    if len(levels) >= 3:
        widths = shown.sum(axis=1) + 1e-100
        shares, gaps, logs = shown / widths[:, None], (widths[:-1] + widths[1:]) / 2, np.log(levels)
        _mean_times(shares, np.log(shares + _LEAST_SHARE), widths[:-1] / (2 * gaps), offsets, errors)
        _scale_by_level(logs[1:] - logs[:-1], gaps, widths, offsets, errors)
    return offsets, _TIMING_ERROR * errors


@kernel
def _mean_times(shares: Floats, logs: Floats, boundaries: Floats, times: Floats, unevenness: Floats) -> None:
    """[period, arm] When its impressions came, from -1/2 to 1/2 of the period, and how unevenly, from 0 to 1.

    `boundaries` is where each period ends, from its middle to the next one's. An arm's share is taken to
    change exponentially, from an even split at the start. If it grows by e^b, the mean is near tanh(b/6)/2.
    """
    periods, arms = shares.shape
    at_start = 0
    for share in shares[0]:
        at_start += share > 0
    for arm in range(arms):
        start = math.log((shares[0, arm] > 0) / max(at_start, 1) + _LEAST_SHARE)
        for period in range(periods):
            end = middle = logs[period, arm]
            if period + 1 < periods:
                end += boundaries[period] * (logs[period + 1, arm] - middle)
            times[period, arm] = math.tanh((end - start) / 6) / 2
            # An arm that holds its share, or has nearly all the traffic, meets the level of the period.
            change, start = abs(end - middle) + abs(middle - start), end
            unevenness[period, arm] = math.tanh(_UNEVENNESS * change) * (1 - shares[period, arm])
    for period in range(periods):
        mean = 0.0
        for arm in range(arms):
            mean += times[period, arm] * shares[period, arm]
        for arm in range(arms):
            times[period, arm] -= mean


@kernel
def _scale_by_level(moves: Floats, gaps: Floats, widths: Floats, times: Floats, unevenness: Floats) -> None:
    """Multiplies times by the log level's slope, and unevenness by its swing. `moves` are between periods.

    The slope is 0 beside a jump (van Leer's MC limiter, 1977).
    """
    for period in range(len(widths)):
        last, following = period - 1 if period else 1, period if period < len(moves) else period - 2
        before, after = moves[last] / gaps[last], moves[following] / gaps[following]
        limit = 2 * min(abs(before), abs(after)) * (before * after > 0)
        slope = max(min((before + after) / 2, limit), -limit)
        swing = max(abs(moves[max(period - 1, 0)]), abs(moves[min(period, len(moves) - 1)]))
        for arm in range(times.shape[1]):
            times[period, arm] = max(min(slope * widths[period] * times[period, arm], 1.0), -1.0)
            unevenness[period, arm] *= min(swing, 3.0)
