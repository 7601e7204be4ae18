"""How a discovered category travels: as a number among the features, with its spelling beside them."""

import math

import numpy as np

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import Floats, kernel
from bandit_worker.columns.numbering import distinct
from bandit_worker.core.feature_values import UNLISTED, fold
from bandit_worker.core.limits import MAX_NAME_LENGTH

Spellings = dict[int, str]
"""By `category_key`. Any of a category's spellings may stand for it."""

_LEAST_KEY, _PAST_KEYS = 1 << 33, 1 << 52
_FEW_SPELLINGS = 100


@kernel
def key_of_hash(hashed: int) -> float:
    """One bit is always set, so that few other values in a context are as large as a key."""
    return float(hashed & (_PAST_KEYS - 1) | _LEAST_KEY)


def category_key(text: str) -> float:
    """A whole number below 2^52, whatever the text's case and spaces. NaN if empty, UNLISTED if too long."""
    if len(folded := fold(text)) > MAX_NAME_LENGTH:
        return UNLISTED
    return key_of_hash(hash_text(folded)) if folded else math.nan


def spellings_in(contexts: Floats, spellings: Spellings) -> Spellings:
    """Those that these contexts need, and maybe a few more."""
    if len(spellings) <= _FEW_SPELLINGS:
        return spellings
    keys, _ = distinct(contexts[(contexts >= _LEAST_KEY) & (contexts < _PAST_KEYS)].astype(np.int64))
    return {key: text for key in keys.tolist() if (text := spellings.get(key))}
