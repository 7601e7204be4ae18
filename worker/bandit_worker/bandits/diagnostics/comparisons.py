"""Confidence sequences for each arm's lift over the control. docs/comparisons.md has the equations.

The sums come from strata, short spans of time at one position, with the weights of Mantel and Haenszel
(1959). The boundary is the normal mixture of Waudby-Smith et al. (arXiv:2103.06476). The two means' limits
are combined into a ratio's by the method of variance estimates recovery (Donner and Zou, 2012).
"""

import math

from bandit_worker.columns.kernel import Floats, inlined, kernel

ERROR_RATE = 0.05
ARM_SIDE, CONTROL_SIDE = range(2)
# For impressions with the weight w and the reward y: Σ w, Σ w², Σ w y, Σ w² y, Σ w² |y| and Σ w² y².
WEIGHT, WEIGHT_2, REWARD, REWARD_2, MAGNITUDE_2, SQUARE_2 = range(6)
MOMENTS = 6

_MIXTURE_REWARDS = 50  # the boundary is tightest near ten times this many
_PSEUDO_REWARDS = 3  # in each variance, which is then above 0 even if all rewards are equal
_LEAST_OLD_SHARE = 0.1  # of an arm's impressions, to tell the rate of rewards at a delay
_LEAST_ARRIVED = 1e-6
_FURTHEST_END = 10  # times the ratio, or times 1. An end beyond it comes of dividing by almost 0.


@kernel
def estimate_arrived(shown: Floats, rewards: Floats, last_bin: int, arrived: Floats) -> None:
    """[arm, age] The share of an impression's rewards that has come by that age.

    `shown` counts impressions by age, and `rewards` by delay, in the same bins of half an octave. The window
    ends in `last_bin`, and the last age is for closed windows. A bin's rate is its rewards over the
    impressions that are old enough. Past the delays seen, the sum is taken to grow as in its last octave.
    """
    for arm in range(len(shown)):
        older = total = shown[arm].sum()
        so_far = half_octave_ago = octave_ago = 0.0
        seen = 0
        while seen <= last_bin and total > 0:
            old_enough = older - shown[arm, seen] / 2
            if old_enough < _LEAST_OLD_SHARE * total:
                break
            rate = max(rewards[arm, seen], 0.0) / old_enough
            arrived[arm, seen] = so_far + rate / 2
            octave_ago, half_octave_ago, so_far = half_octave_ago, so_far, so_far + rate
            older -= shown[arm, seen]
            seen += 1
        if so_far == 0:
            if rewards[arm].sum() <= 0:
                arrived[arm] = 1.0
                continue
            so_far = 1.0
        # At the steepest, delays are uniform.
        growth = math.sqrt(so_far / max(octave_ago, so_far / 2))
        for age in range(seen, last_bin + 1):
            arrived[arm, age] = so_far * (1 + growth) / 2
            so_far *= growth
        for age in range(arrived.shape[1]):
            arrived[arm, age] = arrived[arm, age] / so_far if age <= last_bin else 1.0


@kernel
def estimate_lifts(
    sums: Floats, arrived: Floats, control: int, error_rate: float, is_signed: bool, lifts: Floats
) -> None:
    """`lifts` gets [arm, (lift, low, high)]. An end that the data do not bound is infinite.

    `sums` is [arm, age, side, moment], and is overwritten. Rewards that are still to come may all be one
    side's, so they widen the interval. Young impressions are left out where that makes it narrower.
    """
    for arm in range(len(sums)):
        lifts[arm, 0], lifts[arm, 1], lifts[arm, 2] = math.nan, -math.inf, math.inf
        older, narrowest, weight_arrived = -1, math.inf, 0.0
        for age in range(sums.shape[1] - 1, -1, -1):
            pair = sums[arm, age]
            if pair[ARM_SIDE, WEIGHT] <= 0:
                continue
            weight_arrived += pair[ARM_SIDE, WEIGHT] * min(arrived[arm, age], arrived[control, age])
            if older >= 0:
                for side in range(2):
                    for moment in range(MOMENTS):
                        pair[side, moment] += sums[arm, older, side, moment]
            older, share = age, max(min(weight_arrived / pair[ARM_SIDE, WEIGHT], 1.0), _LEAST_ARRIVED)
            size = max(_reward_size(pair[ARM_SIDE]), _reward_size(pair[CONTROL_SIDE]))
            if size <= 0:
                continue
            # The pair's information, as a number of equal rewards, and the boundary there in deviations.
            rewards = (
                pair[ARM_SIDE, WEIGHT] ** 2
                * (pair[ARM_SIDE, MAGNITUDE_2] + pair[CONTROL_SIDE, MAGNITUDE_2])
                / (size * (pair[ARM_SIDE, WEIGHT_2] + pair[CONTROL_SIDE, WEIGHT_2]) ** 2)
            )
            z = boundary(rewards, error_rate)
            width = z / math.sqrt(rewards) - math.log(share)
            if width < narrowest:
                narrowest = width
                lifts[arm, 0], lifts[arm, 1], lifts[arm, 2] = _lift(pair, size, z, share, is_signed)


