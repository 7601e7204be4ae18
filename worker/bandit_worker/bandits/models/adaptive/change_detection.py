"""Forced exploration, to detect that an arm with little traffic has overtaken the leader.

Each arm has a Shiryaev-Roberts statistic (Shiryaev, 1963; Roberts, 1966) for a change to a leading rate:
R = Σ_s traffic_s Π_(t ≥ s) p(count_t | that rate) / p(count_t | the filtered mean). Times a hazard rate, it
is the posterior odds of that change. With x = hazard × value × R, the arm asks for x³ / (1 + x³) of traffic.
"""

import numpy as np

from bandit_worker.bandits.models.adaptive.candidates import FilteredMeans, Mixture, Moments, filtered_means
from bandit_worker.bandits.models.adaptive.counts import Counts
from bandit_worker.bandits.models.observations import Observations
from bandit_worker.bandits.models.weighted import weighted_quantile
from bandit_worker.columns.kernel import Floats

_LEAD_IN_DEVIATIONS = 0.35
_HAZARD, _ARMS_AT_HALF_HAZARD = 1.6, 6.5
_HAZARD_PER_JUMP = 27
_COUNTS_AT_HALF_VALUE = 25_000
# A steep response spends little on arms that the data clear, and follows up a hint at once.
_STEEPNESS = 3
_LEVEL_TOLERANCE, _LEVEL_POWER = 0.72, 10


def forced_exploration(seen: Observations, data: Counts, mixture: Mixture, moments: Moments) -> Floats:
    """[arm] Traffic to add to shares that sum to 1."""
    arms, past = seen.served.sum(), filtered_means(mixture)
    jumps = mixture.weights @ [each.dynamics.arm_jumps for each in mixture.models]
    # Among many arms, testing each costs more than it saves, unless some have been seen to jump.
    hazard = _HAZARD / (1 + (arms / _ARMS_AT_HALF_HAZARD) ** 4) + _HAZARD_PER_JUMP * jumps / (arms + 2)
    # A test costs the same in any experiment, but a small one has less to gain from it.
    size = max(data.counts.sum(axis=0) @ seen.served, 0) * data.cv**2
    value = size / (size + _COUNTS_AT_HALF_VALUE) * _level_discount(data, past)
    best = moments.means[seen.served].max()
    if seen.settings.reward == "bernoulli":
        value *= max(1 - best, 0)  # a rate near 1 has little room above it
    changed = best * (1 + _LEAD_IN_DEVIATIONS * mixture.priors.fixed_level.jump_shape**-0.5)
    odds = (hazard * value * _shiryaev_roberts(data, moments, past, changed)) ** _STEEPNESS
    return np.asarray(odds / (1 + odds))


def _level_discount(data: Counts, past: FilteredMeans) -> float:
    """From min(now, lower quartile) / max(now, mean) of the level. A mild daily cycle is tolerated.

    A detection pays off only later, so the rewards of a sale, or before a slump, overstate its value.
    """
    if not (total := data.shares.sum()):
        return 1.0
    quartile = weighted_quantile(past.levels, data.shares, 0.25)
    ratio = min(quartile, 1) / max(data.shares @ past.levels / total, 1)
    return float(min(ratio / _LEVEL_TOLERANCE, 1) ** _LEVEL_POWER)


def _shiryaev_roberts(data: Counts, moments: Moments, past: FilteredMeans, changed: float) -> Floats:
    log_ratios = _log_ratio(data.counts, data.exposure, changed * past.levels[:, None], past.means)
    # Pending impressions count as if they had turned out as expected, so that no test is paid for twice.
    pending = data.pending / data.dispersion * _log_ratio(moments.means, 1.0, changed, moments.means)
    since = np.cumsum(log_ratios[::-1], axis=0)[::-1] + pending
    return np.asarray(data.shares @ np.exp(np.minimum(since, 30)))


def _log_ratio(counts: Floats, exposure: Floats | float, changed: Floats | float, null: Floats) -> Floats:
    """Of the Poisson likelihoods under two rates."""
    return np.asarray(counts * np.log(changed / null) - exposure * (changed - null))
