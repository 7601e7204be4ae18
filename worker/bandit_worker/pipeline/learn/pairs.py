"""Gives one count to a click that went both to its impression's shard and to its unit's."""

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, as_matrix, kernel
from bandit_worker.core.outcomes import ACCEPTED, DUPLICATE, INVALID, LATE, ORPHAN, SKIPPED, WAITING
from bandit_worker.pipeline.formats.shuffle import BY_UNIT
from bandit_worker.pipeline.formats.snapshot import PAIR

# The click has whichever of its two outcomes comes first here.
_RANKS = np.argsort([ACCEPTED, DUPLICATE, INVALID, WAITING, LATE, ORPHAN, SKIPPED])
_FINAL = 8


def count_pairs(pairs: Table, reports: Table, counts: Ints) -> Table:
    """Brings the clicks' `counts` up to date with the shards' reports. Returns the pairs that are left."""
    keys = np.unique(reports["pair"])
    places = pairs["key"].searchsorted(keys)
    is_new = pairs["key"].searchsorted(keys, "right") == places
    new = np.full((np.count_nonzero(is_new), 3), WAITING)
    new[:, 0] = keys[is_new]
    pairs = np.insert(as_matrix(pairs), places[is_new], new, axis=0).view(PAIR).ravel()
    counts[WAITING] += len(new)
    _apply(pairs, pairs["key"].searchsorted(reports["pair"]), reports, counts)
    return pairs.compress(pairs["by_impression"] & pairs["by_unit"] & _FINAL == 0)


@kernel
def _apply(pairs: Table, places: Ints, reports: Table, counts: Ints) -> None:
    for index, report in enumerate(reports):
        pair, state = pairs[places[index]], report["outcome"] | _FINAL * report["is_final"]
        counts[_outcome(pair["by_impression"], pair["by_unit"])] -= 1
        if report["route"] == BY_UNIT:
            pair["by_unit"] = state
        else:
            pair["by_impression"] = state
        counts[_outcome(pair["by_impression"], pair["by_unit"])] += 1


@kernel
def _outcome(one: int, other: int) -> int:
    one, other = one & ~_FINAL, other & ~_FINAL
    return one if _RANKS[one] < _RANKS[other] else other
