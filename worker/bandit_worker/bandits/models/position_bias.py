"""The position-based click model (Craswell et al., 2008): clicks = exposure × the arm's rate × examination.

Each position's examination is relative to the first's.
"""

import numpy as np
from scipy import special

from bandit_worker.columns.kernel import Floats

_SIGNIFICANCE = 0.001
_PSEUDO_CLICKS = 2
_ROUNDS = 50


def click_ratios(clicks: Floats, expected: Floats) -> Floats:
    """[position] Clicks over expected clicks, where `expected` takes all positions to be alike."""
    if not clicks.sum() > 0 or not expected.sum() > 0:
        return np.ones(len(clicks))
    factors = (clicks + _PSEUDO_CLICKS) / (expected * clicks.sum() / expected.sum() + _PSEUDO_CLICKS)
    return np.asarray(factors / factors[np.argmax(expected > 0)])


def is_significant(clicks: Floats, expected: Floats) -> bool:
    """A G-test, with G = 2 Σ O ln(O / E). Until it is significant, a correction would only add noise."""
    used = expected > 0
    if used.sum() < 2 or not clicks[used].sum() > 0:
        return False
    alike = expected[used] * clicks[used].sum() / expected[used].sum()
    statistic = 2 * special.rel_entr(clicks[used], alike).sum()
    return bool(special.chdtrc(used.sum() - 1, statistic) < _SIGNIFICANCE)


def fit_examination(exposure: Floats, clicks: Floats) -> Floats:
    """From [arm, position] totals, by fitting the arms' rates and the positions' factors in turn."""
    factors = np.ones(exposure.shape[1])

    def expected() -> Floats:
        return np.asarray((clicks.sum(axis=1) / np.maximum(exposure @ factors, 1e-300)) @ exposure)

    if is_significant(clicks.sum(axis=0), expected()):
        for _ in range(_ROUNDS):
            before, factors = factors, click_ratios(clicks.sum(axis=0), expected())
            if np.allclose(before, factors, rtol=1e-3):
                break
    return factors
