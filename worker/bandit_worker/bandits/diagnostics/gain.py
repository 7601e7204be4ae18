"""What the traffic has earned over an even split: the even split's regret less its own.

A bandit favours the arms that were lucky, and their estimates hold that luck, so the difference reads too
high: the winner's curse. The width of the regret's interval measures how far the arms are in doubt, and in
simulation the excess was about half of it. So half is taken off the estimate, and all off the lower limit.
"""

import math

from bandit_worker.bandits.diagnostics.regret import Regrets

_DEVIATIONS = 2.1  # for 95%, when the variance is estimated from as few as 20 draws


def estimate_gain(regrets: Regrets) -> tuple[float, float, float]:
    """The estimate, and the ends of its 95% interval."""
    regret = max(float(regrets.of_traffic.sum()), 0)
    gain, margin = float(regrets.of_even_split.sum()) - regret, _DEVIATIONS * math.sqrt(regrets.gain_variance)
    low, high = regrets.interval or (regret, regret)
    doubt, most = min(high - low, regret), max(gain, 0)
    return gain - min(doubt / 2, most), gain - min(doubt, most) - margin, gain + margin
