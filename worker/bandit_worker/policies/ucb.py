"""UCB1 (Auer, Cesa-Bianchi and Fischer, 2002): the highest mean + sqrt(2 ln N / n)."""

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.conjugate import fit, spread
from bandit_worker.policies.contest import Contest, split_among_highest

__all__ = ["fit", "shares"]


def shares(contest: Contest) -> Floats:
    seen = contest.observations
    # Open windows count in full, or an arm would keep its bonus until its clicks came in.
    shown = (seen.impressions.sum(axis=0) + seen.prior_impressions)[contest.arms]
    if not shown.all():
        return split_among_highest(-shown)
    # The formula is for rewards in [0, 1], whose standard deviation is at most a half.
    scale = 1.0 if seen.settings.reward == "bernoulli" else 2 * np.sqrt(spread(seen).variance)
    bonus = scale * np.sqrt(2 * np.log(max(shown.sum(), 1)) / shown)
    return split_among_highest(contest.posterior.mean() + bonus)
