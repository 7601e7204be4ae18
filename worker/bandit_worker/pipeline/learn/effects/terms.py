"""The context's terms: every feature alone, and the curves and interactions that the data supports."""

from functools import cached_property

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects import search
from bandit_worker.bandits.models.effects.design import Design
from bandit_worker.bandits.models.effects.shrinkage import prior_chances
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.columns.numbering import places_among
from bandit_worker.decision.effects import term_vectors
from bandit_worker.decision.encoding import Encoder
from bandit_worker.messages.model import Feature, NumberFeature
from bandit_worker.pipeline.learn.effects.vocabulary import Vocabulary

FACTORS = 3
# So few cost little, and are kept whatever the evidence.
_FREE_TERMS, _MOST_FREE_TERMS, _FREE_COEFFICIENTS = 24, 40, 240
_MOST_FURTHER_TERMS, _MOST_NEW_TERMS, _LARGEST_FAMILY = 80, 40, 25
_MOST_CROSSED, _FEW_CROSSED = 96, 48
_LEAST_LOG_ODDS, _HEAD_START, _SURE = 0.0, 1.0, 25.0
_CURVE_ORDER = 1.5
_CODE_BITS, _PART_BITS = 53, 8
_MIXERS = np.array([0x4CF5AD432745937F, 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D])


