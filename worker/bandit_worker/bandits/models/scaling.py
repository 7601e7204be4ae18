"""Standardises a numeric feature, so that an age and a price need no preparation."""

import math

import numpy as np

from bandit_worker.columns.kernel import Floats

UNKNOWN_SCALE = 1e300  # makes every value 0
_LARGEST = 1e100  # so that squares stay finite
_QUANTILES = (0.01, 0.05, 0.95, 0.99)
_FENCE = 3.0  # in widths of the central 90%


def known(numbers: Floats) -> Floats:
    return np.asarray(numbers[~np.isnan(numbers)].clip(-_LARGEST, _LARGEST))


def center_and_scale(numbers: Floats, fallback: float = 0.0) -> tuple[float, float] | None:
    """The mean and standard deviation of `known` numbers, winsorised at 1% and 99%. None if they never vary.

    Fences, as in Tukey's box plot, also hold in a stand-in such as 99999 that makes up a few percent. If
    only outliers vary, the scale is `fallback`, or else the range.
    """
    ordered = np.sort(numbers)
    if not len(ordered) or ordered[0] == ordered[-1]:
        return None
    least, low, high, most = (float(ordered[round(each * (len(ordered) - 1))]) for each in _QUANTILES)
    reach = _FENCE * (high - low) or np.inf
    usual = ordered.clip(max(least, low - reach), min(most, high + reach))
    center = float(usual.sum()) / len(usual)
    if usual[0] == usual[-1]:
        return center, fallback or float(ordered[-1] - ordered[0])
    scale = math.sqrt(np.square(usual - center).sum() / len(usual))
    return (center, scale) if scale else None
