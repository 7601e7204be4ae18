"""Lets a kernel read Python objects, by address and through CPython's stable C API.

A kernel holds the interpreter's lock, so nothing changes under it. Its caller keeps the objects alive.
"""

import ctypes
from typing import Any

import numpy as np
from numba import types

from bandit_worker.columns.kernel import Bytes, Ints, Row, inlined
from bandit_worker.columns.memory import word_at

NULL, INTEGER, UNSIGNED, FLOAT, BOOLEAN, TEXT, CONTAINER = range(7)

# `value` is a number's bits, or where a text starts.
TOKEN = np.dtype([("kind", "<i4"), ("size", "<i4"), ("value", "<i8")])

_LANDMARKS = (None, True, False, str, int, float, 1 << 64)
_NONE, _TRUE, _FALSE, _STR, _INT, _FLOAT, _PAST_UNSIGNED, _RESULT = range(len(_LANDMARKS) + 1)
_WORD_BYTES = 8
_TYPE_AT = object.__basicsize__ - _WORD_BYTES
_LESS_THAN = 0


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return types.ExternalFunction(name, result(*arguments))


_word = types.int64
list_item = _function("PyList_GetItem", _word, _word, _word)
_as_utf8 = _function("PyUnicode_AsUTF8AndSize", _word, _word, _word)
_as_signed = _function("PyLong_AsLongLongAndOverflow", _word, _word, _word)
_as_unsigned = _function("PyLong_AsUnsignedLongLongMask", _word, _word)
_as_double = _function("PyFloat_AsDouble", types.float64, _word)
_compare = _function("PyObject_RichCompareBool", types.int32, _word, _word, types.int32)
_clear_error = _function("PyErr_Clear", types.void)
_copy = _function("memcpy", _word, _word, _word, _word)


def landmarks() -> Ints:
    """The addresses that `read_token` compares with, and a word for the API's second results."""
    return np.array([*map(id, _LANDMARKS), 0])


def slot_offset(holder: object, held: object) -> int:
    """Where objects of the holder's class, which has `__slots__`, keep what this one holds just once."""
    words = (ctypes.c_int64 * (type(holder).__basicsize__ // _WORD_BYTES)).from_address(id(holder))
    return _WORD_BYTES * list(words).index(id(held))


@inlined
def read_token(address: int, known: Ints, token: Row, text: Bytes, at: int) -> int:
    """Fill in the token. A string is copied to `text` at `at`; returns where it ends, or -1 on failure."""
    token["kind"], token["value"], token["size"] = NULL, 0, 0
    if address == known[_NONE]:
        return at
    kind, result = word_at(address + _TYPE_AT), known[_RESULT:].ctypes.data
    if kind == known[_STR]:
        start = _as_utf8(address, result)
        if not start or at + known[_RESULT] > len(text):
            _clear_error()
            return -1
        token["kind"], token["value"], token["size"] = TEXT, at, known[_RESULT]
        _copy(text[at:].ctypes.data, start, known[_RESULT])
        return int(at + known[_RESULT])
    if kind == known[_INT]:
        known[_RESULT] = 0
        token["kind"], token["value"] = INTEGER, _as_signed(address, result)
        if known[_RESULT]:
            if known[_RESULT] != 1 or not _compare(address, known[_PAST_UNSIGNED], _LESS_THAN):
                return -1
            token["kind"], token["value"] = UNSIGNED, _as_unsigned(address)
    elif kind == known[_FLOAT]:
        token["kind"], token["value"] = FLOAT, np.float64(_as_double(address)).view(np.int64)
    elif address == known[_TRUE] or address == known[_FALSE]:
        token["kind"], token["value"] = BOOLEAN, address == known[_TRUE]
    else:
        token["kind"] = CONTAINER
    return at


@inlined
def as_float(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))
