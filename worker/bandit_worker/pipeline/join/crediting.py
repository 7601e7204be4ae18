"""Credits clicks to the entries that their ids name, whether those are impressions or units' windows."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.pipeline.formats.evidence import CLICK_CELL, negate_clicks
from bandit_worker.pipeline.join import attribution
from bandit_worker.pipeline.join.changes import Changes
from bandit_worker.pipeline.join.ledger import Ledger
from bandit_worker.pipeline.join.memory import Memory
from bandit_worker.pipeline.join.samples import samples_at
from bandit_worker.pipeline.join.traces import trace_clicks


class Step(NamedTuple):
    """What the work on one message is given."""

    memory: Memory
    watermark: int
    changes: Changes
    ledger: Ledger | None
    is_version_1: bool = False

    def reserve(self, entries: int) -> None:
        self.memory.reserve(entries, attribution.watermark_seconds(self.watermark))


def credit(step: Step, rows: Table, outcomes: Ints, sign: int = 1, is_traced: bool = False) -> Ints:
    """Decides the `outcomes` that are WAITING, and returns the place of each row's entry, or -1.

    With a `sign` of -1, what they earn is taken away.
    """
    step.reserve(attribution.DEDUP_ENTRIES_PER_CLICK * len(rows))
    memory, cells = step.memory, np.empty(attribution.CELLS_PER_CLICK * len(rows), CLICK_CELL)
    places, cell_rows = np.empty(len(rows), np.int64), np.empty(len(cells), np.int64)
    memory.used, filled = attribution.credit_clicks(
        *(memory.entries, memory.slots, memory.used, step.watermark, rows, outcomes, cells, places),
        *(memory.placements.table, memory.watched, cell_rows, step.is_version_1),
    )
    cells, cell_rows = cells[:filled], cell_rows[:filled]
    if is_traced:
        step.changes.add_traces(trace_clicks(memory, places[cell_rows], rows["unit"][cell_rows], cells))
    samples = samples_at(memory, places[cell_rows], cells)
    if sign < 0:
        negate_clicks(cells, samples)
    step.changes.click_cells.append(cells)
    step.changes.samples.append(samples)
    if step.ledger:
        step.ledger.note_credits(memory.entries[places[cell_rows]], rows.take(cell_rows), cells)
    return places
