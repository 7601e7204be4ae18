"""A dynamic Poisson-Gamma model: count[period, arm] ~ Poisson(exposure × level[period] × rate[period, arm]).

The rates share a prior, and they and the level may drift or jump. docs/adaptive.md has all the equations.
"""

from functools import partial

import numpy as np

from bandit_worker.bandits.models.adaptive.candidates import Mixture, fit_candidates, posterior_moments
from bandit_worker.bandits.models.adaptive.change_detection import forced_exploration
from bandit_worker.bandits.models.adaptive.counts import Counts, as_counts
from bandit_worker.bandits.models.adaptive.trajectories import draw_from
from bandit_worker.bandits.models.conjugate import VARIANCE_PSEUDO_CLICKS, pooled_moments
from bandit_worker.bandits.models.observations import Exploration, Findings, Fit, Observations, Trajectories
from bandit_worker.bandits.models.posteriors import Beta, Gamma, Posterior, Student
from bandit_worker.columns.kernel import Floats

_LEAST_SHAPE = 0.5


def fit(seen: Observations) -> Fit:
    data = as_counts(seen)
    mixture = fit_candidates(seen, data)
    moments = posterior_moments(mixture)
    return Fit(
        posterior=_match_moments(seen, data, moments.means, moments.own_variances + moments.shared_variances),
        contrasts=_match_moments(seen, data, moments.means, moments.own_variances),
        # A common cycle begins just like a trend, and exploring then costs more than it saves under fatigue.
        exploration=_exploration(seen, data, mixture.without_trends()),
        draw_trajectories=partial(draw_from, mixture, seen, data),
    )


def draw_trajectories(seen: Observations, draws: int, may_change: bool) -> Trajectories:
    """For a policy that has another model."""
    data = as_counts(seen, may_change)
    return draw_from(fit_candidates(seen, data, may_change), seen, data, draws)


def finding_of(seen: Observations) -> Findings | None:
    """None if no reward could have arrived yet."""
    served = seen.of_served_arms()
    if (exposure := float(served.exposure.sum())) < 1:
        return None
    data = as_counts(seen)
    mixture, moments = fit_candidates(seen, data), [exposure, 0.0, 0.0, 0.0]
    if served.squares.any():
        grid = mixture.priors.hyperposterior
        mean = float(grid.weights @ grid.means)
        moments[1:] = data.origin + mean, pooled_moments(served).variance, data.cv * mean
    logs = mixture.priors.log_likelihoods, np.array([each.filtered.log_evidence for each in mixture.models])
    finding = Findings(np.array(moments), *(np.exp(each - each.max()) for each in logs))
    return finding if np.isfinite(np.concatenate(finding)).all() else None


def _exploration(seen: Observations, data: Counts, mixture: Mixture) -> Exploration:
    moments = posterior_moments(mixture)
    sample_size = data.dispersion * moments.means / moments.own_variances + data.pending
    # The square root stabilises a Gamma variable's variance, at about mean / (4 shape + 1).
    # The 1 matters near zero, where a slight chance of a jump is nearly all of the variance.
    deviations = np.sqrt(moments.means / (4 * moments.means * sample_size / data.dispersion + 1))
    horizon = seen.impressions.sum(axis=0) @ seen.served if seen.remaining is None else seen.remaining
    forced = forced_exploration(seen, data, mixture, moments)
    return Exploration(np.sqrt(moments.means), deviations, horizon / sample_size, forced)


def _match_moments(seen: Observations, data: Counts, means: Floats, variances: Floats) -> Posterior:
    """Moment matching to the reward's conjugate family, with no shape so low that it piles up at a bound."""
    if seen.settings.reward == "poisson":
        shapes = np.maximum(means**2 / variances, _LEAST_SHAPE)
        return Gamma(shapes, shapes / means)
    if seen.settings.reward == "gaussian":
        freedom = np.full(len(means), VARIANCE_PSEUDO_CLICKS + seen.of_served_arms().clicks)
        return Student(data.origin + means, np.sqrt(variances), freedom)
    # Counts know no ceiling, so a rate may come out above 1. Laplace's rule of succession bounds it.
    least_misses = np.minimum(np.sqrt(variances), 1 / (seen.exposure.sum(axis=0) + 2))
    means = np.minimum(means, 1 - np.maximum(least_misses, 1e-15))
    sample_size = np.maximum(means * (1 - means) / variances - 1, _LEAST_SHAPE / np.minimum(means, 1 - means))
    return Beta(means * sample_size, (1 - means) * sample_size)
