"""From a fit to the effects that are published, whose size is bounded however many arms there are."""

import numpy as np

from bandit_worker.bandits.models.effects.design import COMMON
from bandit_worker.bandits.policies.contextual import exploration_for
from bandit_worker.columns.kernel import Floats
from bandit_worker.decision.effects import packed
from bandit_worker.messages.model import ContextModel, Effect
from bandit_worker.pipeline.learn.effects.own_terms import OwnTerms, exact_own_terms
from bandit_worker.pipeline.learn.effects.refit import Refit
from bandit_worker.pipeline.learn.effects.training import Training

_MOST_OWN_TERMS = 20_000


def model_of(refit: Refit, training: Training) -> ContextModel:
    groups, (features, terms) = refit.groups, refit.basis.in_use(refit.terms)
    levels = refit.intercepts(refit.posterior.coefficients)[groups.starts[-2] :][groups.epoch_of]
    recent = max(len(levels) // 4, 1)
    level = training.level + levels[-recent:].sum() / recent

    optimism, exploration = exploration_for(refit.information_by_parameter(), len(groups.keys))

    def with_terms(own: OwnTerms) -> ContextModel:
        return ContextModel(
            link="logit" if training.settings.is_logistic else "identity",
            rule="thompson",
            intercept=True,
            features=features,
            arms=[],
            terms=[[entry for entry in term if entry] for term in terms.tolist()],
            arm_features=training.arm_vocabulary.features,
            effects=_effects(refit, own, level),
            exploration=exploration,
            optimism=optimism,
        )

    means, variances = _intercepts(refit)[groups.starts[-3] : groups.starts[-2] - 1].T
    own = OwnTerms(groups.keys, means, variances, float(refit.variances[groups.own_kind, 0]))
    if np.isinf(training.state.cutoffs).all() or not (len(training.state.totals) and len(levels)):
        return with_terms(own)
    scores = refit.posterior.scores + training.level - levels - means[groups.own_rows]
    return with_terms(
        exact_own_terms(refit, training, own, scores, with_terms(own._replace(means=0 * means)))
    )


def _effects(refit: Refit, own: OwnTerms, level: float) -> list[Effect]:
    """`own` has the sample's arms first, in their order. `level` is added to every score."""
    design, groups, intercepts = refit.design, refit.groups, _intercepts(refit)
    slopes = np.stack([design.split(each)[0] for each in _moments(refit)], axis=1)[..., 1:]
    # What all arms share cannot change their order, so it adds no exploration.
    intercepts[COMMON], slopes[COMMON, 1] = (intercepts[COMMON, 0] + level, 0), 0
    places, effects = refit.order.argsort(), []
    for start, end in zip(groups.starts[:-2], groups.starts[1:-1], strict=True):
        wide = places[start:end][places[start:end] < design.wide]
        # Exploring slopes is of use only where they would be learned.
        prior = refit.variances[groups.kinds[end - 1], 1:] * (len(wide) == end - start - 1)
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
