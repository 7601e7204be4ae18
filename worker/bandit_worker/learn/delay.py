"""How much of each epoch's clicks has arrived, from the delays seen so far."""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.formats.evidence import DELAY_EDGES

_WITHIN_EPOCH = (np.arange(8) + 0.5) / 8


def delay_curve(delays: Floats, youngest_ages: Ints) -> Floats:
    """The share of clicks that arrive by each bin's upper edge.

    Young impressions can show only short delays. So a bin is compared with the shorter ones only among
    impressions old enough to have shown it (the product-limit estimator of Lynden-Bell, 1971).
    """
    old_enough = youngest_ages[:, None] >= DELAY_EDGES
    in_bin, up_to_bin = (delays * old_enough).sum(axis=0), (delays.cumsum(axis=1) * old_enough).sum(axis=0)
    # One made-up shorter click stops a lone early observation from emptying every bin below it.
    shorter = 1 - in_bin / (up_to_bin + 1)
    return np.append(np.cumprod(shorter[:0:-1])[::-1], 1.0)


def arrived_shares(delays: Floats, first: Ints, last: Ints, click_clock: int, window: int) -> Floats:
    """For each epoch, the share of its clicks expected by now. Exactly 1 once its windows have closed."""
    return shares_by_curve(delay_curve(delays, click_clock - last), first, last, click_clock, window)


def shares_by_curve(curve: Floats, first: Ints, last: Ints, click_clock: int, window: int) -> Floats:
    points = _WITHIN_EPOCH if (last > first).any() else _WITHIN_EPOCH[:1]
    ages = (click_clock - last)[:, None] + (last - first)[:, None] * points
    shares = np.interp(ages, np.minimum(DELAY_EDGES, window), curve)
    return np.asarray(np.where(ages >= window, 1.0, np.where(ages < 0, 0.0, shares)).mean(axis=1))
