"""Discovered categories: each value's `category_key`, and a spelling for each key."""

import numpy as np

from bandit_worker.columns.hashing import hash_bytes
from bandit_worker.columns.kernel import Bytes, Floats, Table, inlined, kernel
from bandit_worker.columns.numbering import distinct
from bandit_worker.columns.tokens import FLOAT, NULL, TEXT
from bandit_worker.core.feature_values import UNLISTED, as_category
from bandit_worker.core.limits import MAX_NAME_LENGTH
from bandit_worker.pipeline.formats.categories import Spellings, category_key, key_of_hash
from bandit_worker.pipeline.ingest.folding import fold_table, write_folded
from bandit_worker.pipeline.ingest.names import token_texts, write_token


def discover(tokens: Table, data: Bytes) -> tuple[Floats, Spellings]:
    """Nothing is remembered between calls, so a feature with millions of values takes no memory."""
    keys = np.empty(len(tokens))
    _find_keys(tokens, data, fold_table(), np.empty(4 * MAX_NAME_LENGTH, np.uint8), keys)
    known = np.flatnonzero(keys >= 0)
    found, places = distinct(keys[known].astype(np.int64))
    examples = np.empty(len(found), np.int64)
    examples[places] = known
    texts = map(str.strip, token_texts(data, tokens.take(examples)))
    spellings = dict(zip(found.tolist(), texts, strict=True))
    if len(rows := np.flatnonzero(tokens["kind"] == FLOAT)):  # only Python can spell them
        bits, places = distinct(tokens["value"][rows])
        numbers = [as_category(each) or "" for each in bits.view(np.float64).tolist()]
        own = list(map(category_key, numbers))
        keys[rows] = np.take(own, places)
        spellings |= {int(key): text for key, text in zip(own, numbers, strict=True) if key >= 0}
    return keys, spellings


@inlined
def _is_too_long(text: Bytes, size: int) -> bool:
    length = size
    if size > MAX_NAME_LENGTH:
        for byte in text[:size]:
            length -= byte & 0xC0 == 0x80  # a character's later bytes
    return size < 0 or length > MAX_NAME_LENGTH


@kernel
def _find_keys(tokens: Table, data: Bytes, folds: Table, folded: Bytes, keys: Floats) -> None:
    for index in range(len(tokens)):
        token, size = tokens[index], 0
        if token["kind"] == TEXT:
            size = write_folded(data, token["value"], token["value"] + token["size"], folds, folded)
        elif token["kind"] != NULL and token["kind"] != FLOAT:
            size = write_token(data, token, folded, 0)
        if _is_too_long(folded, size):
            keys[index] = UNLISTED
        else:
            keys[index] = key_of_hash(hash_bytes(folded, 0, size, 0)[0]) if size else np.nan
