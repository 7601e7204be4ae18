"""The order in which a recording is replayed or played."""

import numpy as np

from bandit_worker.columns.kernel import Ints


def play_times(times: Ints, lateness: int) -> Ints:
    """Sort a file's rows by these, stably, and none is late.

    Rows that are only a little out of order keep their places, so of two copies the first in the file wins.
    """
    newest = np.maximum.accumulate(times)
    return np.where(times >= newest - lateness // 2, newest, times)
