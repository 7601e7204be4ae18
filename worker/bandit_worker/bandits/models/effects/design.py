"""The rows of a regression on groups, as a linear map from its coefficients to their scores."""

from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.models.regression import sums_of_squares
from bandit_worker.columns.kernel import Floats, Ints, inlined, kernel

COMMON = 0
"""The group of all arms, and its kind."""


class Design(NamedTuple):
    """Coefficients are one flat array: a whole vector for each wide group, then the others' intercepts."""

    vectors: Floats
    """[row, term] The first term is 1."""
    groups: Ints
    """[row, membership]"""
    loadings: Floats
    """[row, membership] What multiplies that group's score: 1, a feature's value, or 0 for none."""
    kinds: Ints
    """[group] Groups of one kind share their priors."""
    wide: int
    """How many groups, which come first, have a coefficient for every term."""

    @property
    def terms(self) -> int:
        return int(self.vectors.shape[1])

    @property
    def size(self) -> int:
        return self.wide * (self.terms - 1) + len(self.kinds)

    def split(self, flat: Floats) -> tuple[Floats, Floats]:
        """Views of its [wide group, term] and its [narrow group] parts."""
        return flat[: self.wide * self.terms].reshape(self.wide, self.terms), flat[self.wide * self.terms :]

    def intercepts(self, flat: Floats) -> Floats:
        """[group]"""
        wide, narrow = self.split(flat)
        return np.append(wide[:, 0], narrow)

    def spread(self, table: Floats | Ints) -> Floats:
        """From a [kind, term] table to a value for each coefficient."""
        return np.append(table[self.kinds[: self.wide]], table[self.kinds[self.wide :], 0])

    def take(self, rows: slice | Ints) -> "Design":
        return Design(self.vectors[rows], self.groups[rows], self.loadings[rows], self.kinds, self.wide)

    def squared(self) -> "Design":
        return self._replace(vectors=self.vectors**2, loadings=self.loadings**2)

    def scores(self, coefficients: Floats) -> Floats:
        scores = np.empty(len(self.vectors))
        _fill_scores(*self[:3], *self.split(coefficients), np.empty(self.terms), scores)
        return scores

    def sums(self, weights: Floats) -> Floats:
        """Xᵀw"""
        sums = np.zeros(self.size)
        _add_rows(*self[:3], weights, *self.split(sums))
        return sums

    def curved(self, weights: Floats, direction: Floats) -> Floats:
        """XᵀWXd, in one pass over the rows."""
        sums = np.zeros(self.size)
        _add_curved(*self[:3], weights, *self.split(direction), np.empty(self.terms), *self.split(sums))
        return sums

    def blocks(self, weights: Floats) -> tuple[Floats, Floats]:
        """XᵀWX within each group: [wide group, term, term], and [narrow group]."""
        squares = weights[:, None] * self.loadings**2
        narrow = np.bincount(self.groups.ravel(), squares.ravel(), len(self.kinds))[self.wide :]
        return self.wide_squares(self.vectors, squares), narrow.astype(np.float64)

    def wide_squares(self, vectors: Floats, weights: Floats) -> Floats:
        """[wide group, entry, entry] From [row, entry] vectors and [row, membership] weights."""
        sums = np.zeros((self.wide, vectors.shape[1], vectors.shape[1]))
        for groups, own in zip(self.groups.T, weights.T, strict=True):
            if len(rows := np.flatnonzero((groups < self.wide) & (own != 0))):
                sums_of_squares(vectors, groups, own, sums, rows)
        return sums


@inlined
def _score(
    vector: Floats, groups: Ints, loadings: Floats, wide: Floats, narrow: Floats, sums: Floats
) -> float:
    a = b = c = d = 0.0
    size = len(vector)
    for term in range(size):
        sums[term] = 0.0
    for at in range(len(groups)):
        if groups[at] >= len(wide):
            a += loadings[at] * narrow[groups[at] - len(wide)]
        elif loadings[at]:
            own, loading = wide[groups[at]], loadings[at]
            for term in range(size):
                sums[term] += loading * own[term]
    for term in range(0, size - 3, 4):  # four sums, so that none waits for another
        a += sums[term] * vector[term]
        b += sums[term + 1] * vector[term + 1]
        c += sums[term + 2] * vector[term + 2]
        d += sums[term + 3] * vector[term + 3]
    for term in range(size - size % 4, size):
        a += sums[term] * vector[term]
    return a + b + c + d


@inlined
def _add_row(
    vector: Floats, groups: Ints, loadings: Floats, weight: float, wide: Floats, narrow: Floats
) -> None:
    for at in range(len(groups)):
        if groups[at] >= len(wide):
            narrow[groups[at] - len(wide)] += weight * loadings[at]
        elif loadings[at]:
            own, amount = wide[groups[at]], weight * loadings[at]
            for term in range(len(vector)):
                own[term] += amount * vector[term]


@kernel
def _fill_scores(
    vectors: Floats,
    groups: Ints,
    loadings: Floats,
    wide: Floats,
    narrow: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    for row in range(len(vectors)):
        out[row] = _score(vectors[row], groups[row], loadings[row], wide, narrow, scratch)


@kernel
def _add_rows(
    vectors: Floats, groups: Ints, loadings: Floats, weights: Floats, wide: Floats, narrow: Floats
) -> None:
    for row in range(len(vectors)):
        _add_row(vectors[row], groups[row], loadings[row], weights[row], wide, narrow)


@kernel
def _add_curved(
    vectors: Floats,
    groups: Ints,
    loadings: Floats,
    weights: Floats,
    wide: Floats,
    narrow: Floats,
    scratch: Floats,
    wide_sums: Floats,
    narrow_sums: Floats,
) -> None:
    for row in range(len(vectors)):
        weight = weights[row] * _score(vectors[row], groups[row], loadings[row], wide, narrow, scratch)
        _add_row(vectors[row], groups[row], loadings[row], weight, wide_sums, narrow_sums)
