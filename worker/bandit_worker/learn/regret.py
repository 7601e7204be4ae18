"""The reward lost so far against the best live arm at each time."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table


class Regrets(NamedTuple):
    """[epoch] The reward lost in each."""

    of_traffic: Floats
    of_even_split: Floats
    """Had the same impressions been shared evenly among the live arms."""


def estimated_regrets(
    shown: Floats, visibility: Floats, means: Floats, first: Ints, last: Ints, arms: Table
) -> Regrets:
    """`shown` is [epoch, arm, position] and `means` [epoch, arm]. Arms are live from their first showing."""
    ever = np.flatnonzero(arms["first_seen"] <= arms["served_until"])
    if not len(ever) or not len(shown):
        return Regrets(*np.zeros((2, len(shown))))
    means = np.broadcast_to(means, shown.shape[:2])
    starts = np.maximum(arms["first_seen"][ever], first[:, None])
    ends = np.minimum(arms["served_until"][ever], last[:, None])
    live = ((ends - starts + 1) / (last - first + 1)[:, None]).clip(0, 1)

    # The best live arms fill the positions in order, each for as much of an epoch as it is live.
    order = np.argsort(-means[:, ever], axis=1)
    ranked, live = np.take_along_axis(means[:, ever], order, axis=1), np.take_along_axis(live, order, axis=1)
    filled, lost = np.cumsum(live, axis=1), np.zeros((2, len(shown)))
    average = (live * ranked).sum(axis=1) / np.maximum(filled[:, -1], 1e-300)
    for rank, factor in enumerate(visibility):
        leads = np.diff((filled - rank).clip(0, 1), axis=1, prepend=0)
        covered = leads.sum(axis=1)
        best = (leads * ranked).sum(axis=1) / np.maximum(covered, 1e-300)
        noticed = shown[:, :, rank] * (factor * (covered > 0))[:, None]
        lost += ((best[:, None] - means) * noticed).sum(axis=1), (best - average) * noticed.sum(axis=1)
    return Regrets(*lost.clip(0))
