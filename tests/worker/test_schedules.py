"""The real stages on an in-memory log. `make soak` runs thousands more of these schedules."""

from collections import Counter

import pytest

from tests.support.schedules import run_schedule


@pytest.mark.parametrize("first_seed", range(0, 160, 20))
@pytest.mark.slow
def test_counts_are_exact_under_crashes_stale_writers_and_lost_writes(first_seed):
    faults = Counter()
    for seed in range(first_seed, first_seed + 20):
        print("seed", seed)
        faults += run_schedule(seed)
    assert (
        min(faults[each] for each in ("crash", "stale writer", "lost write", "late write", "trimmed shuffle"))
        > 5
    )
    assert min(faults["checkpoint of changes"], faults["fragment"]) > 3
