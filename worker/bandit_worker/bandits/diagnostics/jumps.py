"""Finds an arm whose rate has risen further and faster than tastes change: a bot, or a fault in the logging.

For each moment of the recent past, an arm's rate since then is set against its rate before. The rise that the
other arms share is allowed for, so a sale is no jump. Given the rewards of both spans together, those of the
later one are binomial (Przyborowski and Wilenski, 1940). Amounts count in units of their size.
"""

import math
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats, inlined, kernel

PLAUSIBLE_RISE = 2.5
_SURE = 12.0


class Rise(NamedTuple):
    arm: int
    epoch: int
    """The first of the later span."""
    before: float
    after: float


@inlined
def surprise(score: float, trials: float, rate: float) -> float:
    """Minus the logarithm of Chernoff's bound on a score that far from the rate."""
    score = min(max(score, 1e-9), trials - 1e-9)
    rest = trials - score
    return score * math.log(score / (trials * rate)) + rest * math.log(rest / (trials * (1 - rate)))


def steepest_rise(
    shown: Floats, shares: Floats, rewards: Floats, squares: Floats, earliest: int, plausible: float
) -> Rise | None:
    """The surest that is beyond a `plausible` factor, and starts no sooner than the `earliest` epoch.

    The sums are [epoch, arm], and `shares` is how much of each epoch's reward is due.
    """
    work, found = np.zeros((7, shown.shape[1])), np.zeros(4)
    if not _search(shown, shares, rewards, squares, earliest, plausible, work, found):
        return None
    return Rise(int(found[0]), int(found[1]), float(found[2]), float(found[3]))


@kernel
def _search(
    shown: Floats,
    shares: Floats,
    rewards: Floats,
    squares: Floats,
    earliest: int,
    plausible: float,
    work: Floats,
    found: Floats,
) -> bool:
    exposure, reward, square = work[0], work[1], work[2]
    late_shown, late_exposure, late_reward, expected = work[3], work[4], work[5], work[6]
    epochs, arms, surest = shown.shape[0], shown.shape[1], _SURE
    for epoch in range(epochs):
        for arm in range(arms):
            exposure[arm] += shares[epoch] * shown[epoch, arm]
            reward[arm] += rewards[epoch, arm]
            square[arm] += squares[epoch, arm]
    if reward.sum() <= 0:
        return False
    usual_size = square.sum() / reward.sum()
    for epoch in range(epochs - 1, max(earliest, 1) - 1, -1):
        all_late = all_expected = 0.0
        for arm in range(arms):
            late_shown[arm] += shown[epoch, arm]
            late_exposure[arm] += shares[epoch] * shown[epoch, arm]
            late_reward[arm] += rewards[epoch, arm]
            early, expected[arm] = exposure[arm] - late_exposure[arm], 0.0
            if early >= 1 and reward[arm] > late_reward[arm]:
                expected[arm] = late_exposure[arm] * (reward[arm] - late_reward[arm]) / early
                all_late, all_expected = all_late + late_reward[arm], all_expected + expected[arm]
        for arm in range(arms):
            early, late = exposure[arm] - late_exposure[arm], late_reward[arm]
            if early < 1 or late_shown[arm] < 1 or not 0 < late <= reward[arm] * (1 + 1e-9):
                continue
            if late * early <= plausible * (reward[arm] - late) * late_shown[arm]:
                continue
            others = max(all_late - late * (expected[arm] > 0), 0.0) / usual_size + 1
            shared = (others + 2 * math.sqrt(others)) * usual_size / max(all_expected - expected[arm], 1e-300)
            # All its recent impressions count in full, or an arm whose clicks come sooner would seem to rise.
            odds = plausible * max(shared, 1.0) * late_shown[arm] / early
            size, rate = square[arm] / reward[arm], 1 - 1 / (1 + odds)
            sure = surprise(late / size, reward[arm] / size, rate)
            if late > rate * reward[arm] and sure > surest:
                surest, found[0], found[1] = sure, arm, epoch
                found[2], found[3] = max(reward[arm] - late, 0.0) / early, late / late_shown[arm]
    return surest > _SURE
