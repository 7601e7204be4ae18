"""Checks tokens against the events' JSON Schema. It may refuse what pydantic takes, never the reverse."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from bandit_worker.columns.kernel import (
    BLOCK_ROWS,
    Bools,
    Bytes,
    Ints,
    Row,
    Table,
    inlined,
    kernel,
    table_type,
)
from bandit_worker.columns.tokens import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NULL,
    OBJECT,
    TEXT,
    UNSIGNED,
    find_kinds,
    number_of,
)
from bandit_worker.messages.events import JsonSchema

_CONSTRAINT = table_type("column", "kinds", "min_length", "max_length", floats=("least", "most"))
_KINDS = {
    "null": [NULL],
    "boolean": [BOOLEAN],
    "integer": [INTEGER, UNSIGNED],
    "number": [INTEGER, FLOAT],
    "string": [TEXT],
    "array": [LIST],
    "object": [OBJECT],
}


class Constraints:
    def __init__(self, schemas: Iterable[tuple[int, JsonSchema]]) -> None:
        """For columns of a table. What is inside a list or an object is not looked at."""
        self._table = np.array([(column, *_constraint(each)) for column, each in schemas], _CONSTRAINT)

    def violated(self, tokens: Table, text: Bytes) -> Bools:
        """For each row of [row, column] tokens."""
        is_violated = np.empty(len(tokens), np.bool_)
        words = np.ascontiguousarray(tokens).view(np.int64)
        _check(tokens, words, np.empty(words.shape[1], np.int64), text, self._table, is_violated)
        return is_violated


def _options(schema: JsonSchema) -> list[JsonSchema]:
    return (
        [option for each in schema["anyOf"] for option in _options(each)] if "anyOf" in schema else [schema]
    )


def _constraint(schema: JsonSchema) -> tuple[float, ...]:
    options = _options(schema)
    keywords = {keyword: value for option in options for keyword, value in option.items()}
    kinds = {kind for option in options for kind in _KINDS[option["type"]]}
    least = keywords.get("minimum", math.nextafter(keywords.get("exclusiveMinimum", -math.inf), math.inf))
    if "maximum" in keywords:
        kinds.discard(UNSIGNED)
    lengths = (keywords.get("minLength", 0), keywords.get("maxLength", sys.maxsize))
    return sum(1 << kind for kind in kinds), *lengths, least, keywords.get("maximum", sys.float_info.max)


@inlined
def _has_length(token: Row, text: Bytes, least: int, most: int) -> bool:
    length = token["size"]
    if length > most:
        for at in range(token["value"], token["value"] + token["size"]):
            length -= text[at] & 0xC0 == 0x80  # a character's later bytes
    return bool(least <= length <= most)


@kernel
def _check(
    tokens: Table, words: Ints, seen: Ints, text: Bytes, constraints: Table, is_violated: Bools
) -> None:
    is_violated[:] = False
    for start in range(0, len(tokens), BLOCK_ROWS):
        find_kinds(words[start : start + BLOCK_ROWS], seen)
        for constraint in constraints:
            column = tokens[start : start + BLOCK_ROWS, constraint["column"]]
            kinds, allowed = seen[2 * constraint["column"]], constraint["kinds"]
            if kinds & ~allowed:
                for row, token in enumerate(column):
                    is_violated[start + row] |= not allowed >> token["kind"] & 1
            if kinds & 1 << TEXT:
                shortest, longest = constraint["min_length"], constraint["max_length"]
                for row, token in enumerate(column):
                    if token["kind"] == TEXT and not _has_length(token, text, shortest, longest):
                        is_violated[start + row] = True
            if kinds & (1 << INTEGER | 1 << FLOAT):
                least, most = constraint["least"], constraint["most"]
                for row, token in enumerate(column):
                    is_number = token["kind"] in (INTEGER, FLOAT)
                    if is_number and not least <= number_of(token["kind"], token["value"]) <= most:
                        is_violated[start + row] = True
