"""An experiment's clicks by epoch and delay. Few of those cells have any, so only they are kept."""

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, inlined, kernel
from bandit_worker.pipeline.formats.evidence import DELAY_EDGES, NO_DELAY
from bandit_worker.pipeline.formats.snapshot import ARRIVAL

_BINS = len(DELAY_EDGES)


def merged(arrivals: Table, old_places: Ints, clicks: Table, clicked_in: Ints, epochs: int) -> Table:
    """The rows in their new epochs, with the click cells added."""
    rows = np.zeros((epochs, _BINS), np.int32)
    result = np.zeros(_number_rows(arrivals, old_places, clicks, clicked_in, rows), ARRIVAL)
    _add(arrivals, old_places, clicks, clicked_in, rows, result)
    return result


@kernel
def _number_rows(old: Table, old_places: Ints, clicks: Table, clicked_in: Ints, rows: Table) -> int:
    """Gives the [epoch, bin] `rows` that are in use their numbers, and returns how many there are."""
    for each in old:
        rows[old_places[each["epoch"]], each["bin"]] = 1
    for index, click in enumerate(clicks):
        if click["delay_bin"] != NO_DELAY:
            rows[clicked_in[index], click["delay_bin"]] = 1
    count = 0
    for epoch in range(len(rows)):
        for delay_bin in range(_BINS):
            rows[epoch, delay_bin], count = count, count + rows[epoch, delay_bin]
    return count


@inlined
def _place(rows: Table, result: Table, epoch: int, delay_bin: int) -> int:
    place: int = rows[epoch, delay_bin]
    result[place]["epoch"], result[place]["bin"] = epoch, delay_bin
    return place


@kernel
def _add(old: Table, old_places: Ints, clicks: Table, clicked_in: Ints, rows: Table, result: Table) -> None:
    for each in old:
        row = result[_place(rows, result, old_places[each["epoch"]], each["bin"])]
        row["clicks"] += each["clicks"]
        row["count"] += each["count"]
        row["reward"] += each["reward"]
        row["square"] += each["square"]
    for index, click in enumerate(clicks):
        if click["delay_bin"] == NO_DELAY:
            continue
        row = result[_place(rows, result, clicked_in[index], click["delay_bin"])]
        row["clicks"] += click["clicks"]
        if click["size"] or click["size_before"]:
            count = click["clicks"] + click["corrections"]
            row["count"] += count
            row["reward"] += np.sign(count) * abs(click["reward"])
            row["square"] += np.sign(count) * abs(click["square"])
            if count < 0:  # rounding may leave something where nothing is, or less than nothing
                row["reward"] = max(row["reward"], 0.0) * (row["count"] > 0)
                row["square"] = max(row["square"], 0.0) * (row["count"] > 0)
