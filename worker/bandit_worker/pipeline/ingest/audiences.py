"""Numbers each impression's set of eligible arms, since arms are compared among like visitors."""

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Table, inlined, kernel
from bandit_worker.columns.tokens import LIST
from bandit_worker.pipeline.formats.shuffle import AUDIENCE_SHIFT, AUDIENCES
from bandit_worker.pipeline.ingest.mapper import Events
from bandit_worker.pipeline.ingest.names import hash_name

WANTED = (AUDIENCES - 1) << AUDIENCE_SHIFT
"""In a row's `flags`, until it has its number."""
_ONE_LEAF = np.array([0, -1])


@inlined
def with_audience(flags: int, digest: int) -> int:
    return flags & ~WANTED | (1 + digest % (AUDIENCES - 1)) << AUDIENCE_SHIFT


def number_audiences(events: Events, scratch: Bytes, statuses: Ints, rows: Table) -> None:
    if events.eligible:
        lists, arms = map(np.ascontiguousarray, events.eligible)
        _number(events.text, lists, arms, scratch, _ONE_LEAF, statuses, rows)


@kernel
def _number(
    data: Bytes, lists: Table, arms: Table, scratch: Bytes, leaves: Ints, statuses: Ints, rows: Table
) -> None:
    """The order of a list does not matter."""
    first = 0
    for index, row in enumerate(rows):
        end = first + lists[index]["size"]
        if not statuses[index] and row["flags"] & WANTED and lists[index]["kind"] == LIST:
            total = 0
            for at in range(first, end):
                total += hash_name(data, arms[at : at + 1], leaves, 0, scratch)[1]
            row["flags"] = with_audience(row["flags"], total)
        first = end
