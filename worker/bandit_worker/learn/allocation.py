"""From a policy's shares to the published weights: warm-up, the floor, pins and the holdout."""

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.policies import Rule
from bandit_worker.policies.contest import Contest


def _with_uniform(shares: Floats, part: float) -> Floats:
    return (1 - part) * shares + part / len(shares)


def allocate(rule: Rule, contest: Contest, is_warming_up: bool) -> Floats:
    """The weights of the contest's arms."""
    settings, names = contest.observations.settings, contest.observations.arms
    weights, is_free = np.zeros(len(contest.arms)), np.ones(len(contest.arms), np.bool_)
    if settings.pinned:
        weights = np.array([settings.pinned.get(names[arm], np.nan) for arm in contest.arms])
        is_free = np.isnan(weights)
    if is_free.any():
        free = contest if is_free.all() else Contest(contest.observations, contest.fit, contest.arms[is_free])
        shares = np.full(len(free.arms), 1 / len(free.arms)) if is_warming_up else rule.shares(free)
        weights[is_free] = max(1 - weights[~is_free].sum(), 0) * _with_uniform(
            shares, settings.exploration_floor
        )
    return _with_uniform(weights / weights.sum(), settings.holdout)
