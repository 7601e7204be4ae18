"""The reward lost so far against the best live arm at each time."""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table


def estimated_regret(shown: Floats, means: Floats, first: Ints, last: Ints, arms: Table) -> float:
    """`shown` and `means` are [epoch, arm]. An arm is live from its first impression while served."""
    ever = np.flatnonzero(arms["first_seen"] <= arms["served_until"])
    if not len(ever) or not len(shown):
        return 0.0
    means = np.broadcast_to(means, shown.shape)
    starts = np.maximum(arms["first_seen"][ever], first[:, None])
    ends = np.minimum(arms["served_until"][ever], last[:, None])
    live = ((ends - starts + 1) / (last - first + 1)[:, None]).clip(0, 1)

    # An arm is the best for as much of an epoch as it is live and no better arm is.
    order = np.argsort(-means[:, ever], axis=1)
    ranked, live = np.take_along_axis(means[:, ever], order, axis=1), np.take_along_axis(live, order, axis=1)
    leads = -np.diff(np.cumprod(1 - live, axis=1), axis=1, prepend=1)
    covered = leads.sum(axis=1)
    best = (leads * ranked).sum(axis=1) / np.maximum(covered, 1e-300)
    lost = best * shown.sum(axis=1) - (means * shown).sum(axis=1)
    return float(lost[covered > 0].clip(0).sum())
