"""The default: optimistic, narrow draws from the adaptive model. docs/adaptive.md explains it."""

import numpy as np
from scipy import optimize, special

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.adaptive import fit
from bandit_worker.policies.contest import Contest

__all__ = ["fit", "shares"]

_OPTIMISM = 0.2
_NARROWING = 0.45


def shares(contest: Contest) -> Floats:
    assert contest.fit.prospects
    means, deviations, payoffs = (each[contest.arms] for each in contest.fit.prospects)
    # Doubt is worth more when little traffic would settle it and much would gain (after Lai, 1987).
    centres = means + _OPTIMISM * np.log1p(payoffs) * deviations
    return _chances_above_bar(centres - centres.max(), _NARROWING * deviations)


def _chances_above_bar(centres: Floats, widths: Floats) -> Floats:
    """Each normal draw's chance of clearing the bar that one draw clears on average."""
    if len(centres) == 1:
        return np.ones(1)

    def chances(bar: float) -> Floats:
        return np.asarray(special.ndtr((centres - bar) / widths))

    low, high = (centres - 8 * widths).min(), (centres + 8 * widths).max()
    bar = optimize.brentq(
        lambda bar: chances(bar).sum() - 1, low, high, xtol=1e-12 * widths.min(), disp=False
    )
    return np.asarray(chances(bar) / chances(bar).sum())
