"""Reads Python objects from a kernel, by address. No other file does.

It calls CPython's stable C API, and assumes two things beyond it: an object's header ends with its type,
and a msgspec struct keeps each field in a slot at a fixed offset. Both are checked before the first read.
A kernel holds the interpreter's lock, so nothing changes under it. Its caller keeps the objects alive.
"""

import ctypes
import platform
from functools import cache
from typing import Any

import msgspec
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bandit_worker.columns.kernel import Bytes, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.tokens import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NULL,
    OBJECT,
    TEXT,
    UNKNOWN,
    UNSIGNED,
    TokenTable,
    make_tokens,
)
from bandit_worker.core.errors import BanditError

Route = list[tuple[Any, str]]
"""From an object to a value inside it: at each step, a struct's class and one of its fields."""

_KNOWN_OBJECTS = (None, True, False, str, int, float, list, 1 << 64)
_NONE, _TRUE, _FALSE, _STR, _INT, _FLOAT, _LIST, _PAST_UNSIGNED, _RESULT = range(len(_KNOWN_OBJECTS) + 1)
_WORD_BYTES = 8
_TYPE_AT = object.__basicsize__ - _WORD_BYTES
_LESS_THAN = 0


def list_token(items: list[Any]) -> Table:
    return make_tokens(1, LIST, id(items), len(items))


class SlotReader:
    def __init__(self, routes: list[Route]) -> None:
        _check_this_python()
        self._routes = _as_addresses(routes)

    def read(self, lists: Table, table: TokenTable, text: Bytes, text_end: int) -> tuple[Table, int]:
        """Adds the lists' elements to a table with a column for each route, and one that is always null.

        `lists` come from `list_token` or an earlier read, where a LIST holds an address. Here each gets its
        first row instead, so it can be read only once. A route that meets another class gives null.
        Strings are added to `text`. Returns the new rows, and the text's new end.
        """
        return _read(lists, self._routes, table, text, text_end)


def _read(lists: Table, routes: Ints, table: TokenTable, text: Bytes, text_end: int) -> tuple[Table, int]:
    first = len(table.tokens)
    tokens = table.add(_count_elements(lists))
    tokens.view(np.uint8).fill(NULL)
    known = np.array([*map(id, _KNOWN_OBJECTS), 0])  # one more word takes the API's second results
    return tokens, _read_lists(lists, first, routes, known, tokens, text, text_end)


def _as_addresses(routes: list[Route]) -> Ints:
    """[route] In turn the class that an object must have and the offset of a slot in it, and then 0."""
    table = np.zeros((len(routes), 2 * max(map(len, routes), default=0) + 1), np.int64)
    for row, route in zip(table, routes, strict=True):
        row[: 2 * len(route)] = [each for step in route for each in (id(step[0]), _slot_offset(*step))]
    return table


