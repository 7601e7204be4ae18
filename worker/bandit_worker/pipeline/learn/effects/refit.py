"""One fit of the model to the sample, from where the last one ended."""

import numpy as np

from bandit_worker.bandits.models.effects import drift, fitting, shrinkage
from bandit_worker.bandits.models.effects.fitting import Outcomes
from bandit_worker.bandits.models.position_bias import click_ratios, is_significant
from bandit_worker.bandits.models.regression import predict
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.pipeline.formats.snapshot import POSITION_CLASSES, WarmStart
from bandit_worker.pipeline.learn.effects.groups import Groups
from bandit_worker.pipeline.learn.effects.terms import FACTORS, Basis

_NEW_FAMILY_VARIANCE, _SLIGHT = 0.15, 0.01
_RISE, _FALL = 0.7, 0.4
_CLEAR_EXCESS = 10.0


class Refit:
    def __init__(
        self,
        basis: Basis,
        groups: Groups,
        outcomes: Outcomes,
        positions: Ints,
        start: WarmStart | None,
    ) -> None:
        """The `outcomes` take every position to be the best. `positions` are classes."""
        self.basis, self.groups = basis, groups
        self._outcomes, self._positions = outcomes, positions
        self.examination = start.examination if start else np.ones(POSITION_CLASSES)
        """Relative to the best position's."""
        self._coefficients: Floats
        self._next_variances: Floats
        self._use(basis.with_stored(start.terms if start else np.empty((0, FACTORS), np.int64)), start)

    @property
    def outcomes(self) -> Outcomes:
        return self._outcomes._replace(shares=self._outcomes.shares * self.examination[self._positions])

    def fit(self) -> None:
        """The coefficients under the present priors, and then the priors and the positions for next time."""
        self.variances = self._next_variances[:, self._families]
        """[kind, term]"""
        self.posterior = fitting.fit(self.design, self.outcomes, self.variances, self._coefficients)
        self._coefficients = self.posterior.coefficients
        evidence = shrinkage.family_evidence(self.design, self.posterior, self.variances, self._families)
        before = self._next_variances
        self._weigh(evidence)
        # Families that tell the same would all take it up in one step, and all let go in the next.
        ratios = self._next_variances / before
        self._next_variances = before * ratios ** np.where(ratios > 1, _RISE, _FALL)
        self.has_settled = bool((np.abs(np.log(ratios)) * (self._next_variances > _SLIGHT)).max() < 1)
        if self._positions.any():
            self._fit_examination()

    def revise_terms(self) -> bool:
        """Returns whether they changed."""
        residuals, weights = self.outcomes.derivatives(self.posterior.scores)
        chances = self._best_chances[self._families]
        terms, chances = self.basis.revised(self.terms, chances, self.design, residuals, weights)
        if set(self.basis.identities(terms)) == set(self.basis.identities(self.terms)):
            return False
        self._use(terms, self.warm_start(), chances)
        return True

    def find_change(self, since: int, until: int) -> drift.Change | None:
        """Among the rows before `until`. `since` is the first row after the last change."""
        groups, posterior, outcomes = self.groups, self.posterior, self.outcomes
        residuals, weights = (each[:until] for each in outcomes.derivatives(posterior.scores))
        if change := drift.find_change(
            self.design.take(np.s_[:until]), residuals, weights, groups.tells_apart
        ):
            return change
        firsts = groups.epoch_of.searchsorted(np.arange(len(groups.epochs)))
        epochs = np.s_[groups.starts[-2] : groups.starts[-2] + firsts.searchsorted(until)]
        levels, information = (
            self.intercepts(each)[epochs] for each in (posterior.coefficients, posterior.information)
        )
        levels *= 1 + 1 / (self.variances[groups.epoch_kind, 0] * information + 1e-9)  # without their prior
        return drift.find_fall(levels, information, firsts[: len(levels)], since, outcomes)

    def reweigh(self, factors: Floats) -> None:
        self._outcomes = self._outcomes._replace(weights=self._outcomes.weights * factors)

    def intercepts(self, flat: Floats) -> Floats:
        """[group] As `Groups` numbers them."""
        return self.design.intercepts(flat)[self.order.argsort()]

    def information_by_parameter(self) -> float:
        """Of the data, for each effective parameter (MacKay, 1992) that tells arms apart."""
        design, information = self.design, self.posterior.information
        learned = information * design.spread(self.variances * self.groups.tells_apart[:, None])
        return float(information[0] / (1 + (learned / (1 + learned)).sum()))

    def effects(self) -> list[list[str]]:
        """The context's features, alone or together, that probably tell some arms apart."""
        design, posterior = self.design, self.posterior
        is_own = self.groups.tells_apart[design.kinds[: design.wide]]
        coefficients, information = (
            design.split(each)[0][is_own] for each in (posterior.coefficients, posterior.information)
        )
        learned = information * self.variances[design.kinds[: design.wide][is_own]]
        # Kinds that tell the same share an effect, and none of them is then sure to be needed.
        excess = np.bincount(
            self._families, (coefficients**2 * information - 2 * learned / (1 + learned)).sum(axis=0)
        )
        is_sure = self.chances[self.groups.tells_apart].max(axis=0) > 0.9
        terms = self.terms[1:][(is_sure | (excess > _CLEAR_EXCESS))[self._families[1:]]]
        found = (tuple(self.basis.names(term)) for term in terms)
        return list(map(list, sorted(set(found), key=lambda names: (len(names), names))))

    def warm_start(self) -> WarmStart:
        wide, narrow = self.design.split(self._coefficients)
        return WarmStart(
            terms=self.basis.codes[self.terms],
            term_identities=self.basis.identities(self.terms),
            families=self.basis.families(self.terms),
            variances=self._next_variances[:, self._families],
            group_identities=self.groups.identities[self.order],
            wide=wide,
            narrow=narrow,
            examination=self.examination,
        )

    def _use(self, terms: Ints, start: WarmStart | None, chances: Floats | None = None) -> None:
        basis, self.terms = self.basis, terms
        self.design, self.order = self.groups.design(basis.vectors(terms))
        families, firsts, self._families = np.unique(basis.families(terms), True, True)
        self._examples, self._coefficients = terms[firsts], np.zeros(self.design.size)
        self._weigh(np.zeros((self.groups.epoch_kind + 1, len(families), len(shrinkage.GRID))))
        if chances is not None:
            self._next_variances = np.maximum(self._next_variances, _NEW_FAMILY_VARIANCE * chances[firsts])
        if start:
            new, old = _matches(families, start.families)
            self._next_variances[:, new] = start.variances[:, old]
            self._carry_over(start)

    def _carry_over(self, start: WarmStart) -> None:
        wide, narrow = self.design.split(self._coefficients)
        new, old = _matches(self.groups.identities[self.order], start.group_identities)
        is_wide, was_wide = new < len(wide), old < len(start.wide)
        intercepts = np.append(start.wide[:, 0], start.narrow)[old]
        wide[new[is_wide], 0], narrow[new[~is_wide] - len(wide)] = intercepts[is_wide], intercepts[~is_wide]
        terms, old_terms = _matches(self.basis.identities(self.terms), start.term_identities)
        both = is_wide & was_wide
        wide[np.ix_(new[both], terms)] = start.wide[np.ix_(old[both], old_terms)]

    def _weigh(self, evidence: Floats) -> None:
        basis, examples = self.basis, self._examples
        for _ in range(2):  # the features alone tell the priors of their interactions
            self._next_variances, self.chances = shrinkage.family_variances(
                evidence, basis.orders(examples), basis.priors(examples)
            )
            self._best_chances = self.chances[np.unique(self.design.kinds[: self.design.wide])].max(axis=0)
            basis.note_relevance(examples, self._best_chances)

    def _fit_examination(self) -> None:
        outcomes = self._outcomes
        means = predict(self.posterior.scores + outcomes.offsets, outcomes.is_logistic)
        clicks, expected = (
            np.bincount(self._positions, outcomes.weights * each, POSITION_CLASSES).clip(0).astype(np.float64)
            for each in (outcomes.rewards, outcomes.shares * means)
        )
        self.examination = np.ones(POSITION_CLASSES)
        if is_significant(clicks, expected):
            ratios = click_ratios(clicks, expected)
            self.examination = np.minimum(ratios / ratios[expected > 0].max(), 1)


def _matches(new: Ints, old: Ints) -> tuple[Ints, Ints]:
    """The places in each of what is in both."""
    _, here, there = np.intersect1d(new, old, return_indices=True)
    return here, there
