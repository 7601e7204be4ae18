"""Gives an event that may concern both its impression and its unit a row for each one's shard."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Table, kernel
from bandit_worker.pipeline.formats import shuffle


def one_row_for_each_route(clicks: Table) -> Table:
    is_paired = clicks["route"] == shuffle.BY_BOTH
    if not is_paired.any():
        return clicks
    rows = clicks.take(np.arange(len(clicks)).repeat(1 + is_paired))
    _pair(rows)
    return rows


def with_copies_for_units(early: list[shuffle.EarlyImpression]) -> Iterator[shuffle.EarlyImpression]:
    for each in early:
        yield each
        if each.has_copy:
            yield replace(each, row=[*shuffle.id_of_unit(each.get("unit")), *each.row[2:]], is_copy=True)


@kernel
def _pair(rows: Table) -> None:
    """A pair's key is the same whenever its record is read."""
    place = 0
    for index in range(len(rows) - 1):
        row, twin = rows[index], rows[index + 1]
        place = place + 1 if index and row["offset"] == rows[index - 1]["offset"] else 0
        if row["route"] == shuffle.BY_BOTH:
            origin = scramble(scramble(row["input_id"]) + row["offset"])
            # A replay that sorts may put a record's clicks in several rounds, each with its own places.
            content = row["id_low"] ^ row["click_id"] ^ row["metric"] ^ scramble(row["time"])
            row["pair"] = twin["pair"] = scramble(origin + place) ^ content | 1
            row["route"], twin["route"] = shuffle.BY_IMPRESSION, shuffle.BY_UNIT
            twin["id_low"], twin["id_high"] = shuffle.id_of_unit(row["unit"])