class Basis:
    """A term is [factor] entries of the context's vector, the highest first, and filled up with entry 0.

    A feature's entries are one part, but for the knots of a number, which are another. Terms of the same
    parts are a family.
    """

    def __init__(self, vocabulary: Vocabulary, values: Floats) -> None:
        """`values` are indexed."""
        self._features, self._values = vocabulary.features, values
        codes, parts = [np.zeros(1, np.int64)], [0]
        for column, feature in enumerate(self._features):
            codes.append(own := vocabulary.entry_codes(column) + (column + 1 << _CODE_BITS))
            is_number = isinstance(feature, NumberFeature)
            parts += [2 * column + 2 + (is_number and at > 0) for at in range(len(own))]
        self.codes, self._parts = np.concatenate(codes), np.array(parts)
        """[entry] What tells it from the others, in any vocabulary."""
        self.relevance = np.zeros(len(self._features) + 1)
        """[feature, from 1] The chance that it matters alone."""

    def with_stored(self, stored: Ints) -> Ints:
        """Each feature alone, and those terms, given by their codes, whose entries are still here."""
        entries = places_among(self.codes, stored)
        further = entries[(entries >= 0).all(axis=1)]
        alone = np.pad(np.flatnonzero(self._parts % 2 == 0)[:, None], ((0, 0), (0, FACTORS - 1)))
        return np.concatenate([alone, further[self.orders(further) > 1]])

    def identities(self, terms: Ints) -> Ints:
        return np.asarray(self.codes[terms] @ _MIXERS)

    def families(self, terms: Ints) -> Ints:
        return np.asarray(self._parts[terms] @ (1 << _PART_BITS * np.arange(FACTORS)))

    def orders(self, terms: Ints) -> Floats:
        parts = self._parts[terms]
        return np.asarray(np.where(parts % 2, _CURVE_ORDER, parts > 0).sum(axis=1))

    def priors(self, terms: Ints) -> Floats:
        """[term] The chance that its family matters."""
        columns = self._parts[terms] // 2
        found = np.where(columns > 0, self.relevance[columns], np.nan)
        found[:, 0] = self.relevance[columns[:, 0]]
        of_parents = (np.nanmin(found, axis=1) + np.nanmax(found, axis=1) ** 2) / 2
        return prior_chances(self.orders(terms), len(self._features), of_parents)

    def note_relevance(self, terms: Ints, chances: Floats) -> None:
        """From each term's chance of mattering."""
        is_alone = self.orders(terms) == 1
        self.relevance[self._parts[terms[is_alone, 0]] // 2] = chances[is_alone]

    def names(self, term: Ints) -> list[str]:
        return [self._features[part // 2 - 1].name for part in self._parts[term[::-1]].tolist() if part]

    def in_use(self, terms: Ints) -> tuple[list[Feature], Ints]:
        """The features without the knots that no term has, and the terms in their entries."""
        is_used = (self._parts % 2 == 0) | np.isin(self._parts, self._parts[terms])
        features = [
            each
            if 2 * at + 3 in self._parts[is_used] or each.kind != "number"
            else each.model_copy(update={"knots": []})
            for at, each in enumerate(self._features)
        ]
        return features, (is_used.cumsum() - 1)[terms]

    def vectors(self, terms: Ints) -> Floats:
        features, used = self.in_use(terms)
        return term_vectors(Encoder(features, intercept=True).vectors(self._values), used)

    def revised(
        self, terms: Ints, chances: Floats, design: Design, residuals: Floats, weights: Floats
    ) -> tuple[Ints, Floats]:
        """The terms that are likeliest to matter, with that chance, from those of the model and others."""
        is_alone = self.orders(terms) <= 1
        new, odds = self._candidates(terms, design, residuals, weights)
        held = special.logit(chances[~is_alone]).clip(-_SURE, _SURE) + _HEAD_START
        pool, odds = np.concatenate([terms[~is_alone], new]), np.append(held, odds)
        is_new = np.arange(len(pool)) >= len(held)
        groups = 2 * self.families(pool) + is_new
        order = np.lexsort((groups, -odds, -np.where(is_new, odds.clip(max=_SURE), odds)))
        chosen, new_terms = list[int](), 0
        free = np.clip(_FREE_COEFFICIENTS // design.wide, _FREE_TERMS, _MOST_FREE_TERMS)
        for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(pool) else ():
            size, added = len(chosen) + len(members), len(members) * is_new[members[0]]
            is_wanted = odds[members[0]] > _LEAST_LOG_ODDS or is_alone.sum() + size <= free
            if is_wanted and size <= _MOST_FURTHER_TERMS and new_terms + added <= _MOST_NEW_TERMS:
                chosen, new_terms = chosen + members.tolist(), new_terms + added
        return np.concatenate([terms[is_alone], pool[chosen]]), np.append(
            chances[is_alone], special.expit(odds[chosen])
        )

    @cached_property
    def _entries(self) -> Floats:
        return Encoder(self._features, intercept=True).vectors(self._values)

    def _candidates(
        self, terms: Ints, design: Design, residuals: Floats, weights: Floats
    ) -> tuple[Ints, Floats]:
        """Curves and products that the model lacks, each with its family's log odds of mattering."""
        curves = np.pad(np.flatnonzero(self._parts % 2)[:, None], ((0, 0), (0, FACTORS - 1)))
        curves = curves[~np.isin(self.identities(curves), self.identities(terms))]
        crossed = terms[(terms[:, 0] > 0) & (terms[:, -1] == 0)]
        if len(crossed) + len(curves) <= _FEW_CROSSED:
            crossed = np.concatenate([crossed, curves])
        crossed = crossed[:_MOST_CROSSED]
        left, right = np.triu_indices(len(crossed), 1)
        products = -np.sort(-np.hstack([crossed[left], crossed[right]]), axis=1)
        columns = self._parts[products] // 2
        is_repeated = ((np.diff(columns) == 0) & (columns[:, 1:] > 0)).any(axis=1)
        is_valid = ~is_repeated & (products[:, FACTORS] == 0)
        found, evidence = [], []
        if len(curves):
            found.append(curves)
            evidence.append(
                search.entry_evidence(design, self._entries.take(curves[:, 0], axis=1), residuals, weights)
            )
        if is_valid.any():
            found.append(products[is_valid, :FACTORS])
            tests = search.product_evidence(design, term_vectors(self._entries, crossed), residuals, weights)
            evidence.append(tests[:, left[is_valid], right[is_valid]])
        if not any(each.any() for each in evidence):
            return terms[:0], np.empty(0)
        # A model too large to test all its groups has fewer tests of products.
        count = min(map(len, evidence))
        new, tests = np.concatenate(found), np.hstack([each[:count] for each in evidence])
        identities, firsts = np.unique(self.identities(new), return_index=True)
        firsts = firsts[~np.isin(identities, self.identities(terms)) & tests[:, firsts].any(axis=0)]
        return self._best_of_families(new[firsts], tests[:, firsts])

    def _best_of_families(self, terms: Ints, tests: Floats) -> tuple[Ints, Floats]:
        families = self.families(terms)
        order = np.lexsort((-tests.max(axis=0), families))
        _, firsts, which, sizes = np.unique(families[order], True, True, True)
        is_best = np.arange(len(order)) - firsts[which] < _LARGEST_FAMILY
        order, which = order[is_best], which[is_best]
        evidence = np.max([np.bincount(which, each[order], len(sizes)) for each in tests], axis=0)
        evidence = evidence - _LARGEST_FAMILY * np.log(sizes / _LARGEST_FAMILY).clip(
            0
        )  # for having been picked
        return terms[order], evidence[which] + special.logit(self.priors(terms[order]))
