"""Finds a time before which the rows no longer tell how the arms compare."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects.design import Design
from bandit_worker.bandits.models.effects.shrinkage import SLAB, log_evidence
from bandit_worker.columns.kernel import Bools, Floats, Ints

_LOG_ODDS = 9.0
_FEWEST_ROWS = 64
_KEPT, _KEPT_AFTER_FALL = 0.15, 0.03
_FEWEST_PERIODS, _USUAL_SWING, _SURPRISE = 5, 0.08, 4.0


class Change(NamedTuple):
    row: int
    """The first one after it."""
    kept: float
    """The share of their weight that the rows before it keep."""


def find_change(design: Design, residuals: Floats, weights: Floats, is_tested: Bools) -> Change | None:
    """Score tests that one coefficient, or all intercepts of one kind, differ in the newest rows.

    The rows are in order of time. `is_tested` is for each kind.
    """
    count, squared = len(residuals), design.squared()
    lengths = (count * 0.6 ** np.arange(24, 0, -1)).astype(np.int64)
    starts = count - np.concatenate([[0], lengths[lengths >= _FEWEST_ROWS], [count]])
    parts = list(map(slice, starts[1:], starts[:-1]))
    if len(parts) < 2:
        return None
    shifts = np.cumsum([design.take(each).sums(residuals[each]) for each in parts], axis=0)
    # Rare rewards have heavy tails, which their own squares allow for.
    weights = np.maximum(weights, (weights + residuals**2) / 2)
    precisions = np.cumsum([squared.take(each).sums(weights[each]) for each in parts], axis=0)
    newer = precisions[:-1] / (precisions[-1] + 1e-300)
    shifts, precisions = shifts[:-1] - newer * shifts[-1], precisions[:-1] * (1 - newer)
    kinds = design.spread(np.arange(len(is_tested))[:, None] * np.ones(design.terms)).astype(np.int64)
    is_intercept = design.spread(np.eye(1, design.terms).repeat(len(is_tested), axis=0)) > 0
    used = np.flatnonzero(is_tested[kinds] & (precisions.max(axis=0) > 1))
    if not len(used):
        return None
    evidence = log_evidence(shifts[:, used], precisions[:, used])[..., 1:]
    tests = [special.logsumexp(evidence, axis=(1, 2), b=SLAB / len(used))]
    for kind in np.unique(kinds[used]):
        together = evidence[:, (kinds == kind)[used] & is_intercept[used]].sum(axis=1)
        tests.append(special.logsumexp(together, axis=1, b=SLAB))
    odds = np.max(tests, axis=0)
    return Change(int(starts[1 + odds.argmax()]), _KEPT) if odds.max() > _LOG_ODDS else None


def find_fall(levels: Floats, information: Floats, firsts: Ints, since: int) -> Change | None:
    """A fall of the level in the newest periods, far beyond its usual swings, after the row `since`.

    Where each visitor gets the favourite, that cannot be told from a fall of the favourites alone.
    """
    best, least = None, -_SURPRISE
    for at in range(_FEWEST_PERIODS, len(levels)):
        if firsts[at - 1] >= since and (newer := information[at:].sum()) > 0:
            weights = 1 / (1 / (information[:at] + 1e-9) + _USUAL_SWING**2)
            usual = np.average(levels[:at], weights=weights)
            swing = np.average((levels[:at] - usual) ** 2, weights=weights) + _USUAL_SWING**2
            score = (information[at:] @ levels[at:] / newer - usual) / np.sqrt(swing + 1 / newer)
            if score < least:
                best, least = Change(int(firsts[at]), _KEPT_AFTER_FALL), score
    return best
