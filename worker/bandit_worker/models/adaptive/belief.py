"""Several accounts of how rewards change, averaged by how well each predicted the history."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.models.adaptive.counts import Counts
from bandit_worker.models.adaptive.prior import rough_levels, shared_prior
from bandit_worker.models.adaptive.tracking import Dynamics, Paths, Starts, follow
from bandit_worker.models.observations import Observations

# Each with its weight before any data.
_ACCOUNTS = {
    Dynamics(): 1.0,
    Dynamics(arm_jumps=0.2): 0.3,
    Dynamics(arm_jumps=2): 0.02,
    Dynamics(level_drift=0.02, level_jumps=1): 0.2,
    Dynamics(level_drift=0.4, level_jumps=3): 0.1,
    Dynamics(level_drift=0.2, arm_jumps=0.3): 0.05,
    Dynamics(level_drift=0.02, arm_drift=0.02): 0.05,
    Dynamics(level_drift=0.1, arm_drift=0.15): 0.03,
    Dynamics(level_drift=1, level_jumps=3, arm_drift=0.5, arm_jumps=2): 0.003,
}
_OUTLIERS = 0.03
_JUMP_SPREAD, _LEVEL_JUMP_SPREAD = 0.4, 0.6
_DELAY_ERROR = 0.1


class Belief(NamedTuple):
    """About each arm's mean reward, measured from the origin of the counts."""

    means: Floats
    own_variances: Floats
    shared_variances: Floats
    """The doubt that moves all arms together."""
    past_means: Floats
    """[period, arm]"""


def believe(seen: Observations, data: Counts) -> Belief:
    counts, exposure = data.counts[:, seen.served], data.exposure[:, seen.served]
    levels, has_prior = rough_levels(counts, exposure, data.mean), seen.prior_impressions > 0
    given_means, given_exposure = seen.prior_means - data.origin, seen.prior_impressions / data.dispersion
    given_counts = given_means * given_exposure
    totals = counts.sum(axis=0).clip(0) + given_counts[seen.served]
    prior = shared_prior(totals, levels @ exposure + given_exposure[seen.served], data.mean, data.unit)
    variance = prior.variance * (1 + 1 / len(totals))

    def starts_at(mean: float) -> Starts:
        return Starts(
            shapes=np.where(has_prior, given_counts, 1 / variance),
            means=np.where(has_prior, given_means, mean),
            outliers=_OUTLIERS * ~has_prior,
            jump_shape=1 / (variance + (_JUMP_SPREAD * data.unit) ** 2),
            jump_mean=mean,
            level_jump_shape=1 / (_LEVEL_JUMP_SPREAD * data.unit) ** 2,
        )

    still, moving = starts_at(prior.mean), starts_at(prior.mean * float(levels[0]))
    errors = (_DELAY_ERROR * (1 - data.arrived)) ** 2 / np.maximum(data.arrived, 0.01) + 1e-14
    scale = data.unit**2
    accounts = [
        (
            moving if level_drift else still,
            Dynamics(level_drift * scale, float(level_jumps), arm_drift * scale, float(arm_jumps)),
        )
        for level_drift, level_jumps, arm_drift, arm_jumps in _ACCOUNTS
    ]
    paths = [follow(data.counts, data.exposure, data.steps, errors, seen.served, *each) for each in accounts]
    scores = np.array([each.log_evidence for each in paths]) + np.log(list(_ACCOUNTS.values()))
    chances = np.exp(scores - scores.max())
    chances /= chances.sum()

    rates, variances = np.array([(each.means[-1], each.variances[-1]) for each in paths]).transpose(1, 0, 2)
    level, level_variance = rates[:, -1:], variances[:, -1:]
    means = rates[:, :-1] * level
    mean = chances @ means
    # Where accounts differ by a common factor, they still agree on how the arms compare.
    own = chances @ (variances[:, :-1] * level**2)
    precisions = seen.served / own
    factors = ((means * mean) @ precisions / (mean**2 @ precisions))[:, None]
    own += chances @ (means - factors * mean) ** 2
    shared = chances @ (level_variance / level**2 + (factors - 1) ** 2) * mean**2
    # An arm with little data also inherits the doubt about the mean of all arms.
    borrowed = np.minimum(own / (variance * mean**2), 1) * ~has_prior
    shared += (borrowed * mean) ** 2 / (totals.sum() + 0.5)
    likeliest = int(chances.argmax())
    return Belief(mean, own, shared, _hindsight(seen, data, errors, paths[likeliest], *accounts[likeliest]))


def _hindsight(
    seen: Observations, data: Counts, errors: Floats, forward: Paths, starts: Starts, dynamics: Dynamics
) -> Floats:
    """Each period's means, from the periods on both sides of it."""
    levels = forward.means[:-1, -1:]
    if not dynamics.arm_drift and not dynamics.arm_jumps:
        return levels * forward.means[-1, :-1]
    backward = follow(
        data.counts[::-1].copy(),
        (data.exposure * levels)[::-1].copy(),
        data.steps[::-1].copy(),
        errors[::-1].copy(),
        seen.served,
        starts,
        dynamics._replace(level_drift=0.0, level_jumps=0.0),
    )
    earlier, later = forward.means[:-1, :-1], backward.means[-2::-1, :-1]
    earlier_doubt, later_doubt = forward.variances[:-1, :-1], backward.variances[-2::-1, :-1]
    return levels * (earlier + (later - earlier) * earlier_doubt / (earlier_doubt + later_doubt))
