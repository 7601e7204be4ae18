"""Keeps records that may be past the size or nesting limit off the fast path, which enforces neither."""

import numpy as np

from bandit_worker.columns.kernel import Bools, Bytes, Ints, as_bytes, kernel
from bandit_worker.ingest.records import Records
from bandit_worker.limits import MAX_NESTING, MAX_RECORD_BYTES


def within_limits(records: Records) -> list[bytes]:
    """The values, with an empty one in place of each suspect."""
    values = records.values
    if records.longest <= 2 * MAX_NESTING:
        return values
    suspect = np.empty(len(values), np.bool_)
    _mark(as_bytes(b"".join(values)), np.fromiter(map(len, values), np.int64, len(values)), suspect)
    screened = values.copy()
    for index in np.flatnonzero(suspect):
        screened[index] = b""
    return screened


@kernel
def _mark(data: Bytes, sizes: Ints, suspect: Bools) -> None:
    start = 0
    for index in range(len(sizes)):
        value, openings = data[start : start + sizes[index]], 0
        for at in range(len(value)):
            openings += value[at] | 0x20 == 0x7B  # [ or {
        suspect[index] = openings > MAX_NESTING or sizes[index] > MAX_RECORD_BYTES
        start += sizes[index]
