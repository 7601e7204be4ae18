"""Checks tokens against the events' JSON Schema. It may refuse what pydantic takes, never the reverse."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from bandit_worker.columns.kernel import BLOCK_ROWS, Bools, Bytes, Row, Table, inlined, kernel, table_type
from bandit_worker.columns.tokens import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NULL,
    OBJECT,
    TEXT,
    UNSIGNED,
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
        _check(tokens, text, self._table, is_violated)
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
def _is_met(token: Row, text: Bytes, constraint: Row) -> bool:
    kind = token["kind"]
    if not constraint["kinds"] >> kind & 1:
        return False
    if kind == TEXT:
        length = token["size"]
        if length > constraint["max_length"]:
            for at in range(token["value"], token["value"] + token["size"]):
                length -= text[at] & 0xC0 == 0x80  # a character's later bytes
        return bool(constraint["min_length"] <= length <= constraint["max_length"])
    if kind in (INTEGER, FLOAT):
        return bool(constraint["least"] <= number_of(kind, token["value"]) <= constraint["most"])
    return True


@kernel
def _check(tokens: Table, text: Bytes, constraints: Table, is_violated: Bools) -> None:
    is_violated[:] = False
    for start in range(0, len(tokens), BLOCK_ROWS):
        block = tokens[start : start + BLOCK_ROWS]
        for constraint in constraints:
            column = np.uint64(constraint["column"])
            for row in range(len(block)):
                if not _is_met(block[row, column], text, constraint):
                    is_violated[start + row] = True
