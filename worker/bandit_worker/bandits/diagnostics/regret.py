"""The reward lost so far: E[Σ impressions × position bias × (the best live arm's mean - the shown arm's)].

The expectation is over trajectories of the arms' means, drawn from the posterior. The maximum of the
posterior means would miss every chance that another arm was the best, and so read too low.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.models import adaptive
from bandit_worker.bandits.models.change import has_changed
from bandit_worker.bandits.models.observations import Fit, Observations
from bandit_worker.bandits.models.weighted import weighted_quantile
from bandit_worker.columns.kernel import Bools, Floats, Ints, Table, inlined, kernel

_TAIL = 0.05
# The more arms, the fewer draws, down to one for each tail.
_LEAST_DRAWS, _MOST_DRAWS, _ARMS_WITH_LEAST_DRAWS = 20, 80, 2000
_MOST_CUTS = 128


class Regrets(NamedTuple):
    """[epoch] The posterior expectation of the reward lost in each."""

    of_traffic: Floats
    of_even_split: Floats
    """Had the same impressions been shared evenly among the live arms."""
    interval: tuple[float, float] | None = None
    """The central 90% of the posterior of the traffic's whole regret."""
    gain_variance: float = 0.0
    """The posterior variance of the whole difference between the two regrets."""


def estimated_regrets(
    seen: Observations, fit: Fit, shown: Floats, position_bias: Floats, first: Ints, last: Ints, arms: Table
) -> Regrets:
    """`fit` is the policy's, with nothing forgotten, and `shown` is [epoch, arm, position].

    An arm is live from its `first_seen` to its `served_until`.
    """
    # Before the first amount, there is no unit in which to measure a loss.
    if not shown.any() or (seen.settings.reward == "gaussian" and not seen.squares.any()):
        return Regrets(np.zeros(len(shown)), np.zeros(len(shown)), (0.0, 0.0))
    draws = min(_LEAST_DRAWS * (1 + _ARMS_WITH_LEAST_DRAWS // len(arms)), _MOST_DRAWS)
    # A policy may hold the means constant, and its prior may be far too wide. Both would bias the regret.
    draw = fit.draw_trajectories or partial(adaptive.draw_trajectories, seen, may_change=has_changed(seen))
    past = draw(draws)
    lost, work = np.zeros((2, len(shown), draws)), np.empty((len(position_bias) + 2, draws))
    _add_losses(shown * position_bias, past.means, past.periods, *_spans(first, last, arms), work, lost)
    np.maximum(lost, 0, out=lost)
    (of_traffic, of_even_split), totals = lost @ past.weights, lost[0].sum(axis=0)
    # The ends are the last draws that lie wholly in the tails.
    tail = max(_TAIL - past.weights.max(), 0) + 1e-9
    low, high = (sign * weighted_quantile(sign * totals, past.weights, tail) for sign in (1, -1))
    # A slight chance of a great loss can put the expectation outside the central 90%.
    expected = float(of_traffic.sum())
    gains = lost[1].sum(axis=0) - totals
    variance = float((gains - gains @ past.weights) ** 2 @ past.weights)
    return Regrets(of_traffic, of_even_split, (min(low, expected), max(high, expected)), variance)


def _spans(first: Ints, last: Ints, arms: Table) -> tuple[Ints, Floats, Bools]:
    """Cuts epochs where arms come and go. Gives each span's epoch, its share of that, and its live arms."""
    cuts = np.concatenate([arms["first_seen"], np.minimum(arms["served_until"], last[-1]) + 1])
    cuts = cuts[(cuts > first[0]) & (cuts <= last[-1])]
    if len(cuts) > _MOST_CUTS:
        cuts = np.unique(cuts)
    starts = np.sort(np.concatenate([first, cuts[:: 1 + len(cuts) // _MOST_CUTS]]))
    epochs, shares = first.searchsorted(starts, side="right") - 1, np.empty(len(starts))
    live = np.empty((len(starts), len(arms)), np.bool_)
    _describe_spans(starts, epochs, first, last, arms, shares, live)
    return epochs, shares, live


@kernel
def _describe_spans(
    starts: Ints, epochs: Ints, first: Ints, last: Ints, arms: Table, shares: Floats, live: Bools
) -> None:
    for span, epoch in enumerate(epochs):
        end = last[epoch] + 1 if span + 1 == len(starts) else min(last[epoch] + 1, starts[span + 1])
        length = max(end - starts[span], 0)
        shares[span] = length / (last[epoch] - first[epoch] + 1)
        for index, arm in enumerate(arms):
            live[span, index] = arm["first_seen"] <= starts[span] + length // 2 <= arm["served_until"]


@kernel
def _add_losses(
    examined: Floats,
    means: Floats,
    periods: Ints,
    epochs: Ints,
    shares: Floats,
    live: Bools,
    work: Floats,
    lost: Floats,
) -> None:
    """The best live arms fill the positions in order. `lost` is [traffic or even split, epoch, draw]."""
    best, spare, live_total = work[:-2], work[-2], work[-1]
    for span, epoch in enumerate(epochs):
        if shares[span] == 0:
            continue
        now, live_arms = means[periods[epoch]], 0
        best[:], live_total[:] = -np.inf, 0.0
        for arm in range(len(now)):
            if live[span, arm]:
                live_arms += 1
                _insert(now[arm], best, spare, live_total)
        for position in range(min(len(best), live_arms)):
            total = 0.0
            for arm in range(len(now)):
                count = shares[span] * examined[epoch, arm, position]
                if count > 0:
                    total += count
                    for draw in range(len(spare)):
                        lost[0, epoch, draw] += count * (best[position, draw] - now[arm, draw])
            for draw in range(len(spare)):
                lost[1, epoch, draw] += total * (best[position, draw] - live_total[draw] / live_arms)


@inlined
def _insert(means: Floats, best: Floats, spare: Floats, total: Floats) -> None:
    """Adds an arm's draws to `total`, and sorts them into the [position, draw] highest so far."""
    for draw in range(len(means)):
        spare[draw] = means[draw]
        total[draw] += means[draw]
    for position in range(len(best)):
        for draw in range(len(means)):
            held, offered = best[position, draw], spare[draw]
            best[position, draw], spare[draw] = max(held, offered), min(held, offered)
