"""Several accounts of how rewards change, averaged by how well each predicted the history."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats
from bandit_worker.models.adaptive.counts import Counts
from bandit_worker.models.adaptive.prior import Priors, learn_priors
from bandit_worker.models.adaptive.tracking import Dynamics, Evidence, Paths, Starts, follow
from bandit_worker.models.observations import Observations

# Each with its weight before any data. The level has a fine grid, since what it fails to explain is
# blamed on the arms, and that costs exploration.
_ACCOUNTS = {
    Dynamics(): 1.0,
    Dynamics(level_drift=0.005, level_jumps=0.5): 0.13,
    Dynamics(level_drift=0.05, level_jumps=0.5): 0.1,
    Dynamics(level_drift=0.3, level_jumps=1.0): 0.25,
    Dynamics(level_drift=2.0, level_jumps=3.0): 0.12,
    Dynamics(arm_jumps=0.15): 0.05,
    Dynamics(arm_jumps=0.7): 0.015,
    Dynamics(arm_drift=0.045): 0.07,
    Dynamics(level_drift=0.02, level_jumps=0.1, arm_drift=0.02): 0.06,
    Dynamics(level_drift=0.2, level_jumps=0.5, arm_drift=0.1, arm_jumps=0.1): 0.07,
    # A level this restless hides any change in the leader, so only showing the others can reveal one.
    Dynamics(level_drift=2.0, level_jumps=3.0, arm_drift=0.2, arm_jumps=1.0): 0.01,
}
_LOG_WEIGHTS = np.log(list(_ACCOUNTS.values()))
_ARM_JUMPS = np.array([each.arm_jumps for each in _ACCOUNTS])
_DELAY_CURVE_ERROR = 0.1


class Belief(NamedTuple):
    """About each arm's mean reward, measured from the origin of the counts."""

    means: Floats
    own_variances: Floats
    shared_variances: Floats
    """The doubt that moves all arms together."""
    past_means: Floats
    """[period, arm] In hindsight."""
    running_means: Floats
    """[period, arm] As believed at the period's end."""
    levels: Floats
    """[period] As believed at its end, over the level now."""
    jumps: float
    """How often an arm is expected to jump, over as much traffic as there has been."""
    spread: float
    """Of the rates that arms jump to, as a share of their mean."""


def believe(seen: Observations, data: Counts) -> Belief:
    errors = (_DELAY_CURVE_ERROR * (1 - data.arrived)) ** 2 / np.maximum(data.arrived, 0.01) + 1e-14
    steps = np.convolve(data.shares, [0.5, 0.5])
    evidence = Evidence(data.counts, data.exposure, steps, errors, seen.served)
    priors = learn_priors(seen, data)
    accounts = [
        (priors.moving if each.level_drift else priors.still, each.in_units_of(data.unit))
        for each in _ACCOUNTS
    ]
    paths = [follow(evidence, *account) for account in accounts]
    scores = _LOG_WEIGHTS + [each.log_evidence for each in paths]
    chances = np.exp(scores - scores.max())
    chances /= chances.sum()
    likeliest = int(chances.argmax())
    by_account = np.array([each.means for each in paths])
    levels = chances[:, None] * by_account[:, :, -1]
    return Belief(
        *_average(paths, chances, priors, seen.served),
        past_means=_hindsight(evidence, paths[likeliest], *accounts[likeliest]),
        running_means=np.einsum("kp,kpa->pa", levels[:, :-1], by_account[:, :-1, :-1]),
        levels=levels[:, :-1].sum(axis=0) / levels[:, -1].sum(),
        jumps=float(chances @ _ARM_JUMPS),
        spread=priors.still.jump_shape**-0.5,
    )


def _average(
    paths: list[Paths], chances: Floats, priors: Priors, served: Bools
) -> tuple[Floats, Floats, Floats]:
    """The means now, with their own and their shared variances."""
    rates, variances = np.array([(each.means[-1], each.variances[-1]) for each in paths]).transpose(1, 0, 2)
    level, level_variance = rates[:, -1:], variances[:, -1:]
    by_account = rates[:, :-1] * level
    means, own = chances @ by_account, chances @ (variances[:, :-1] * level**2)
    # Where accounts differ by a common factor, they still agree on how the arms compare.
    factors = (by_account @ (served * means / own) / (served @ (means**2 / own)))[:, None]
    own += chances @ (by_account - factors * means) ** 2
    shared = chances @ (level_variance / level**2 + (factors - 1) ** 2)
    # An arm with little data also inherits the doubt about the mean of all arms.
    borrowed = np.minimum(own / means**2 * priors.still.shapes, 1)
    return means, own, (shared + borrowed**2 * priors.doubts) * means**2


def _hindsight(evidence: Evidence, forward: Paths, starts: Starts, dynamics: Dynamics) -> Floats:
    """Each period's means, from the periods on both sides of it."""
    levels = forward.means[:-1, -1:]
    if not dynamics.arm_drift and not dynamics.arm_jumps:
        return np.asarray(levels * forward.means[-1, :-1])
    series = (evidence.counts, evidence.exposure * levels, evidence.steps, evidence.exposure_errors)
    counts, exposure, steps, errors = (each[::-1].copy() for each in series)
    backward = follow(
        Evidence(counts, exposure, steps, errors, evidence.voters),
        starts,
        dynamics._replace(level_drift=0.0, level_jumps=0.0),
    )
    earlier, later = forward.means[:-1, :-1], backward.means[-2::-1, :-1]
    earlier_doubt, later_doubt = forward.variances[:-1, :-1], backward.variances[-2::-1, :-1]
    return np.asarray(levels * (earlier + (later - earlier) * earlier_doubt / (earlier_doubt + later_doubt)))
