"""Arrays that live long and are replaced by larger ones."""

import mmap

import numpy as np
from numpy.typing import DTypeLike

from bandit_worker.columns.kernel import Table

_SMALL_BYTES = 1 << 20  # the heap reuses these well, and fresh pages are slow


def zeros_apart(length: int, dtype: DTypeLike) -> Table:
    """On pages of its own, which take no memory until they are written, and go back to the system with it.

    On the heap, each would leave a hole that is too small for the next.
    """
    if (size := length * np.dtype(dtype).itemsize) <= _SMALL_BYTES:
        return np.zeros(length, dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype)
