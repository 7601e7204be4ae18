"""Each arm's own intercept from its exact totals, once the sample no longer has every impression."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects import fitting, shrinkage
from bandit_worker.bandits.models.effects.design import Design
from bandit_worker.bandits.models.effects.fitting import Outcomes
from bandit_worker.bandits.models.regression import predict
from bandit_worker.columns.kernel import Floats, Ints

_OWN, _EPOCH = 1, 2


class OwnTerms(NamedTuple):
    """[arm]"""

    keys: Ints
    means: Floats
    variances: Floats
    prior_variance: float


def usual_scores(
    arms: Ints, scores: Floats, weights: Floats, guesses: Floats, is_logistic: bool
) -> tuple[Floats, Floats]:
    """[arm] The score of its mean reward among those who were shown it, and that score's variance.

    It comes from the arm's rows in the sample, with its `guesses` as one more.
    """
    count = len(guesses)
    total = np.bincount(arms, weights, count) + 1e-300
    rows = total**2 / (np.bincount(arms, weights**2, count) + 1e-300)
    means = np.bincount(arms, weights * predict(scores, is_logistic), count) / total
    found = special.logit(means.clip(1e-9, 1 - 1e-9)) if is_logistic else means
    spread = np.average((scores - guesses[arms]) ** 2, weights=weights)
    return guesses + (found - guesses) * rows / (rows + 1), spread / (rows + 1)


def fit_own_terms(
    keys: Ints, arms: Ints, epochs: Ints, outcomes: Outcomes, errors: Floats, start: OwnTerms, swing: float
) -> OwnTerms:
    """A row of the outcomes is an arm in an epoch. `errors` are the variances of each arm's offset."""
    count, epoch_count = len(keys), int(epochs.max()) + 1
    groups = np.column_stack([0 * arms, 1 + arms, 1 + count + epochs])
    kinds = np.repeat([0, _OWN, _EPOCH], [1, count, epoch_count])
    design = Design(np.ones((len(arms), 1)), groups, np.ones(groups.shape), kinds, wide=1)
    coefficients = np.concatenate([[0], start.means, np.zeros(epoch_count)])
    information = np.bincount(arms, outcomes.derivatives(design.scores(coefficients))[1], count)
    outcomes = outcomes._replace(weights=outcomes.weights / (1 + information * errors)[arms])
    variances = np.array([[1.0], [start.prior_variance], [swing]])
    for _ in range(2):
        posterior, used = fitting.fit(design, outcomes, variances, coefficients), variances
        evidence = shrinkage.family_evidence(design, posterior, variances, np.zeros(1, np.int64))
        coefficients, (variances, _) = (
            posterior.coefficients,
            shrinkage.family_variances(evidence, np.zeros(1), 0),
        )
    own, prior = slice(1, 1 + count), float(used[_OWN, 0])
    return OwnTerms(keys, coefficients[own], 1 / (posterior.information[own] + 1 / prior), prior)
