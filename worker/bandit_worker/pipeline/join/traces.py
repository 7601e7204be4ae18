"""What each unit was shown and earned in impression experiments, for the learner to judge it by."""

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table, as_matrix, inlined, kernel
from bandit_worker.pipeline.formats.evidence import CLICK_TRACE, IMPRESSION_TRACE, Samples, Traces
from bandit_worker.pipeline.join.entries import UNSAVED
from bandit_worker.pipeline.join.memory import Memory
from bandit_worker.pipeline.join.samples import samples_at


def trace_impressions(memory: Memory, places: Ints, units: Ints, cells: Table) -> Traces | None:
    """Remembers the unit of each accepted impression."""
    if not memory.has_units(units):
        return None
    traces = np.empty(len(places), IMPRESSION_TRACE)
    count = _shown(memory.units, places, np.ascontiguousarray(units), as_matrix(cells), as_matrix(traces))
    return Traces(traces[:count], np.empty(0, CLICK_TRACE), Samples.none())


def trace_clicks(memory: Memory, places: Ints, units: Ints, cells: Table) -> Traces | None:
    """With one of each for every cell. An impression without a unit takes that of its first click with one.

    So a correction goes where its click went, whatever unit it names.
    """
    if not len(cells) or not memory.has_units(units):
        return None
    clicks, is_adopted = np.empty(len(cells), CLICK_TRACE), np.zeros(len(cells), np.bool_)
    count = _clicked(
        memory.entries, memory.units, places, units, as_matrix(cells), as_matrix(clicks), is_adopted
    )
    adopted = np.flatnonzero(is_adopted)
    shown, places = np.empty(len(adopted), IMPRESSION_TRACE), places[adopted]
    if not len(adopted):
        return Traces(shown, clicks[:count], Samples.none())
    as_matrix(shown)[:, :-1] = as_matrix(cells)[adopted, : as_matrix(shown).shape[1] - 1]
    shown["reward_code"], shown["unit"] = memory.placements_at(places)["reward_code"], memory.units[places]
    return Traces(shown, clicks[:count], samples_at(memory, places))


@inlined
def _short(unit: int) -> int:
    """Above 0 if there is one. Two of a million units may then be one, which harms nothing."""
    return unit and max(unit & 0x7FFFFFFF, 1)


@inlined
def _fill(trace: Ints, cell: Ints, unit: int) -> None:
    for column in range(len(trace) - 1):
        trace[column] = cell[column]
    trace[-1] = unit


@kernel
def _shown(held: Table, places: Ints, units: Ints, cells: Ints, traces: Ints) -> int:
    count = 0
    for index, place in enumerate(places):
        held[place] = _short(units[index])
        if held[place]:
            _fill(traces[count], cells[index], held[place])
            count += 1
    return count


@kernel
def _clicked(
    entries: Table, held: Table, places: Ints, units: Ints, cells: Ints, traces: Ints, is_adopted: Bools
) -> int:
    count = 0
    for index, place in enumerate(places):
        if units[index] and not held[place]:
            held[place], is_adopted[index] = -_short(units[index]), True
            entries[place]["tagged"] |= UNSAVED
        if held[place]:
            _fill(traces[count], cells[index], held[place])
            count += 1
    return count
