"""The reward lost so far against the best live arm at each time."""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table


def estimated_regret(
    shown: Floats, visibility: Floats, means: Floats, first: Ints, last: Ints, arms: Table
) -> float:
    """`shown` is [epoch, arm, position] and `means` [epoch, arm]. Arms are live from their first showing."""
    ever = np.flatnonzero(arms["first_seen"] <= arms["served_until"])
    if not len(ever) or not len(shown):
        return 0.0
    means = np.broadcast_to(means, shown.shape[:2])
    starts = np.maximum(arms["first_seen"][ever], first[:, None])
    ends = np.minimum(arms["served_until"][ever], last[:, None])
    live = ((ends - starts + 1) / (last - first + 1)[:, None]).clip(0, 1)

    # The best live arms fill the positions in order, each for as much of an epoch as it is live.
    order = np.argsort(-means[:, ever], axis=1)
    ranked, live = np.take_along_axis(means[:, ever], order, axis=1), np.take_along_axis(live, order, axis=1)
    filled, lost = np.cumsum(live, axis=1), np.zeros(len(shown))
    for rank, factor in enumerate(visibility):
        leads = np.diff((filled - rank).clip(0, 1), axis=1, prepend=0)
        covered = leads.sum(axis=1)
        best = (leads * ranked).sum(axis=1) / np.maximum(covered, 1e-300)
        lost += factor * (covered > 0) * ((best[:, None] - means) * shown[:, :, rank]).sum(axis=1)
    return float(lost.clip(0).sum())
