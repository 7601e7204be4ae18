"""Score tests of the terms that a model lacks: each entry of a vector, and each product of two."""

import numpy as np

from bandit_worker.bandits.models.effects.design import Design
from bandit_worker.columns.kernel import Floats, Ints

_SIZES = np.array([0.2, 0.8]) ** 2
_MOST_CELLS = 1 << 20


def product_evidence(design: Design, vectors: Floats, residuals: Floats, weights: Floats) -> Floats:
    """[test, entry, entry] Log Bayes factors. A test is of one kind of group, and one size of effect."""
    wide = min(design.wide, max(_MOST_CELLS // vectors.shape[1] ** 2, 2))
    design = design._replace(wide=wide)
    shifts = design.wide_squares(vectors, residuals[:, None] * design.loadings)
    precisions = design.wide_squares(vectors**2, weights[:, None] * design.loadings**2)
    return _by_kind(design.kinds[:wide], shifts, precisions)


def entry_evidence(design: Design, vectors: Floats, residuals: Floats, weights: Floats) -> Floats:
    """[test, entry] The same for the entries alone, which costs far less."""
    design = design._replace(vectors=vectors)
    shifts, precisions = design.sums(residuals), design.squared().sums(weights)
    return _by_kind(design.kinds[: design.wide], design.split(shifts)[0], design.split(precisions)[0])


def _by_kind(kinds: Ints, shifts: Floats, precisions: Floats) -> Floats:
    tests = []
    for size in _SIZES:
        widened = precisions * size + 1
        # The test leaves out what a term shares with the model's, and so would overstate its cost. This
        # is halfway down to what noise alone would gain.
        evidence = (shifts**2 * size / widened - (np.log(widened) + 1 - 1 / widened) / 2) / 2
        tests += [evidence[kinds == kind].sum(axis=0) for kind in np.unique(kinds)]
    return np.array(tests)
