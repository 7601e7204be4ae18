"""Bayesian regret under a regression: Σ E[maxₐ f(x, a) - f(x, shown)], by Monte Carlo over its posterior."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from bandit_worker.bandits.diagnostics.regret import Regrets
from bandit_worker.bandits.models.regression import RegressionPosterior, predict, square_roots
from bandit_worker.columns.kernel import Bools, Floats, Ints, kernel

_DRAWS, _MOST_GROUPS, _GROUP_PAIRS = 48, 16, 2048
# The posterior takes its prior variances as known. The regret that its variance adds shares their error.
_PRIOR_VARIANCE_ERROR = 0.5
_ROWS_AVERAGED, _ERRORS = 128, 10_007


Draws = Callable[[slice, int, int], Floats]
"""For some rows, which are one of so many groups, [row, the mean and then that group's draws, arm] scores."""


class Comparators(NamedTuple):
    """[row]"""

    positions: Ints
    shown: Ints
    is_live: Bools
    """[row, arm] Whether it could have been shown instead."""


def draws_of_regression(vectors: Floats, posterior: RegressionPosterior) -> Draws:
    @cache
    def coefficients(groups: int) -> Floats:
        noise = _noise(*posterior.coefficients.shape, groups * (_DRAWS // groups))
        drawn = posterior.coefficients + (square_roots(posterior.covariances) @ noise).transpose(2, 0, 1)
        return drawn.reshape(groups, -1, *drawn.shape[1:])

    def draws(rows: slice, group: int, groups: int) -> Floats:
        drawn = np.concatenate([posterior.coefficients[None], coefficients(groups)[group]])
        return (vectors[rows] @ drawn.reshape(-1, vectors.shape[1]).T).reshape(-1, *drawn.shape[:2])

    return draws


def draws_of_scores(means: Floats, stds: Floats, rows: slice, group: int, groups: int) -> Floats:
    """From [row, arm] moments. An arm's error is taken to be the same wherever the winner is."""
    means, stds, arms = means[rows], stds[rows], means.shape[1]
    noise = _noise(_ERRORS, 1, groups * (_DRAWS // groups))[:, 0, group::groups]
    errors = np.hstack([0 * noise[:, :1], noise])[
        (np.arange(arms) + arms * means.argmax(axis=1)[:, None]) % _ERRORS
    ]
    return np.asarray(means[:, None] + stds[:, None] * errors.transpose(0, 2, 1))


def expected_gaps(
    rows: Comparators, weights: Floats, draws: Draws, is_logistic: bool
) -> tuple[Floats, Floats]:
    """[the shown arm or an even split, row] weighted losses, and the variances of the regret and of the gain.

    Every draw on every row would be slow. So the rows are dealt into groups, which share out the draws.
    """
    count, arms = rows.is_live.shape
    groups = min(1 + count * arms // _GROUP_PAIRS, _MOST_GROUPS, count)
    gaps, totals = np.zeros((2, count)), np.empty((2, groups, 1 + _DRAWS // groups))
    scratch = np.empty(arms, np.int64), np.empty(arms)
    for group in range(groups):
        members = slice(group, None, groups)
        means = np.ascontiguousarray(predict(draws(members, group, groups), is_logistic))
        losses = np.zeros((2, *means.shape[:2]))
        own = rows.positions[members].copy(), rows.shown[members].copy(), rows.is_live[members].copy()
        _fill_losses(*own, means, *scratch, losses)
        gaps[:, members] = losses[:, :, 1:].mean(axis=2) * weights[members]
        totals[:, group] = weights[members] @ losses
    totals[1] -= totals[0]
    variances = np.var(groups * totals[:, :, 1:], axis=2, ddof=1).mean(axis=1)
    variances[0] += (_PRIOR_VARIANCE_ERROR * (gaps[0].sum() - sum(totals[0, :, 0]))) ** 2
    return gaps, variances


def regrets_by_epoch(gaps: Floats, variances: Floats, shown: Floats) -> Regrets:
    """From `expected_gaps` in order of time, and [epoch] impressions. A short epoch may have no row."""
    count = gaps.shape[1]
    knots = np.linspace(0, count, count // _ROWS_AVERAGED + 2).astype(np.int64)
    ends = np.append(0, count * shown.cumsum() / max(shown.sum(), 1))
    of_traffic, of_even_split = (
        np.diff(np.interp(ends, knots, np.append(0, each.cumsum())[knots])) for each in gaps
    )
    of_regret, of_gain = variances.tolist()
    return Regrets(of_traffic, of_even_split, _interval(float(of_traffic.sum()), of_regret), of_gain)


def _interval(mean: float, variance: float) -> tuple[float, float]:
    """The central 90% of a gamma distribution, since regret is skewed and never negative."""
    if mean <= 1e-3 * variance**0.5 or variance <= (1e-9 * mean) ** 2:
        return max(mean, 0.0), max(mean, 0.0) + 2 * variance**0.5
    low, high = special.gammaincinv(mean**2 / variance, [0.05, 0.95]) * variance / mean
    return float(low), max(float(high), mean)


@lru_cache(8)
def _noise(*shape: int) -> Floats:
    """[arm, entry, draw]. The seed is fixed, so that the same evidence gives the same policy."""
    noise, count = np.random.default_rng(0).standard_normal(shape), shape[2]
    # Centred, or the draws' own mean would shift every estimate the same way.
    return np.asarray((noise - noise.mean(axis=2, keepdims=True)) * (count / (count - 1)) ** 0.5)


@kernel
def _fill_losses(
    positions: Ints, shown: Ints, is_live: Bools, means: Floats, live: Ints, top: Floats, losses: Floats
) -> None:
    """`means` is [row, draw, arm]. The best slate has the second best live arm second, and so on."""
    for index, position in enumerate(positions):
        count = 0
        for arm in range(is_live.shape[1]):
            if is_live[index, arm]:
                live[count] = arm
                count += 1
        rank = min(max(position, 1), count)
        for draw in range(means.shape[1] if count else 0):
            total = 0.0
            for place in range(rank):
                top[place] = -np.inf
            for at in range(count):
                mean = means[index, draw, live[at]]
                total += mean
                for place in range(rank):
                    top[place], mean = max(top[place], mean), min(top[place], mean)
            losses[0, index, draw] = top[rank - 1] - means[index, draw, shown[index]]
            losses[1, index, draw] = top[rank - 1] - total / count
