"""Attribution by unit: a unit's first exposure opens a window, which is credited with the unit's clicks.

"First" is by event time, whatever the order of reading. So until the watermark passes a window's start, the
exposures and clicks in it are kept. If an earlier exposure turns up, the window is withdrawn with all that it
has earned, and they are applied again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, as_matrix, concatenate, stack
from bandit_worker.core.limits import MAX_WINDOWS_PER_UNIT
from bandit_worker.core.outcomes import ACCEPTED, DUPLICATE, IMPRESSIONS, INVALID, LATE, ORPHAN, WAITING
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.checkpoint import PLACEMENT, REPEAT, UNIT_CLICK, UnitState
from bandit_worker.pipeline.formats.evidence import IMPRESSION_CELL
from bandit_worker.pipeline.formats.shuffle import CLICK_ROW, IMPRESSION_ROW, KEPT, RESTRICTED, HeldLetter
from bandit_worker.pipeline.join import windows
from bandit_worker.pipeline.join.attribution import EARLY, watermark_seconds
from bandit_worker.pipeline.join.changes import UNCOUNTED
from bandit_worker.pipeline.join.crediting import Step, credit
from bandit_worker.pipeline.join.entries import DEDUP, UNSAVED
from bandit_worker.pipeline.join.journal import Journal
from bandit_worker.pipeline.join.memory import Memory
from bandit_worker.pipeline.join.postponing import Postponed
from bandit_worker.pipeline.join.refusals import DueLetter, HeldLetters
from bandit_worker.pipeline.join.samples import samples_at

# A click is counted by the first of these that it has in any window.
_TALLIES = {"accepted": ACCEPTED, "duplicate": DUPLICATE, "invalid": INVALID}
_CLICK_WORDS = CLICK_ROW.itemsize // 8
_REPEATED = ("id_low", "id_high", "time", "arm", "flags", "unit_experiment")
_TOO_MANY_WINDOWS = (
    f"unit_id: the unit has {MAX_WINDOWS_PER_UNIT:,} windows already. Give each user an id of their own, or "
    "lengthen attribution_window"
)


class _Exposures(NamedTuple):
    rows: Table
    """Of exposures at the same time, the first opens the window."""
    contexts: Floats
    journaled: Ints
    """The places in the journal of the rows that come from there."""
    from_journal: slice


class UnitJoin:
    def __init__(self, stored: list[UnitState], watermark: int, held: HeldLetters) -> None:
        """From what `changes` gave."""
        self._repeats = Journal([each.repeats for each in stored], watermark)
        self._clicks = Journal([each.clicks for each in stored], watermark - EARLY)
        self._postponed, self._held = Postponed(stored[-1]), held
        held.add((), self._clicks.rows())

    def __len__(self) -> int:
        return len(self._repeats) + len(self._clicks) + len(self._postponed)

    def apply(self, step: Step, exposures: Table, contexts: Floats, clicks: Table) -> None:
        if self._postponed.heavy_units:
            must_wait = self._postponed.must_wait(exposures, step.watermark)
            self._postponed.add(waiting := exposures.compress(must_wait))
            step.changes.counts[IMPRESSIONS, WAITING] += len(waiting)
            _introduce_arms(step, waiting)
            exposures, contexts = (each.compress(~must_wait, axis=0) for each in (exposures, contexts))
        if len(exposures):
            self._add_exposures(step, exposures, contexts)
        if len(clicks):
            self._add_clicks(step, clicks)

    def end_message(self, step: Step, events: int, watermark: int) -> None:
        """The step's watermark is about to become this one."""
        self._postponed.pay(events)
        if self._postponed and len(due := self._postponed.take_due(watermark)):
            step.changes.counts[IMPRESSIONS, WAITING] -= len(due)
            self._add_exposures(step, due, np.empty((len(due), 0)))
        self._repeats.take_before(watermark)
        if len(clicks := self._clicks.take_before(watermark - EARLY)):
            self._held.release(clicks)
            before = _outcomes(clicks)
            step.changes.count_clicks(clicks, before, np.where(before == WAITING, ORPHAN, before), True)

    def changes(self, is_whole: bool) -> UnitState:
        repeats, clicks = self._repeats.changes(is_whole), self._clicks.changes(is_whole)
        postponed = self._postponed
        return UnitState(repeats, clicks, postponed.debt, postponed.heavy_units, postponed.rows())

    def _add_exposures(self, step: Step, rows: Table, contexts: Floats) -> None:
        exposures = _Exposures(rows, contexts, np.arange(0), slice(0))
        is_overtaking = np.empty(len(rows), np.bool_)
        windows.find_overtaking(_windows(step), rows, is_overtaking)
        if is_overtaking.any():
            again = self._withdraw(step, rows.compress(is_overtaking))
            rows = concatenate([again.rows, rows], IMPRESSION_ROW)
            exposures = again._replace(rows=rows, contexts=stack([again.contexts, contexts]))
        self._admit(step, exposures)

    def _admit(self, step: Step, exposures: _Exposures) -> None:
        rows, contexts, memory = exposures.rows, exposures.contexts, step.memory
        step.reserve(len(rows))
        rows["position"] = 0  # a unit's later exposures may be anywhere
        numbers, order = memory.placements.number(rows), np.argsort(rows["time"], kind="stable")
        outcomes, places, crossed = np.empty((3, len(rows)), np.int64)
        admitted = windows.Admitted(outcomes, places, crossed, np.zeros(len(rows), np.bool_))
        admitted.has_row[exposures.from_journal] = True
        marks = np.zeros(MAX_WINDOWS_PER_UNIT + 1, np.int64)
        memory.used = windows.admit_exposures(
            _windows(step), memory.used, rows, order, numbers, admitted, marks
        )
        step.changes.count_impressions(outcomes)
        self._keep_repeats(exposures, admitted)
        if len(crossing := np.flatnonzero(crossed)):
            _introduce_arms(step, rows.take(crossing))
            _count_crossovers(step, rows.take(crossing), crossed[crossing], +1)
            if step.ledger:
                step.ledger.note_crossovers(memory.entries[places[crossing]], crossed[crossing])
        if INVALID in outcomes:
            origins = dict.fromkeys(rows[["input_id", "offset"]][outcomes == INVALID].tolist())
            for input_id, offset in origins:
                record = HeldLetter(input_id, offset, None)
                step.changes.dead_letters.append(DueLetter("impressions", _TOO_MANY_WINDOWS, record))
        if len(opening := np.flatnonzero(outcomes == ACCEPTED)):
            rows, places, contexts = rows.take(opening), places[opening], contexts.take(opening, axis=0)
            if contexts.shape[1]:
                contexts[rows["flags"] & KEPT != 0] = 0  # no model learns from a unit that has come back
            memory.store_contexts(places, contexts)
            _count_windows(step, rows, places, +1)
            if len(found := self._clicks.find(rows)):
                self._credit_again(step, step, found, places, +1)

    def _keep_repeats(self, exposures: _Exposures, admitted: windows.Admitted) -> None:
        rows, _, journaled, known = exposures
        if len(journaled):
            experiments = rows["unit_experiment"][known] * (admitted.outcomes[known] == DUPLICATE)
            self._repeats.edit(journaled, crossed=admitted.crossed[known], unit_experiment=experiments)
            admitted.has_row[known] = False
        if len(new := np.flatnonzero(admitted.has_row)):
            repeats = np.empty(len(new), REPEAT)
            for name in _REPEATED:
                repeats[name] = rows[name][new]
            repeats["crossed"] = admitted.crossed[new]
            self._repeats.add(repeats)

    def _withdraw(self, step: Step, overtaking: Table) -> _Exposures:
        """Undo each later window of these units and experiments. Returns the exposures that they had."""
        overtaking = overtaking.take(np.argsort(overtaking["time"], kind="stable"))
        scopes, earliest = np.unique(_scopes(overtaking), return_index=True)
        memory, overtaking = step.memory, overtaking.take(earliest)
        overtaking["policy_version"] = RESTRICTED
        owners, places = _listed(windows.list_later, step, overtaking)
        openers, placements = overtaking.take(owners), memory.placements_at(places)
        for name in PLACEMENT.names or ():
            openers[name] = placements[name]
        openers["time"] = memory.entries["time"][places]
        _count_windows(step, openers, places, -1)
        if len(found := self._clicks.find(overtaking)):
            self._take_back(step, found, places)
        memory.entries["tagged"][places] |= DEDUP | UNSAVED

        # A repeat that was only counted goes wherever its opener does, so a copy of that stands for it.
        copies = openers.repeat(memory.entries["expiry_s"][places] & windows.COUNTED_REPEATS)
        journaled, repeats = self._later_repeats(step, overtaking, scopes)
        step.changes.counts[IMPRESSIONS, ACCEPTED] -= len(openers)
        step.changes.counts[IMPRESSIONS, DUPLICATE] -= len(copies) + len(repeats)
        rows = concatenate([openers, copies, repeats], IMPRESSION_ROW)
        contexts = stack([memory.contexts.take(places, axis=0), np.empty((len(rows) - len(openers), 0))])
        return _Exposures(rows, contexts, journaled, slice(len(rows) - len(repeats), len(rows)))

    def _later_repeats(self, step: Step, overtaking: Table, scopes: Ints) -> tuple[Ints, Table]:
        """Their places in the journal, and they as exposures. Their crossovers are taken back."""
        found = self._repeats.find(overtaking)
        self._postponed.charge(held := self._repeats.table.take(found))
        owners = scopes.searchsorted(_scopes(held)).clip(max=len(scopes) - 1)
        is_later = (scopes[owners] == _scopes(held)) & (held["time"] > overtaking["time"][owners])
        held, rows = held.compress(is_later), overtaking.take(owners[is_later])
        for name in _REPEATED:
            rows[name] = held[name]
        crossing = np.flatnonzero(held["crossed"])
        _count_crossovers(step, rows.take(crossing), held["crossed"][crossing], -1)
        return found[is_later], rows

    def _take_back(self, step: Step, found: Ints, places: Ints) -> None:
        """Copies of these windows with no clicks earn again just what they did, and that is taken away."""
        copies, block = Memory(spare_entries=0), step.memory.export(places)
        block.table["is_clicked"], copies.watched = False, step.memory.watched
        copies.restore(block, watermark_seconds(step.watermark))
        self._credit_again(step, step._replace(memory=copies), found, places, -1)
        windows.blank_dedup_entries(_windows(step), copies.entries[: copies.used])

    def _credit_again(self, step: Step, target: Step, found: Ints, places: Ints, sign: int) -> None:
        """Credit the clicks `found` in the journal to those of their windows that are at `places`."""
        self._postponed.charge(clicks := self._clicks.table.take(found))
        before, (which, hosts) = _outcomes(clicks), _listed(windows.list_open, step, clicks)
        wanted = np.sort(places)
        if (is_wanted := wanted.take(wanted.searchsorted(hosts), mode="clip") == hosts).any():
            _credit(target, clicks, which[is_wanted], step.memory.entries["id_low"][hosts[is_wanted]], sign)
            self._clicks.edit(found, **{name: clicks[name] for name in _TALLIES})
            self._count(step, clicks, before, _outcomes(clicks))

    def _add_clicks(self, step: Step, rows: Table) -> None:
        clicks = np.zeros(len(rows), UNIT_CLICK)
        as_matrix(clicks)[:, :_CLICK_WORDS] = as_matrix(rows)
        which, hosts = _listed(windows.list_open, step, clicks)
        _credit(step, clicks, which, step.memory.entries["id_low"][hosts], +1)
        outcomes = _outcomes(clicks)
        outcomes[(outcomes == WAITING) & (clicks["time"] < step.watermark)] = LATE
        self._count(step, clicks, np.full(len(clicks), UNCOUNTED), outcomes)
        if LATE in outcomes:
            self._held.release(clicks.compress(outcomes == LATE))
            clicks = clicks.compress(outcomes != LATE)
        self._clicks.add(clicks)

    def _count(self, step: Step, clicks: Table, before: Ints, after: Ints) -> None:
        step.changes.count_clicks(clicks, before, after, is_final=after == LATE)
        if (is_refused := (after == INVALID) & (before != INVALID)).any():
            step.changes.dead_letters += self._held.refuse(clicks.compress(is_refused))


def _windows(step: Step) -> windows.Windows:
    memory = step.memory
    return windows.Windows(memory.entries, memory.slots, memory.placements.table, step.watermark)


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


def _count_crossovers(step: Step, rows: Table, arms: Ints, sign: int) -> None:
    """`arms` are those of their windows."""
    cells = _cells(step, rows, is_traffic=False)
    cells["arm"], cells["crossovers"] = arms, sign


def _introduce_arms(step: Step, rows: Table) -> None:
    """These may open a window later, when no message names their arms. An empty cell has the name kept."""
    _cells(step, rows, is_traffic=True)["policy_version"] = RESTRICTED