@inlined
def boundary(rewards: float, error_rate: float) -> float:
    """How many standard deviations a sum ever strays, with that probability at most."""
    time = rewards / _MIXTURE_REWARDS
    return math.sqrt((1 + 1 / time) * math.log((1 + time) / error_rate**2))


@inlined
def _reward_size(sums: Floats) -> float:
    return float(sums[SQUARE_2] / sums[MAGNITUDE_2]) if sums[MAGNITUDE_2] > 0 else 0.0


@inlined
def _mean_and_reach(sums: Floats, size: float, z: float, is_signed: bool) -> tuple[float, float, float]:
    """The mean, and how far its limits are below and above it.

    A side with few rewards has not seen the tail, so `size` is the larger of the two sides'.
    """
    weight, mean = sums[WEIGHT], sums[REWARD] / sums[WEIGHT]
    step = size * sums[WEIGHT_2] / weight**2  # what one more reward does to the mean
    squares = size * sums[MAGNITUDE_2] - 2 * mean * sums[REWARD_2] + mean**2 * sums[WEIGHT_2]
    margin = z * math.sqrt(max(squares, 0.0) / weight**2 + _PSEUDO_REWARDS * step**2)
    # A higher mean would have a higher variance, as in Wilson's interval.
    above = z**2 * step / 2 + math.sqrt(margin**2 + (z**2 * step / 2) ** 2)
    if is_signed:
        return mean, above, above
    # A sum of few positive rewards is skewed, and its cube root is not (Wilson and Hilferty, 1931).
    return mean, mean * (1 - (1 - margin / max(3 * mean, margin)) ** 3), above


@inlined
def _lift(pair: Floats, size: float, z: float, arrived: float, is_signed: bool) -> tuple[float, float, float]:
    arm, arm_below, arm_above = _mean_and_reach(pair[ARM_SIDE], size, z, is_signed)
    control, below, above = _mean_and_reach(pair[CONTROL_SIDE], size, z, is_signed)
    if is_signed and abs(control) <= below:
        return math.nan, -math.inf, math.inf
    # The roots in r of (arm - r control)² = the arm's reach² + r² the control's reach².
    product, leading = arm * control, control**2 - below**2
    root = math.sqrt(max(product**2 - (arm**2 - arm_above**2) * leading, 0.0))
    high = (product + root) / leading if leading > 0 else math.inf
    if is_signed:
        low = (product - root) / leading
    elif arm > arm_below:
        constant = arm**2 - arm_below**2
        low = constant / (product + math.sqrt(max(product**2 - constant * (control**2 - above**2), 0.0)))
    else:
        low = 0.0
    low, high = min(low * arrived, low / arrived), max(high * arrived, high / arrived)
    furthest = _FURTHEST_END * (max(abs(arm / control), 1.0) if control else 1.0)
    low, high = low if low >= -furthest else -math.inf, high if high <= furthest else math.inf
    if control < 0:  # more is still a lift above 0
        return 1 - arm / control, 1 - high, 1 - low
    return arm / control - 1 if control else math.nan, low - 1, high - 1
