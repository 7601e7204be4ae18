"""From a fit to the effects that are published, whose size is bounded however many arms there are."""

import numpy as np

from bandit_worker.bandits.models.effects.design import COMMON
from bandit_worker.columns.kernel import Floats
from bandit_worker.decision.effects import packed
from bandit_worker.messages.model import Effect
from bandit_worker.pipeline.learn.effects.own_terms import OwnTerms
from bandit_worker.pipeline.learn.effects.refit import Refit

_MOST_OWN_TERMS = 20_000


def sampled_own_terms(refit: Refit) -> OwnTerms:
    groups = refit.groups
    means, variances = _intercepts(refit)[groups.starts[-3] : groups.starts[-2] - 1].T
    return OwnTerms(groups.keys, means, variances, float(refit.variances[groups.own_kind, 0]))


def published_effects(refit: Refit, own: OwnTerms, level: float) -> list[Effect]:
    """`own` has the sample's arms first, in their order. `level` is added to every score."""
    design, groups, intercepts = refit.design, refit.groups, _intercepts(refit)
    slopes = np.stack([design.split(each)[0] for each in _moments(refit)], axis=1)[..., 1:]
    # What all arms share cannot change their order, so it adds no exploration.
    intercepts[COMMON], slopes[COMMON, 1] = (intercepts[COMMON, 0] + level, 0), 0
    places, effects = refit.order.argsort(), []
    for start, end in zip(groups.starts[:-2], groups.starts[1:-1], strict=True):
        wide = places[start:end][places[start:end] < design.wide]
        prior = refit.variances[groups.kinds[end - 1], 1:]
        tables = {
            "intercepts": intercepts[start:end],
            "slopes": np.concatenate([slopes[wide], [[0 * prior, prior]]]),
        }
        keys = np.empty(0, np.int64)
        if groups.kinds[start] == groups.own_kind:
            # The others get the prior, so those are kept whose posterior is the furthest from it.
            shrunk = own.variances / own.prior_variance
            divergences = own.means**2 / own.prior_variance + shrunk - np.log(shrunk)
            divergences[: len(wide)] = np.inf
            kept = np.argsort(-divergences, kind="stable")[:_MOST_OWN_TERMS]
            rows = np.column_stack([own.means[kept], own.variances[kept]])
            tables["intercepts"], keys = np.vstack([rows, [0, own.prior_variance]]), own.keys[kept]
        effects.append(
            Effect(keys=packed(keys, "<u4"), **{name: packed(each) for name, each in tables.items()})
        )
    return effects


def _moments(refit: Refit) -> tuple[Floats, Floats]:
    """Each variance holds all other coefficients, so that a score's is the sum of its terms'."""
    posterior = refit.posterior
    return posterior.coefficients, 1 / (posterior.information + 1 / refit.design.spread(refit.variances))


def _intercepts(refit: Refit) -> Floats:
    return np.column_stack([refit.intercepts(each) for each in _moments(refit)])
