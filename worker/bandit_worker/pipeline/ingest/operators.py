"""JMESPath's truth and comparisons, on columns of tokens. What they cannot decide is UNKNOWN."""

import numpy as np

from bandit_worker.columns.kernel import Bools, Bytes, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import same_bytes
from bandit_worker.columns.tokens import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NULL,
    OBJECT,
    TEXT,
    TOKEN,
    UNKNOWN,
    UNSIGNED,
    as_blocks,
    make_tokens,
    number_of,
)

FALSE, TRUE, UNDECIDED, NO_ANSWER = range(4)
_ANSWERS = np.array([(BOOLEAN, 0, 0), (BOOLEAN, 0, 1), (UNKNOWN, 0, 0), (NULL, 0, 0)], TOKEN)

COMPARISONS = ("eq", "ne", "lt", "lte", "gt", "gte", "starts_with")
_EQ, _NE, _LT, _LTE, _GT, _GTE, _STARTS_WITH = range(len(COMPARISONS))
_EXACT_AS_FLOAT = 1 << 53


def truth(tokens: Table) -> Ints:
    """FALSE for null, false and what is empty; else TRUE, or UNDECIDED."""
    answers = np.empty(len(tokens), np.int64)
    _truth(tokens, answers)
    return answers


def as_answers(answers: Ints) -> Table:
    return _ANSWERS.take(answers)


def choose(is_first: Bools, first: Table, second: Table) -> Table:
    return np.where(is_first, as_blocks(first), as_blocks(second)).view(TOKEN)


def unknown_where(is_unknown: Bools, tokens: Table) -> Table:
    return choose(is_unknown, make_tokens(1, UNKNOWN), tokens)


def compare(comparison: str, left: Table, right: Table, text: Bytes) -> Ints:
    """`right` may be one token for all."""
    answers = np.empty(len(left), np.int64)
    _compare_all(COMPARISONS.index(comparison), left, right, text, answers)
    return answers


@kernel
def _truth(tokens: Table, answers: Ints) -> None:
    for index in range(len(tokens)):
        kind = tokens[index]["kind"]
        if kind in (TEXT, LIST):
            answers[index] = tokens[index]["size"] > 0
        elif kind in (OBJECT, UNKNOWN):
            answers[index] = UNDECIDED
        else:
            answers[index] = tokens[index]["value"] if kind == BOOLEAN else kind != NULL


@inlined
def _is_number(token: Row) -> bool:
    return token["kind"] in (INTEGER, UNSIGNED, FLOAT)


@inlined
def _is_exact(token: Row) -> bool:
    kind = token["kind"]
    return bool(kind == FLOAT or (kind == INTEGER and -_EXACT_AS_FLOAT < token["value"] < _EXACT_AS_FLOAT))


@inlined
def _compare_numbers(comparison: int, left: float, right: float) -> bool:
    if comparison in (_EQ, _NE):
        return (left == right) == (comparison == _EQ)
    if comparison in (_LT, _GT):
        return left < right if comparison == _LT else left > right
    return left <= right if comparison == _LTE else left >= right


@inlined
def _compare(comparison: int, left: Row, right: Row, text: Bytes) -> int:
    kind, other = left["kind"], right["kind"]
    if kind == TEXT and other == TEXT and comparison in (_EQ, _NE, _STARTS_WITH):
        fits = left["size"] >= right["size"] if comparison == _STARTS_WITH else left["size"] == right["size"]
        is_same = fits and same_bytes(text, left["value"], text, right["value"], right["size"])
        return int(is_same != (comparison == _NE))
    if kind == UNKNOWN or other == UNKNOWN or comparison == _STARTS_WITH:
        return UNDECIDED
    if _is_number(left) and _is_number(right):
        if not (_is_exact(left) and _is_exact(right)):
            return UNDECIDED
        first, second = number_of(kind, left["value"]), number_of(other, right["value"])
        return int(_compare_numbers(comparison, first, second))
    if comparison in (_EQ, _NE):
        if kind == other and kind in (LIST, OBJECT):
            return UNDECIDED
        is_equal = kind == other and (kind == NULL or left["value"] == right["value"])
        return int(is_equal == (comparison == _EQ))
    are_ordered = (kind == TEXT or _is_number(left)) and (other == TEXT or _is_number(right))
    return UNDECIDED if are_ordered else NO_ANSWER


@kernel
def _compare_all(comparison: int, left: Table, right: Table, text: Bytes, answers: Ints) -> None:
    for index in range(len(answers)):
        answers[index] = _compare(comparison, left[index], right[min(index, len(right) - 1)], text)
