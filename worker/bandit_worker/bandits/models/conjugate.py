"""One mean for each arm, with a conjugate prior (Gelman et al., Bayesian Data Analysis).

For a prior with mean m and a strength of w impressions, n impressions, reward r and dispersion φ:

    bernoulli  Beta(m w + r, (1 - m) w + n - r)
    poisson    Gamma((m w + r) / φ, (w + n) / φ)
    gaussian   Student's t around (m w + r) / (w + n), from a normal-inverse-gamma prior
"""

from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.models.observations import Fit, Observations
from bandit_worker.bandits.models.posteriors import Beta, Gamma, Posterior, Student
from bandit_worker.columns.kernel import Floats

VARIANCE_PSEUDO_CLICKS = 4


class PooledMoments(NamedTuple):
    """One impression's reward, over all arms. It sets the scale of the priors for counts and amounts."""

    mean: float
    variance: float
    impressions_per_click: float


def pooled_moments(seen: Observations) -> PooledMoments:
    exposure, squares = float(seen.exposure.sum()), float(seen.squares.sum())
    if not squares or not exposure:
        given = seen.prior_means[seen.prior_impressions > 0]
        if seen.settings.reward == "poisson":
            mean = float(given.mean()) if len(given) else 1.0
            return PooledMoments(mean, mean, 1.0)
        if len(given):
            return PooledMoments(float(given.mean()), float(np.mean(given**2)) or 1.0, 1.0)
        return PooledMoments(0.0, 1.0, 1.0)
    mean = float(seen.reward.sum()) / exposure
    # The first few rewards may all be equal; later, rounding limits what can be told.
    least_variance = squares / exposure * max(1 / (1 + exposure) ** 2, 1e-14)
    variance = max(squares / exposure - mean * mean, least_variance)
    return PooledMoments(mean, variance, max(exposure / max(seen.clicks, 1), 1))


def dispersion(pooled: PooledMoments) -> float:
    """Variance over mean of a count: 1 if it is truly Poisson, more if it is overdispersed."""
    click_size = pooled.mean * pooled.impressions_per_click
    return max(pooled.variance / pooled.mean, min(click_size, 1))


def fit(seen: Observations) -> Fit:
    exposure, reward, squares = (each.sum(axis=0) for each in (seen.exposure, seen.reward, seen.squares))
    has_prior, pooled = seen.prior_impressions > 0, pooled_moments(seen)

    def prior(usual_mean: float, usual_impressions: float) -> tuple[Floats, Floats]:
        means = np.where(has_prior, seen.prior_means, usual_mean)
        return means, np.where(has_prior, seen.prior_impressions, usual_impressions)

    posterior: Posterior
    if seen.settings.reward == "bernoulli":
        mean, strength = prior(0.5, 2)
        posterior = Beta(mean * strength + reward, (1 - mean) * strength + np.maximum(exposure - reward, 0))
    elif seen.settings.reward == "poisson":
        phi = dispersion(pooled)
        mean, strength = prior(pooled.mean, phi / pooled.mean)
        posterior = Gamma((mean * strength + reward) / phi, (strength + exposure) / phi)
    else:
        mean, strength = prior(pooled.mean, 1)
        posterior = _normal_inverse_gamma(mean, strength, exposure, reward, squares, pooled)
    return Fit(posterior)


def _normal_inverse_gamma(
    mean: Floats, strength: Floats, exposure: Floats, reward: Floats, squares: Floats, pooled: PooledMoments
) -> Student:
    weight = strength + exposure
    location = (strength * mean + reward) / weight
    # An arm with no sale yet has not shown that its variance is small, so the prior on it has the
    # strength of a few sales, however many impressions that takes.
    prior_freedom = VARIANCE_PSEUDO_CLICKS * pooled.impressions_per_click
    scatter = np.maximum(squares + strength * mean**2 - weight * location**2, 0)
    freedom = prior_freedom + exposure
    return Student(location, np.sqrt((prior_freedom * pooled.variance + scatter) / freedom / weight), freedom)
