"""Finds a time before which the rows no longer tell how the arms compare."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bandit_worker.bandits.models.effects.design import Design
from bandit_worker.bandits.models.effects.fitting import Outcomes
from bandit_worker.bandits.models.effects.shrinkage import SLAB, log_evidence
from bandit_worker.columns.kernel import Bools, Floats, Ints

_LOG_ODDS = 9.0
_FEWEST_ROWS = 64
_LEAST_KEPT, _MOST_KEPT = 0.02, 0.15
_FEWEST_EPOCHS, _USUAL_SWING, _SURPRISE, _LEAST_FALL = 5, 0.08, 4.0, 0.15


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
    if odds.max() <= _LOG_ODDS:
        return None
    row = int(starts[1 + odds.argmax()])
    # Or the past would go on outweighing the rows that contradict it.
    return Change(row, float(np.clip(weights[row:].sum() / weights[:row].sum() / 4, _LEAST_KEPT, _MOST_KEPT)))


def find_fall(
    levels: Floats, information: Floats, firsts: Ints, since: int, outcomes: Outcomes
) -> Change | None:
    """A fall of the level in the newest epochs, far beyond its usual swings, after the row `since`.

    Where each visitor gets the favourite, that cannot be told from a fall of the favourites alone.
    """
    weights = 1 / (1 / (information + 1e-9) + _USUAL_SWING**2)
    total, first, second = np.cumsum([weights, weights * levels, weights * levels**2], axis=1)[:, :-1]
    newer, sums = np.cumsum([information[::-1], (information * levels)[::-1]], axis=1)[:, -2::-1] + 1e-300
    usual = first / total
    scores = (sums / newer - usual) / np.sqrt(second / total - usual**2 + _USUAL_SWING**2 + 1 / newer)
    is_possible = (np.arange(len(scores)) + 1 >= _FEWEST_EPOCHS) & (firsts[:-1] >= since)
    is_possible &= firsts[1:] + _FEWEST_ROWS <= len(outcomes.rewards)
    if not (is_possible & (scores < -_SURPRISE)).any():
        return None
    row = int(firsts[1 + np.where(is_possible, scores, 0).argmin()])
    # Near a rate of 1, a great change in the log-odds is none in the reward.
    before, after = (
        outcomes.weights[rows]
        @ outcomes.rewards[rows]
        / (outcomes.weights[rows] @ outcomes.shares[rows] + 1e-300)
        for rows in (np.s_[row // 2 : row], np.s_[row:])
    )
    return Change(row, _LEAST_KEPT) if after < before - _LEAST_FALL * abs(before) else None
