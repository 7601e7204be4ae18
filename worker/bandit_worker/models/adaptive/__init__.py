"""Arms that share a prior and a common level, and may drift or jump. docs/adaptive.md explains it."""

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.adaptive.belief import Belief, believe
from bandit_worker.models.adaptive.counts import Counts, as_counts
from bandit_worker.models.adaptive.overtaking import probes
from bandit_worker.models.observations import Fit, Observations, Prospects
from bandit_worker.models.posteriors import Beta, Gamma, Posterior, Student

# An experiment that has only begun is expected to last until every arm has had this many.
_COUNTS_IN_FIRST_LOOK = 8


def fit(seen: Observations) -> Fit:
    data = as_counts(seen)
    belief = believe(seen, data)
    return Fit(
        posterior=_matching(seen, data, belief.means, belief.own_variances + belief.shared_variances),
        past_means=data.origin + belief.past_means[data.periods],
        contrasts=_matching(seen, data, belief.means, belief.own_variances),
        prospects=_prospects(seen, data, belief),
    )


def _prospects(seen: Observations, data: Counts, belief: Belief) -> Prospects:
    noise = data.dispersion * belief.means
    worth = noise / belief.own_variances + data.pending
    first_look = _COUNTS_IN_FIRST_LOOK * noise[seen.served].sum() / (data.mean * data.unit) ** 2
    traffic = seen.impressions.sum(axis=0) @ seen.served + first_look
    # The square root of a Gamma variable has little skew, and a variance that its mean does not affect.
    deviations = np.sqrt(data.dispersion / worth) / 2
    return Prospects(np.sqrt(belief.means), deviations, traffic / worth, probes(seen, data, belief))


def _matching(seen: Observations, data: Counts, means: Floats, variances: Floats) -> Posterior:
    """The reward's usual family, with these moments."""
    if seen.settings.reward == "poisson":
        return Gamma(means**2 / variances, means / variances)
    if seen.settings.reward == "gaussian":
        return Student(
            data.origin + means, np.sqrt(variances), np.full(len(means), 4 + seen.of_served_arms().clicks)
        )
    # Counts know no ceiling, so a rate may come out too near 1, or above it.
    means = np.minimum(means, 1 - np.sqrt(variances).clip(1e-15, 0.5))
    worth = np.maximum(means * (1 - means) / variances - 1, 1)
    return Beta(means * worth, (1 - means) * worth)
