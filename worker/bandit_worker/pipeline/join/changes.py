"""Collects what one shuffle message changes."""

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table, concatenate
from bandit_worker.core.outcomes import CLICKS, IMPRESSIONS, OUTCOMES
from bandit_worker.pipeline.formats import evidence
from bandit_worker.pipeline.formats.evidence import Samples, Traces
from bandit_worker.pipeline.join.refusals import DueLetter

UNCOUNTED = len(OUTCOMES)
"""As the earlier outcome of a click that has just been read."""


class Changes:
    def __init__(self) -> None:
        self.counts = np.zeros((2, len(OUTCOMES)), np.int64)
        self.impression_cells: list[Table] = []
        self.click_cells: list[Table] = []
        self.samples: list[Samples] = []
        self._traces: list[Traces] = []
        self.paired: list[Table] = []
        self.dead_letters: list[DueLetter] = []

    def count_impressions(self, outcomes: Ints) -> None:
        self.counts[IMPRESSIONS] += np.bincount(outcomes, minlength=len(OUTCOMES))

    def count_clicks(self, rows: Table, before: Ints, after: Ints, is_final: Bools | bool) -> None:
        """Move each from one count to another. The learner does that for a click with two rows."""
        if (is_paired := rows["pair"] != 0).any():
            paired = np.empty(len(rows), evidence.PAIRED_OUTCOME)
            paired["pair"], paired["route"] = rows["pair"], rows["route"]
            paired["outcome"], paired["is_final"] = after, is_final
            self.paired.append(paired.compress(is_paired & ((before != after) | is_final)))
            before, after = before[~is_paired], after[~is_paired]
        self.counts[CLICKS] += np.bincount(after, minlength=UNCOUNTED)
        self.counts[CLICKS] -= np.bincount(before, minlength=UNCOUNTED)[:UNCOUNTED]

    def impressions(self) -> Table:
        return evidence.summed_impressions(concatenate(self.impression_cells, evidence.IMPRESSION_CELL))

    def clicks(self) -> Table:
        return evidence.summed_clicks(concatenate(self.click_cells, evidence.CLICK_CELL))

    def add_traces(self, traces: Traces | None) -> None:
        if traces and traces.nbytes:
            self._traces.append(traces)

    def traces(self) -> Traces | None:
        return Traces.merge(self._traces) if self._traces else None
