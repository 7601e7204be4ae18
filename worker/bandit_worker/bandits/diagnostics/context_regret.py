"""Bayesian regret under a regression: Σ E[maxₐ f(x, a) - f(x, shown)], by Monte Carlo over its posterior."""

from functools import lru_cache

import numpy as np
from scipy import special

from bandit_worker.bandits.diagnostics.regret import Regrets
from bandit_worker.bandits.models.regression import RegressionPosterior, predict, square_roots
from bandit_worker.columns.kernel import Floats, Ints, Table, kernel

_DRAWS, _MOST_GROUPS, _GROUP_PAIRS = 48, 16, 2048
# The posterior takes its prior variances as known. The regret that its variance adds shares their error.
_PRIOR_VARIANCE_ERROR = 0.5
_ROWS_AVERAGED = 128


def expected_gaps(
    rows: Table,
    vectors: Floats,
    weights: Floats,
    posterior: RegressionPosterior,
    is_logistic: bool,
    arms: Table,
) -> tuple[Floats, Floats]:
    """[the shown arm or an even split, row] weighted losses, and the variances of the regret and of the gain.

    Every draw on every row would be slow. So the rows are dealt into groups, which share out the draws.
    """
    groups = min(1 + len(rows) * len(arms) // _GROUP_PAIRS, _MOST_GROUPS, len(rows))
    noise = _noise(*posterior.coefficients.shape, groups * (_DRAWS // groups))
    coefficients = posterior.coefficients + (square_roots(posterior.covariances) @ noise).transpose(2, 0, 1)
    gaps, totals = np.zeros((2, len(rows))), np.empty((2, groups, 1 + _DRAWS // groups))
    scratch = np.empty(len(arms), np.int64), np.empty(len(arms))
    for group, share in enumerate(coefficients.reshape(groups, -1, *coefficients.shape[1:])):
        members, drawn = slice(group, None, groups), np.concatenate([posterior.coefficients[None], share])
        means = predict(vectors[members] @ drawn.reshape(-1, vectors.shape[1]).T, is_logistic)
        losses = np.zeros((2, len(means), len(drawn)))
        _fill_losses(rows[members].copy(), means.reshape(len(means), len(drawn), -1), arms, *scratch, losses)
        gaps[:, members] = losses[:, :, 1:].sum(axis=2) / len(share) * weights[members]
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
def _fill_losses(rows: Table, means: Floats, arms: Table, live: Ints, top: Floats, losses: Floats) -> None:
    """`means` is [row, draw, arm]. The best slate has the second best live arm second, and so on."""
    for index, row in enumerate(rows):
        count = 0
        for arm in range(len(arms)):
            if arms[arm]["first_seen"] <= row["time"] <= arms[arm]["served_until"]:
                live[count] = arm
                count += 1
        rank = min(max(row["position"], 1), count)
        for draw in range(means.shape[1] if count else 0):
            total = 0.0
            for place in range(rank):
                top[place] = -np.inf
            for at in range(count):
                mean = means[index, draw, live[at]]
                total += mean
                for place in range(rank):
                    top[place], mean = max(top[place], mean), min(top[place], mean)
            losses[0, index, draw] = top[rank - 1] - means[index, draw, row["arm"]]
            losses[1, index, draw] = top[rank - 1] - total / count
