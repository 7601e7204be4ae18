"""The default: a randomised upper confidence bound on the adaptive model. docs/adaptive.md has more.

Among K arms, one with posterior N(m, s²) and horizon ratio h draws from N(m + c s, (0.42 s)²), where
c = 0.2 ln(1 + h) + 0.12 ln(K / 10). Its share is the probability that this exceeds a common threshold.
Where the traffic to come is known, 0.2 and 0.42 become 0.32 and 0.22.
"""

import math

import numpy as np

from bandit_worker.bandits.models import adaptive
from bandit_worker.bandits.models.observations import Fit, Observations
from bandit_worker.bandits.policies.protocol import BasePolicy, CandidateArms
from bandit_worker.columns.kernel import Floats, kernel

_OPTIMISM, _OPTIMISM_FOR_ARMS, _USUAL_ARMS = 0.2, 0.12, 10
_NARROWING = 0.42
# With a known horizon, optimism can do more of the exploring, and chance less.
_OPTIMISM_WITH_HORIZON, _NARROWING_WITH_HORIZON = 0.32, 0.22
_MOST_ROUNDS = 200


class Adaptive(BasePolicy):
    def fit(self, observations: Observations) -> Fit:
        return adaptive.fit(observations)

    def shares(self, arms: CandidateArms) -> Floats:
        assert arms.fit.exploration
        means, deviations, horizon_ratios, forced = (each[arms.columns] for each in arms.fit.exploration)
        # Exploring pays more when little traffic would settle an arm and much would gain (after Lai, 1987).
        # The more arms there are, the likelier it is that a good one had bad luck.
        for_arms = _OPTIMISM_FOR_ARMS * math.log(len(means) / _USUAL_ARMS)
        slope, narrowing = _OPTIMISM, _NARROWING
        if arms.observations.remaining is not None:
            slope, narrowing = _OPTIMISM_WITH_HORIZON, _NARROWING_WITH_HORIZON
        optimism = slope * np.log1p(horizon_ratios) + for_arms
        centres = means + optimism * deviations
        shares = np.ones(len(centres))
        if len(centres) > 1:
            _exceedance_probabilities(centres - centres.max(), narrowing * deviations, shares)
        shares += forced
        return np.asarray(shares / shares.sum())


@kernel
def _exceedance_probabilities(centres: Floats, widths: Floats, shares: Floats) -> None:
    """P(draw > threshold) for each arm, at the threshold where these sum to 1."""
    low, high = math.inf, -math.inf
    for arm in range(len(centres)):
        low, high = min(low, centres[arm] - 8 * widths[arm]), max(high, centres[arm] + 8 * widths[arm])
    threshold = 0.0
    for _ in range(_MOST_ROUNDS):
        excess, density = -1.0, 0.0
        for arm in range(len(centres)):
            score = (threshold - centres[arm]) / (math.sqrt(2) * widths[arm])
            shares[arm] = math.erfc(score) / 2
            excess += shares[arm]
            density += math.exp(-score * score) / (math.sqrt(2 * math.pi) * widths[arm])
        if abs(excess) < 1e-12:
            break
        # Newton's method, or bisection where that would overshoot.
        low, high = (threshold, high) if excess > 0 else (low, threshold)
        threshold += excess / density
        if not low < threshold < high:
            threshold = (low + high) / 2
