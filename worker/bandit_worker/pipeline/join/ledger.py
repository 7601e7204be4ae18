"""The join's decisions row by row, for a replay that wants more than sums."""

from collections.abc import Callable

import numpy as np

from bandit_worker.columns.grouping import GREATEST, SUM, SUM_FLOATS, combine
from bandit_worker.columns.kernel import Bools, Ints, Table, concatenate, table_type
from bandit_worker.pipeline.formats.shuffle import BERNOULLI, KIND_BITS, UNIT_BITS
from bandit_worker.pipeline.join.memory import Memory

# What became of a click. The other fields are its impression's, and are 0 unless that `is_found`.
DECISION = table_type("outcome", "is_found", "time", "arm", "window")
# Credits with the same `impression`, code and `click` make up one reward.
CREDIT = table_type("impression", "reward_code", "is_watched", "click", "time", "clicks", floats=("reward",))
# Something that happened to a unit's window: it was `opened` (1) or withdrawn (-1), or had a crossover.
_WINDOW_EVENT = table_type("impression", "opened", "crossovers")
_NET = np.array([GREATEST, SUM, SUM_FLOATS])


def impression_keys(rows: Table, arms: Ints) -> Ints:
    """With the time, since an id may be accepted again; and the arm, since a unit has several windows."""
    return np.asarray((rows["id_low"] & UNIT_BITS) + rows["time"] + arms)


class Ledger:
    def __init__(self) -> None:
        self._accepted: list[Bools] = []
        self._windows: list[Table] = []
        self.decisions: list[Table] = []
        """For each message, of the clicks by impression: those that had waited, and then its own."""
        self._credits: list[Table] = []
        self._has_corrections = False

    def note_impressions(self, is_exposure: Bools, is_accepted: Bools) -> None:
        """Of one message. `is_accepted` is for those that are not exposures."""
        self._accepted.append(accepted := ~is_exposure)
        accepted[~is_exposure] = is_accepted

    def note_windows(self, rows: Table, opened: int) -> None:
        """`opened` is -1 for windows that are withdrawn."""
        self._note_window_events(impression_keys(rows, rows["arm"]), opened, 0)
        self._has_corrections |= opened < 0

    def note_crossovers(self, windows: Table, arms: Ints) -> None:
        """With the entry of its window, and that window's arm, for each."""
        self._note_window_events(impression_keys(windows, arms), 0, 1)

    def windows(self) -> Table:
        """Those that stand, with their crossovers."""
        events = concatenate(self._windows, _WINDOW_EVENT).copy()
        if len(withdrawals := np.flatnonzero(events["opened"] < 0)):
            # A withdrawn window's exposures are applied again, so it starts afresh if it opens again.
            keys, which = np.unique(events["impression"], return_inverse=True)
            last = np.full(len(keys), -1)
            np.maximum.at(last, which[withdrawals], withdrawals)
            events = events.compress(np.arange(len(events)) > last[which])
        return combine(events, np.array([SUM, SUM]))

    def accepted(self, keys: Callable[[], Ints]) -> Bools:
        """Which impressions were, or opened a window that stands. `keys` gives theirs, as joined."""
        accepted = np.concatenate(self._accepted)
        if self._windows:
            distinct, firsts = np.unique(keys(), return_index=True)
            accepted[firsts[np.isin(distinct, self.windows()["impression"])]] = True
        return accepted

    def note_decisions(self, memory: Memory, outcomes: Ints, places: Ints) -> None:
        decisions, found = np.zeros(len(outcomes), DECISION), np.flatnonzero(places >= 0)
        decisions["outcome"], decisions["is_found"] = outcomes, places >= 0
        placements = memory.placements_at(places[found])
        decisions["time"][found] = memory.entries["time"][places[found]]
        decisions["arm"][found], decisions["window"][found] = placements["arm"], placements["window"]
        self.decisions.append(decisions)

    def note_credits(self, impressions: Table, clicks: Table, cells: Table) -> None:
        """With one of each for every change to an impression's reward."""
        credits = np.empty(len(cells), CREDIT)
        credits["impression"] = impression_keys(impressions, cells["arm"])
        credits["reward_code"], credits["is_watched"] = cells["reward_code"], cells["is_watched"]
        # A success is the impression's, whichever clicks made and unmade it.
        by_content = clicks["time"] ^ clicks["reward"].view(np.int64)
        ids = np.where(clicks["click_id"], clicks["click_id"], by_content)
        credits["click"] = np.where(cells["reward_code"] & KIND_BITS == BERNOULLI, 0, ids)
        credits["time"] = clicks["time"]
        credits["clicks"], credits["reward"] = cells["clicks"], cells["reward"]
        self._credits.append(credits)
        self._has_corrections |= bool(cells["corrections"].any())

    def credits(self) -> Table:
        """A corrected click has its last amount, at the time when that was known."""
        credits = concatenate(self._credits, CREDIT)
        if not self._has_corrections:
            return credits
        credits = combine(credits.copy(), _NET)
        return credits.compress(credits["clicks"] > 0)  # the others were withdrawn with their windows

    def _note_window_events(self, keys: Ints, opened: int, crossovers: int) -> None:
        self._windows.append(events := np.empty(len(keys), _WINDOW_EVENT))
        events["impression"], events["opened"], events["crossovers"] = keys, opened, crossovers
