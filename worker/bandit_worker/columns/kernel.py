"""The one way that functions are compiled."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Table = NDArray[Any]  # one-dimensional, with named fields
Row = Any  # one item of a table

BLOCK_ROWS = 128
"""So many stay in the fastest cache while a kernel goes through each column."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile, and cache on disk. A kernel cannot allocate: its caller passes the output arrays.

    That switches off numba's reference counting, which otherwise costs more than the work in calls
    made for each row.
    """
    compiled = njit(cache=True, error_model="numpy", _nrt=False)(function)
    if hasattr(compiled, "_cache"):  # not under NUMBA_DISABLE_JIT
        # numba's own key is the kernel's file, but the machine code also holds what that file imports.
        compiled._cache._cache_file._source_stamp = _source_digest(function.__module__)
    return cast(_Function, compiled)


@cache
def _source_digest(module: str) -> bytes:
    """Of a module that is being imported, and of all that it has imported from its package."""
    source = Path(sys.modules[module].__file__ or "").read_text("utf-8")
    imports = re.findall(rf"^from ({module.split('.')[0]}\.\S+) import (\([^)]*|.*)", source, re.MULTILINE)
    names = [
        name
        for parent, members in imports
        for name in (parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members)))
        if name in sys.modules
    ]
    return hashlib.sha256(b"".join([source.encode(), *map(_source_digest, names)])).digest()


def inlined(function: _Function) -> _Function:
    """A kernel that others call for each row. A real call would pass seven words for each array."""
    compile_inline = njit(error_model="numpy", _nrt=False, forceinline=True, no_cfunc_wrapper=True)
    return cast(_Function, compile_inline(function))


def table_type(*names: str, floats: tuple[str, ...] = ()) -> np.dtype[Any]:
    """A row of 8-byte fields: the integers, then the floats."""
    return np.dtype([(name, "<i8") for name in names] + [(name, "<f8") for name in floats])


def as_matrix(table: Table) -> Ints:
    """The same memory as [row, field] integers, which one kernel can handle for every table."""
    return table.view(np.int64).reshape(len(table), table.itemsize // 8)


def concatenate(tables: list[Table], dtype: np.dtype[Any]) -> Table:
    """As `np.concatenate`, which copies named fields one at a time and is several times slower."""
    if len(tables) == 1:
        return tables[0]
    return np.concatenate([np.empty(0, np.int64), *(table.view(np.int64) for table in tables)]).view(dtype)


def stack(matrices: list[Floats]) -> Floats:
    """One below another, with zeros to the right of the narrower ones."""
    width = max((each.shape[1] for each in matrices), default=0)
    wide = [
        each if each.shape[1] == width else np.pad(each, ((0, 0), (0, width - each.shape[1])))
        for each in matrices
    ]
    return wide[0] if len(wide) == 1 else np.concatenate([np.empty((0, width)), *wide])


def as_bytes(data: bytes | memoryview) -> Bytes:
    """A read-only view, so that each kernel is compiled for one type of buffer."""
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)


def take_rows(table: Table, which: Ints | slice) -> Table:
    """As indexing, which copies field by field."""
    return table[which] if isinstance(which, slice) else table.take(which, axis=0)
