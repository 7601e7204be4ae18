"""The textbook models: each arm has one mean, with a conjugate prior."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.observations import Fit, Observations
from bandit_worker.models.posteriors import Beta, Gamma, Posterior, Student

_CLICKS_BEHIND_VARIANCE = 4


class Spread(NamedTuple):
    """One impression's reward, over all arms. It sets the scale of the priors for counts and amounts."""

    mean: float
    variance: float
    impressions_per_click: float


def spread(seen: Observations) -> Spread:
    exposure, squares = float(seen.exposure.sum()), float(seen.squares.sum())
    if not squares or not exposure:
        return Spread(1.0 if seen.settings.reward == "poisson" else 0.0, 1.0, 1.0)
    mean = float(seen.reward.sum()) / exposure
    # The first few rewards may all be equal; later, rounding limits what can be told.
    least_variance = squares / exposure * max(1 / (1 + exposure) ** 2, 1e-14)
    variance = max(squares / exposure - mean * mean, least_variance)
    return Spread(mean, variance, max(exposure / max(seen.clicks, 1), 1))


def dispersion(pooled: Spread) -> float:
    """Variance over mean of a count: 1 if it is truly Poisson, more if rewards come in lumps."""
    click_size = pooled.mean * pooled.impressions_per_click
    return max(pooled.variance / pooled.mean, min(click_size, 1))


def fit(seen: Observations) -> Fit:
    exposure, reward, squares = (each.sum(axis=0) for each in (seen.exposure, seen.reward, seen.squares))
    posterior: Posterior
    if seen.settings.reward == "bernoulli":
        posterior = Beta(1 + reward, 1 + np.maximum(exposure - reward, 0))
    elif seen.settings.reward == "poisson":
        pooled = spread(seen)
        lump = dispersion(pooled)
        posterior = Gamma(1 + reward / lump, 1 / pooled.mean + exposure / lump)
    else:
        posterior = _normal_inverse_gamma(exposure, reward, squares, spread(seen))
    return Fit(posterior, posterior.mean()[None])


def _normal_inverse_gamma(exposure: Floats, reward: Floats, squares: Floats, pooled: Spread) -> Student:
    weight = 1 + exposure
    location = (pooled.mean + reward) / weight
    # An arm with no sale yet has not shown that its variance is small, so the prior on it is worth
    # a few sales, however many impressions that takes.
    prior_freedom = _CLICKS_BEHIND_VARIANCE * pooled.impressions_per_click
    scatter = np.maximum(squares + pooled.mean**2 - weight * location**2, 0)
    freedom = prior_freedom + exposure
    return Student(location, np.sqrt((prior_freedom * pooled.variance + scatter) / freedom / weight), freedom)
