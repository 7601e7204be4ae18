"""Whether an arm could have overtaken the leader unnoticed, and the traffic that finding out deserves.

An arm that gets no traffic cannot show that it has improved, however well the model would follow it. So each
arm has a Shiryaev-Roberts test for a change of that one kind, which takes samples only while it is in doubt.
"""

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.adaptive.belief import Belief
from bandit_worker.models.adaptive.counts import Counts
from bandit_worker.models.observations import Observations

_LEAD_IN_SPREADS = 0.65
_VIGILANCE, _ARMS_WATCHED = 1.6, 6.5
_VIGILANCE_PER_JUMP = 27
_COUNTS_AT_HALF_STAKE = 25_000
# A steep response spends little on arms that the data clear, and follows up a hint at once.
_STEEPNESS = 3


def probes(seen: Observations, data: Counts, belief: Belief) -> Floats:
    """[arm] The traffic that its test asks for, where all other needs together count as 1."""
    arms = seen.served.sum()
    # Among many arms, watching each costs more than it saves, unless some have been seen to jump.
    vigilance = _VIGILANCE / (1 + (arms / _ARMS_WATCHED) ** 4)
    vigilance += _VIGILANCE_PER_JUMP * belief.jumps / (arms + 2)
    # A test costs the same in any experiment, but a small one has less to gain from it.
    size = max(data.counts.sum(axis=0) @ seen.served, 0) * data.unit**2
    stake = size / (size + _COUNTS_AT_HALF_STAKE)
    if seen.settings.reward == "bernoulli":
        stake *= max(1 - data.mean, 0)  # a rate near 1 has little room above it
    odds = (vigilance * stake * _suspicion(seen, data, belief)) ** _STEEPNESS
    return np.asarray(odds / (1 + odds))


def _suspicion(seen: Observations, data: Counts, belief: Belief) -> Floats:
    """[arm] The likelihood ratio of "it has led since then" to the belief, averaged over all past moments."""
    lead = belief.means[seen.served].max() * (1 + _LEAD_IN_SPREADS * belief.spread)
    log_ratios = _log_ratio(data.counts, data.exposure, lead * belief.levels[:, None], belief.running_means)
    # Pending impressions count as if they had turned out as believed, so that no test is paid for twice.
    awaited = data.pending / data.dispersion * _log_ratio(belief.means, 1.0, lead, belief.means)
    since = np.cumsum(log_ratios[::-1], axis=0)[::-1] + awaited
    return np.asarray(data.shares @ np.exp(np.minimum(since, 30)))


def _log_ratio(counts: Floats, exposure: Floats | float, claimed: Floats | float, believed: Floats) -> Floats:
    """Of the Poisson likelihoods under two rates."""
    return np.asarray(counts * np.log(claimed / believed) - exposure * (claimed - believed))