def _words(holder: object) -> list[int]:
    """Within the object, so this is safe whatever its layout."""
    return list((ctypes.c_int64 * (type(holder).__basicsize__ // _WORD_BYTES)).from_address(id(holder)))


def _slot_offset(struct: Any, field: str) -> int:
    marker = object()
    return _WORD_BYTES * _words(struct(**{field: marker})).index(id(marker))


@cache
def _check_this_python() -> None:
    """Reads a known record, so that another layout of objects is an error and never a wrong count."""
    values: list[object] = [None, True, -7, 1 << 63, 0.5, "é", {}]
    names = [f"field_{index}" for index in range(len(values))]
    inner = msgspec.defstruct("Inner", [(name, Any, None) for name in names], frozen=True, gc=False)
    outer = msgspec.defstruct("Outer", [("inner", Any, None)], frozen=True, gc=False)
    records = [outer(inner(*values))]
    expected = [(NULL, 0, 0), (BOOLEAN, 0, 1), (INTEGER, 0, -7), (UNSIGNED, 0, -(1 << 63))]
    expected += [(FLOAT, 0, 0x3FE << 52), (TEXT, 2, 0), (OBJECT, 0, 0), (NULL, 0, 0)]
    # The layout first, from Python, since a kernel that followed a wrong address would crash.
    if (
        platform.python_implementation() == "CPython"
        and all(_words(each)[_TYPE_AT // _WORD_BYTES] == id(type(each)) for each in (*records, 0.5))
        and {*map(id, values)} <= {*_words(inner(*values))}
    ):
        routes, text = _as_addresses([[(outer, "inner"), (inner, n)] for n in names]), np.empty(2, np.uint8)
        tokens, _ = _read(list_token(records), routes, TokenTable(0, len(routes) + 1), text, 0)
        if tokens[0].tolist() == expected and text.tobytes() == "é".encode():
            return
    raise BanditError(
        f"{platform.python_implementation()} {platform.python_version()} with msgspec {msgspec.__version__} "
        "lays out objects in a way that the decoder does not know. Use 64-bit CPython 3.11 to 3.14, with "
        "the version of msgspec that bandit-worker asks for."
    )


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return types.ExternalFunction(name, result(*arguments))


def _follow(_typing: Any, _address: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), build


_word, _word_at = types.int64, intrinsic(_follow)
_list_item = _function("PyList_GetItem", _word, _word, _word)
_list_size = _function("PyList_Size", _word, _word)
_as_utf8 = _function("PyUnicode_AsUTF8AndSize", _word, _word, _word)
_as_signed = _function("PyLong_AsLongLongAndOverflow", _word, _word, _word)
_as_unsigned = _function("PyLong_AsUnsignedLongLongMask", _word, _word)
_as_double = _function("PyFloat_AsDouble", types.float64, _word)
_compare = _function("PyObject_RichCompareBool", types.int32, _word, _word, types.int32)
_clear_error = _function("PyErr_Clear", types.void)
_copy = _function("memcpy", _word, _word, _word, _word)


@inlined
def _read_token(address: int, known: Ints, token: Row, text: Bytes, at: int) -> int:
    """Fills in a null token. A string is copied to `text` at `at`; returns where it ends."""
    kind, result = _word_at(address + _TYPE_AT), known[_RESULT:].ctypes.data
    if kind == known[_STR]:
        start = _as_utf8(address, result)
        if not start or at + known[_RESULT] > len(text):
            _clear_error()
            token["kind"] = UNKNOWN
            return at
        token["kind"], token["value"], token["size"] = TEXT, at, known[_RESULT]
        _copy(text.ctypes.data + at, start, known[_RESULT])
        return int(at + known[_RESULT])
    if kind == known[_INT]:
        known[_RESULT] = 0
        token["kind"], token["value"] = INTEGER, _as_signed(address, result)
        if known[_RESULT]:
            if known[_RESULT] != 1 or not _compare(address, known[_PAST_UNSIGNED], _LESS_THAN):
                token["kind"] = UNKNOWN
                return at
            token["kind"], token["value"] = UNSIGNED, _as_unsigned(address)
    elif kind == known[_FLOAT]:
        token["kind"], token["value"] = FLOAT, np.float64(_as_double(address)).view(np.int64)
    elif address == known[_TRUE] or address == known[_FALSE]:
        token["kind"], token["value"] = BOOLEAN, address == known[_TRUE]
    elif kind == known[_LIST]:
        token["kind"], token["value"], token["size"] = LIST, address, _list_size(address)
    else:
        token["kind"] = OBJECT
    return at


@kernel
def _count_elements(lists: Table) -> int:
    count = 0
    for token in lists:
        count += token["size"] * (token["kind"] == LIST)
    return count


@kernel
def _read_lists(
    lists: Table, first: int, routes: Ints, known: Ints, tokens: Table, text: Bytes, at: int
) -> int:
    row, none = 0, known[_NONE]
    for token in lists:
        if token["kind"] != LIST:
            continue
        items, token["value"] = token["value"], first + row
        for index in range(token["size"]):
            item, own = _list_item(items, index), tokens[row]
            for leaf in range(len(routes)):
                address, step, route = item, np.uint64(0), routes[leaf]
                while address != none and route[step]:
                    is_expected = _word_at(address + _TYPE_AT) == route[step]
                    address = _word_at(address + route[step + np.uint64(1)]) if is_expected else none
                    step += np.uint64(2)
                if address != none:
                    at = _read_token(address, known, own[leaf], text, at)
            row += 1
    return at
