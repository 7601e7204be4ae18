"""The rows that contextual models learn from."""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.formats.evidence import SAMPLE, Samples
from bandit_worker.join.memory import Memory


def samples_at(memory: Memory, places: Ints, rewards: Floats | None = None) -> Samples:
    """Of those impressions that have a context; with `rewards`, of the clicks on them."""
    contexts = memory.contexts
    if not contexts.shape[1]:
        return Samples.none()
    if rewards is not None:
        places, which = np.unique(places, return_inverse=True)
        rewards = np.bincount(which, rewards, len(places)).astype(np.float64)
    has_context = contexts[places, 0] != 0
    places, rows = places[has_context], np.zeros(has_context.sum(), SAMPLE)
    placed = memory.placements_at(places)
    rows["arm"], rows["position"] = placed["arm"], placed["position"]
    rows["time"] = memory.entries["time"][places]
    if rewards is not None:
        rows["is_click"], rows["reward"] = True, rewards[has_context]
    return Samples(rows, contexts.take(places, axis=0))
