"""Confidence intervals: a bootstrap for many clicks, and a gamma interval for few."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bandit_worker.columns.kernel import Floats, Ints

Interval = tuple[float, float]

BLOCKS = 1000
ENOUGH_CLICKS = 100
TAIL = 0.025
Z = float(special.ndtri(1 - TAIL))
# Percentiles run narrow on skewed sums, so they are taken a little further out.
_BOOTSTRAP_TAIL = 0.02
_LONGEST_RUN = 16
_RESAMPLES_AT_ONCE = 500


def groups_of(rows: int, groups: int, units: Ints | None) -> NDArray[np.int16]:
    """Keeps each unit's rows together, since they are not independent. The `units` are numbered from 0.

    Without units it assigns short runs: a slate mostly stays together, and each group spans the whole log.
    """
    if units is not None:
        return (units % groups).astype(np.int16)
    run = min(max(rows // BLOCKS, 1), _LONGEST_RUN)
    return np.resize(np.arange(groups, dtype=np.int16).repeat(run), rows)


@lru_cache(maxsize=1)
def _draws(blocks: int, resamples: int, seed: int) -> list[Any]:
    """[resample, block] How often each block is drawn, in pieces."""
    rng, pieces = np.random.default_rng(seed), []
    for start in range(0, resamples, _RESAMPLES_AT_ONCE):
        count = min(resamples - start, _RESAMPLES_AT_ONCE)
        drawn = rng.integers(blocks, size=(count, blocks)) + blocks * np.arange(count)[:, None]
        pieces.append(np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.uint8))
    return pieces


def resampled(sums: dict[str, Floats], resamples: int, seed: int) -> dict[str, Floats]:
    """From each block's sums to each resample's. Drawing blocks costs the same for a log of any length."""
    matrix = np.column_stack(list(sums.values()))
    totals = np.vstack([piece.astype(np.float64) @ matrix for piece in _draws(len(matrix), resamples, seed)])
    return dict(zip(sums, totals.T, strict=True))


def percentiles(values: Floats) -> Interval | None:
    if not np.isfinite(values).all():
        return None
    low, high = np.quantile(values, [_BOOTSTRAP_TAIL, 1 - _BOOTSTRAP_TAIL], method="weibull").tolist()
    return low, high


def effective_count(amounts: Floats) -> float:
    """The effective sample size (Σ|x|)² / Σx² (Kish, 1965)."""
    squares = float(amounts @ amounts)
    return float(np.abs(amounts).sum()) ** 2 / squares if squares else 0.0


def gamma_interval(amounts: Floats, largest: float, tail: float = TAIL) -> Interval:
    """For the expected sum of rare amounts, none above `largest` (Fay and Feuer, 1997).

    The upper end allows for one more of the largest, so it holds even when none was seen.
    """

    def quantile(mean: float, variance: float, level: float) -> float:
        return float(special.gammaincinv(mean**2 / variance, level) * variance / mean) if variance else 0.0

    total, squares = float(amounts.sum()), float(amounts @ amounts)
    return quantile(total, squares, tail), quantile(total + largest, squares + largest**2, 1 - tail)


def combined(value: float, *parts: tuple[float, Interval]) -> Interval:
    """For a sum of independent parts, by the MOVER method (Zou and Donner, 2008)."""
    below, above = (np.linalg.norm([ends[side] - each for each, ends in parts]) for side in (0, 1))
    return value - float(below), value + float(above)
