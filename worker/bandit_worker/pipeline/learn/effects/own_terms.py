"""Each arm's own intercept from its exact totals, once the sample no longer has every impression."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects import fitting, shrinkage
from bandit_worker.bandits.models.effects.design import Design
from bandit_worker.bandits.models.effects.fitting import Outcomes
from bandit_worker.bandits.models.regression import predict
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.columns.numbering import places_among
from bandit_worker.decision.effects import Effects
from bandit_worker.messages.model import ContextModel
from bandit_worker.pipeline.learn.effects.refit import Refit
from bandit_worker.pipeline.learn.effects.training import Training

_OWN, _EPOCH = 1, 2
_MEMORY_REWARDS, _MEMORY_SHARE = 500, 1 / 3


class OwnTerms(NamedTuple):
    """[arm]"""

    keys: Ints
    means: Floats
    variances: Floats
    prior_variance: float


def exact_own_terms(
    refit: Refit, training: Training, sampled: OwnTerms, scores: Floats, model: ContextModel
) -> OwnTerms:
    """The sample's arms first. The rows' `scores`, and the `model`, are without own intercepts."""
    known, rows, table, effects = training.known, training.rows, training.state.totals, Effects(model)
    keys, mean_terms = known.rows["arm"].copy(), refit.design.vectors.mean(axis=0, keepdims=True)
    guesses = effects.moments_of_terms(mean_terms, effects.of_keys(keys, known.values))[0][0]
    first = places_among(keys, sampled.keys)
    places, counts = first[refit.groups.own_rows], training.discounts(rows["time"]) / rows["chance"]
    own = places[places >= 0], scores[places >= 0], counts[places >= 0]
    usual, errors = _usual_scores(*own, guesses, training.settings.is_logistic)

    arms, means = places_among(keys, table["arm"]), np.zeros(len(keys) + 1)
    means[first] = sampled.means
    outcomes = _outcomes(training, arms)._replace(offsets=usual[arms])
    swing = float(refit.variances[refit.groups.epoch_kind, 0])
    epochs = np.unique(table["start"], return_inverse=True)[1]
    exact = _fit(keys, arms, epochs, outcomes, errors, sampled._replace(means=means[:-1]), swing)
    rest = np.setdiff1d(np.arange(len(keys)), first)
    columns: list[Any] = [
        np.append(np.where(first >= 0, each[first], fallback), each[rest])
        for each, fallback in zip(exact[:3], sampled[:3], strict=True)
    ]
    return OwnTerms(columns[0], columns[1], columns[2], exact.prior_variance)


def _outcomes(training: Training, arms: Ints) -> Outcomes:
    """Of the totals. A product goes out of fashion by itself, so its past fades with its own traffic."""
    table, rows = training.state.totals, training.rows
    impressions = table["impressions"].clip(0)
    ends = impressions.cumsum()
    newer = ends[np.append(np.flatnonzero(np.diff(arms)), -1)][arms] - ends
    rate = np.average(rows["reward"] != 0, weights=1 / rows["chance"]) + 1e-9
    half_lives = np.maximum(_MEMORY_REWARDS / rate, _MEMORY_SHARE * training.known.rows["impressions"])
    weights = impressions * training.discounts(table["last"]) * 0.5 ** (newer / half_lives[arms])
    shares = training.delays.between(table["first"].copy(), table["last"].copy())
    shares *= (table["examined"] / impressions.clip(1)).clip(0, 1)
    return training.outcomes_of(table["reward"] / impressions.clip(1), weights, shares)


def _usual_scores(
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


def _fit(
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
            shrinkage.family_variances(evidence, np.zeros(1), np.ones(1)),
        )
    own, prior = slice(1, 1 + count), float(used[_OWN, 0])
    return OwnTerms(keys, coefficients[own], 1 / (posterior.information[own] + 1 / prior), prior)
