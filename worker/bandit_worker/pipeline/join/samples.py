"""The rows that contextual models learn from."""

import numpy as np

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.pipeline.formats.evidence import SAMPLE, Samples
from bandit_worker.pipeline.join.memory import Memory


def samples_at(memory: Memory, places: Ints, clicks: Table | None = None) -> Samples:
    """Of those impressions that have a context; with `clicks`, one cell each, of the rewards on them."""
    contexts = memory.contexts
    if not contexts.shape[1]:
        return Samples.none()
    is_wanted = contexts[places, 0] != 0
    if clicks is not None:
        is_wanted &= (clicks["reward"] != 0) & (clicks["is_watched"] == 0)
    places = places[is_wanted]
    if clicks is not None:
        places, firsts, which = np.unique(places, return_index=True, return_inverse=True)
    rows, placed = np.zeros(len(places), SAMPLE), memory.placements_at(places)
    for field in ("arm", "reward_code", "position"):
        rows[field] = placed[field]
    rows["time"] = memory.entries["time"][places]
    if len(memory.units):
        rows["unit"] = np.where(placed["unit_experiment"], 0, memory.units[places])
    if clicks is not None:
        rows["is_click"], rows["before"] = True, clicks["before"][is_wanted][firsts]
        rows["reward"] = np.bincount(which, clicks["reward"][is_wanted], len(places))
    return Samples(rows, contexts.take(places, axis=0))
