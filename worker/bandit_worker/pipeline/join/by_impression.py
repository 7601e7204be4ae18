"""Attribution by impression: a click waits for the impression that it names."""

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Table, concatenate
from bandit_worker.core.outcomes import ACCEPTED, INVALID, LATE, ORPHAN, WAITING
from bandit_worker.pipeline.formats.evidence import IMPRESSION_CELL
from bandit_worker.pipeline.formats.shuffle import CLICK_ROW
from bandit_worker.pipeline.join.attribution import EARLY, admit_impressions
from bandit_worker.pipeline.join.buffer import Buffer
from bandit_worker.pipeline.join.changes import UNCOUNTED
from bandit_worker.pipeline.join.crediting import Step, credit
from bandit_worker.pipeline.join.refusals import HeldLetters
from bandit_worker.pipeline.join.samples import samples_at
from bandit_worker.pipeline.join.traces import trace_impressions


class ImpressionJoin:
    def __init__(self, waiting: Table, held: HeldLetters) -> None:
        self.waiting, self._held = Buffer(CLICK_ROW), held
        self.waiting.add(waiting)

    def apply(self, step: Step, impressions: Table, contexts: Floats, clicks: Table) -> Bools:
        """Returns which impressions were accepted."""
        outcomes, memory = np.empty(len(impressions), np.int64), step.memory
        step.reserve(len(impressions))
        numbers = memory.placements.number(impressions)
        cells, places = np.empty(len(impressions), IMPRESSION_CELL), np.empty(len(impressions), np.int64)
        state = (memory.entries, memory.slots, memory.used, step.watermark)
        memory.used = admit_impressions(*state, impressions, outcomes, cells, places, numbers)
        step.changes.count_impressions(outcomes)
        is_accepted: Bools = outcomes == ACCEPTED
        places = places[: np.count_nonzero(is_accepted)]
        memory.store_contexts(places, contexts if len(places) == len(contexts) else contexts[is_accepted])
        step.changes.impression_cells.append(cells := cells[: len(places)])
        units = impressions["unit"] if len(places) == len(impressions) else impressions["unit"][is_accepted]
        step.changes.add_traces(trace_impressions(memory, places, units, cells))
        step.changes.samples.append(samples_at(memory, places))
        in_time = impressions[outcomes != LATE] if LATE in outcomes else impressions
        self._credit(step, self.waiting.take(self.waiting.find(in_time)), clicks)
        return is_accepted

    def expire(self, step: Step) -> None:
        if len(orphans := self.waiting.take_before(step.watermark - EARLY)):
            self._held.release(orphans)
            before, after = (np.full(len(orphans), each) for each in (WAITING, ORPHAN))
            step.changes.count_clicks(orphans, before, after, is_final=True)

    def _credit(self, step: Step, released: Table, clicks: Table) -> None:
        rows = concatenate([released, clicks], CLICK_ROW)
        outcomes, is_late = np.full(len(rows), WAITING), rows["time"] < step.watermark
        before, is_late[: len(released)] = outcomes.copy(), False
        before[len(released) :] = UNCOUNTED
        if step.is_version_1:
            outcomes[is_late] = LATE
        places = credit(step, rows, outcomes, is_traced=True)
        outcomes[is_late & (outcomes == WAITING)] = LATE  # its impression is no longer held
        step.changes.count_clicks(rows, before, outcomes, is_final=outcomes != WAITING)
        self.waiting.add(rows.take(np.flatnonzero(outcomes == WAITING)))
        if step.ledger:
            step.ledger.note_decisions(step.memory, outcomes, places)
        if INVALID in outcomes:
            step.changes.dead_letters += self._held.refuse(rows[outcomes == INVALID])
        if self._held:
            self._held.release(rows[outcomes != WAITING])
