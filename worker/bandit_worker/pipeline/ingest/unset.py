"""Protobuf cannot tell a field that was left unset from a zero, an empty string or an empty list.

Paths see those values, so that `coupon != ''` means what it says. An event's field takes them for absent.
"""

from typing import Any

import numpy as np

from bandit_worker.columns.kernel import BLOCK_ROWS, Bools, Row, Table, inlined, kernel, table_type
from bandit_worker.columns.tokens import FLOAT, INTEGER, LIST, TEXT, copy_tokens, number_of, set_token
from bandit_worker.config.mapping import EventMapping

UNSET_RULE = table_type("column", "is_zero_kept", "kind")
"""The kind of token that an unset value becomes."""


class ZerosOmitted(dict[str, Any]):
    """A parsed record of such a format."""


def takes_zero(mapping: EventMapping, field: str) -> bool:
    """Whether 0 is an ordinary value of it."""
    return field in ("impression_id", "arm", "reward") or (field == "position" and not mapping.first_position)


def is_unset(mapping: EventMapping, field: str, value: object) -> bool:
    return value in ("", []) or (value == 0 and value is not False and not takes_zero(mapping, field))


def with_unset_replaced(tokens: Table, omits_zeros: Bools, rules: Table) -> Table:
    """Of [row, column] tokens. They are copied if any is unset, since other mappings read them too."""
    if _replace(tokens, omits_zeros, rules, False):
        _replace(tokens := copy_tokens(tokens), omits_zeros, rules, True)
    return tokens


@inlined
def _is_empty(token: Row, is_zero_kept: bool) -> bool:
    if token["kind"] in (TEXT, LIST):
        return bool(token["size"] == 0)
    is_number = token["kind"] in (INTEGER, FLOAT)
    return is_number and not is_zero_kept and number_of(token["kind"], token["value"]) == 0


@kernel
def _replace(tokens: Table, omits_zeros: Bools, rules: Table, may_write: bool) -> bool:
    """Unless it may write, it returns whether it would."""
    for start in range(0, len(tokens), BLOCK_ROWS):
        block = tokens[start : start + BLOCK_ROWS]
        for rule in rules:
            column, is_zero_kept = np.uint64(rule["column"]), rule["is_zero_kept"]
            for row in range(len(block)):
                if _is_empty(block[row, column], is_zero_kept) and omits_zeros[start + row]:
                    if not may_write:
                        return True
                    set_token(block[row, column], rule["kind"], 0, 0)
    return False
