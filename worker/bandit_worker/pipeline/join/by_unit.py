"""Attribution by unit: a unit's first exposure opens a window, which is credited with the unit's clicks.

"First" is by event time, whatever the order of reading. So until the watermark passes a window's start, the
exposures and clicks in it are kept. If an earlier exposure turns up, the window is withdrawn with all that it
has earned, and they are applied again.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, as_matrix, concatenate, stack
from bandit_worker.core.outcomes import ACCEPTED, DUPLICATE, IMPRESSIONS, INVALID, LATE, ORPHAN, WAITING
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.checkpoint import PLACEMENT, REPEAT, UNIT_CLICK, Checkpoint
from bandit_worker.pipeline.formats.evidence import IMPRESSION_CELL
from bandit_worker.pipeline.formats.shuffle import CLICK_ROW, IMPRESSION_ROW, KEPT, RESTRICTED
from bandit_worker.pipeline.join import windows
from bandit_worker.pipeline.join.attribution import EARLY, watermark_seconds
from bandit_worker.pipeline.join.changes import UNCOUNTED
from bandit_worker.pipeline.join.crediting import Step, credit
from bandit_worker.pipeline.join.entries import DEDUP, UNSAVED
from bandit_worker.pipeline.join.journal import Journal
from bandit_worker.pipeline.join.memory import Memory
from bandit_worker.pipeline.join.refusals import HeldLetters
from bandit_worker.pipeline.join.samples import samples_at

# A click is counted by the first of these that it has in any window.
_TALLIES = {"accepted": ACCEPTED, "duplicate": DUPLICATE, "invalid": INVALID}
_CLICK_WORDS = CLICK_ROW.itemsize // 8
_REPEATED = ("id_low", "id_high", "time", "arm", "flags", "unit_experiment")


class UnitJoin:
    def __init__(self, checkpoints: Sequence[Checkpoint], watermark: int, held: HeldLetters) -> None:
        self.repeats = Journal(REPEAT, [each.repeats for each in checkpoints], watermark)
        self.clicks = Journal(UNIT_CLICK, [each.unit_clicks for each in checkpoints], watermark - EARLY)
        self._held = held

    def __len__(self) -> int:
        return len(self.repeats) + len(self.clicks)

    def apply(self, step: Step, exposures: Table, contexts: Floats, clicks: Table) -> None:
        if len(exposures):
            is_overtaken = np.empty(len(exposures), np.bool_)
            windows.find_overtaken(_windows(step), exposures, is_overtaken)
            if is_overtaken.any():
                withdrawn, their_contexts = self._withdraw(step, exposures.compress(is_overtaken))
                exposures = concatenate([withdrawn, exposures], IMPRESSION_ROW)
                contexts = stack([their_contexts, contexts])
            order = np.argsort(exposures["time"], kind="stable")
            self._admit(step, exposures.take(order), contexts.take(order, axis=0))
        if len(clicks):
            self._add_clicks(step, clicks)

    def expire(self, step: Step) -> None:
        self.repeats.take_before(step.watermark)
        if len(clicks := self.clicks.take_before(step.watermark - EARLY)):
            self._held.release(clicks)
            before = _outcomes(clicks)
            step.changes.count_clicks(clicks, before, np.where(before == WAITING, ORPHAN, before), True)

    def _admit(self, step: Step, rows: Table, contexts: Floats) -> None:
        step.reserve(len(rows))
        memory, (outcomes, places) = step.memory, np.empty((2, len(rows)), np.int64)
        rows["position"] = 0  # a unit's later exposures may be anywhere
        numbers = memory.placements.number(rows)
        memory.used = windows.admit_exposures(_windows(step), memory.used, rows, numbers, outcomes, places)
        step.changes.count_impressions(outcomes)

        if len(repeated := np.flatnonzero(outcomes == DUPLICATE)):
            repeats, hosts = np.empty(len(repeated), REPEAT), places[repeated]
            for name in _REPEATED:
                repeats[name] = rows[name][repeated]
            arms = memory.placements_at(hosts)["arm"]
            repeats["crossed"] = np.where(arms == repeats["arm"], 0, arms)
            _count_crossovers(step, rows.take(repeated[repeats["crossed"] != 0]), repeats, +1)
            if step.ledger:
                crossed = np.flatnonzero(repeats["crossed"])
                step.ledger.note_crossovers(memory.entries[hosts[crossed]], arms[crossed])
            self.repeats.add(repeats.compress(memory.entries["time"][hosts] >= step.watermark))

        if len(opening := np.flatnonzero(outcomes == ACCEPTED)):
            rows, places, contexts = rows.take(opening), places[opening], contexts.take(opening, axis=0)
            contexts[rows["flags"] & KEPT != 0] = 0  # no model learns from a unit that has come back
            memory.store_contexts(places, contexts)
            _count_windows(step, rows, places, +1)
            self._credit_again(step, step, rows, places, +1)

    def _withdraw(self, step: Step, overtaken: Table) -> tuple[Table, Floats]:
        """Undo the unsettled windows of these units and experiments. Returns their exposures and contexts."""
        scopes, firsts = np.unique(_scopes(overtaken), return_index=True)
        memory, overtaken = step.memory, overtaken.take(firsts)
        overtaken["policy_version"] = RESTRICTED
        owners, places = _listed(windows.list_unsettled, step, overtaken)
        openers, placements = overtaken.take(owners), memory.placements_at(places)
        for name in PLACEMENT.names or ():
            openers[name] = placements[name]
        openers["time"] = memory.entries["time"][places]
        step.changes.counts[IMPRESSIONS, ACCEPTED] -= len(places)
        _count_windows(step, openers, places, -1)

        # Copies with no clicks earn again just what these did.
        copies, block = Memory(spare_entries=0), memory.export(places)
        block.table["is_clicked"], copies.watched = False, memory.watched
        copies.restore(block, watermark_seconds(step.watermark))
        self._credit_again(step, step._replace(memory=copies), openers, places, -1)
        memory.entries["tagged"][places] |= DEDUP | UNSAVED

        found = self.repeats.find(overtaken)
        repeats = self.repeats.take(found[np.isin(_scopes(self.repeats.table.take(found)), scopes)])
        repeated = overtaken.take(scopes.searchsorted(_scopes(repeats)))
        for name in _REPEATED:
            repeated[name] = repeats[name]
        step.changes.counts[IMPRESSIONS, DUPLICATE] -= len(repeats)
        _count_crossovers(step, repeated.compress(repeats["crossed"] != 0), repeats, -1)
        contexts = stack([block.contexts, np.empty((len(repeats), 0))])
        return concatenate([openers, repeated], IMPRESSION_ROW), contexts

    def _credit_again(self, step: Step, target: Step, rows: Table, places: Ints, sign: int) -> None:
        """Credit the clicks that were read before to the windows at `places`, which `rows` opened."""
        if not len(found := self.clicks.find(rows)):
            return
        clicks = self.clicks.table.take(found)
        before, (which, hosts) = _outcomes(clicks), _listed(windows.list_open, step, clicks)
        is_wanted = np.isin(hosts, places)
        _credit(target, clicks, which[is_wanted], step.memory.entries["id_low"][hosts[is_wanted]], sign)
        self.clicks.put(found, clicks)
        self._count(step, clicks, before, _outcomes(clicks))

    def _add_clicks(self, step: Step, rows: Table) -> None:
        clicks = np.zeros(len(rows), UNIT_CLICK)
        as_matrix(clicks)[:, :_CLICK_WORDS] = as_matrix(rows)
        which, hosts = _listed(windows.list_open, step, clicks)
        _credit(step, clicks, which, step.memory.entries["id_low"][hosts], +1)
        outcomes = _outcomes(clicks)
        outcomes[(outcomes == WAITING) & (clicks["time"] < step.watermark)] = LATE
        self._count(step, clicks, np.full(len(clicks), UNCOUNTED), outcomes)
        self._held.release(clicks.compress(outcomes == LATE))
        self.clicks.add(clicks.compress(outcomes != LATE))

    def _count(self, step: Step, clicks: Table, before: Ints, after: Ints) -> None:
        step.changes.count_clicks(clicks, before, after, is_final=after == LATE)
        if self._held:
            step.changes.dead_letters += self._held.refuse(clicks.compress(after == INVALID))


def _windows(step: Step) -> windows.Windows:
    return windows.Windows(
        step.memory.entries, step.memory.slots, step.memory.placements.table, step.watermark
    )


def _listed(kernel: Callable[[windows.Windows, Table, Ints], int], step: Step, rows: Table) -> Ints:
    """[row's index or window's place, pair] The kernel counts on past the room that it is given."""
    found = np.empty((2 * len(rows), 2), np.int64)
    while (count := kernel(_windows(step), rows, found)) > len(found):
        found = np.empty((count, 2), np.int64)
    return found[:count].T


def _scopes(rows: Table) -> Ints:
    """Tells each unit and experiment."""
    return np.asarray(rows["id_low"] + rows["id_high"] + rows["unit_experiment"])


def _outcomes(clicks: Table) -> Ints:
    return np.select([clicks[name] > 0 for name in _TALLIES], list(_TALLIES.values()), WAITING)


def _credit(step: Step, clicks: Table, which: Ints, window_ids: Ints, sign: int) -> None:
    """Credit each click of `which` to its window, and keep its tallies."""
    rows = as_matrix(clicks)[which, :_CLICK_WORDS].view(CLICK_ROW).ravel()
    rows["id_low"], outcomes = window_ids, np.full(len(rows), WAITING)
    credit(step, rows, outcomes, sign)
    for name, outcome in _TALLIES.items():
        clicks[name] += sign * np.bincount(which[outcomes == outcome], minlength=len(clicks))


def _cells(step: Step, rows: Table, is_traffic: bool) -> Table:
    step.changes.impression_cells.append(cells := np.zeros(len(rows), IMPRESSION_CELL))
    windows.start_cells(rows, cells)
    if not is_traffic:
        cells["policy_version"], cells["first"], cells["last"] = RESTRICTED, FOREVER, NEVER
    return cells


def _count_windows(step: Step, rows: Table, places: Ints, sign: int) -> None:
    _cells(step, rows, is_traffic=sign > 0)["impressions"] = sign
    step.changes.samples.append(samples := samples_at(step.memory, places))
    samples.rows["is_click"] = samples.rows["is_withdrawn"] = sign < 0
    if step.ledger:
        step.ledger.note_windows(rows, sign)


def _count_crossovers(step: Step, rows: Table, repeats: Table, sign: int) -> None:
    """`rows` has one for each of the repeats that crossed."""
    cells = _cells(step, rows, is_traffic=False)
    cells["arm"], cells["crossovers"] = repeats["crossed"][repeats["crossed"] != 0], sign
