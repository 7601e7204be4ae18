"""How far the inputs have come together, when each has gaps that only the others can confirm."""

from itertools import permutations

import numpy as np
import pytest

from bandit_worker import Config
from bandit_worker.core.units import MINUTE, SECOND
from bandit_worker.pipeline.formats.shuffle import CLICK_ROW
from bandit_worker.pipeline.ingest.outbox import Cursor, Outbox
from bandit_worker.pipeline.ingest.records import Rows
from tests.support.events import T0


def minutes_reached(partitions, batch_size):
    """Each partition is read to its end in turn, and then all lie idle."""
    config = Config.from_table({"experiments": {"x": {}}})
    outbox = Outbox({number: Cursor() for number in range(len(partitions))}, config)
    for number, minutes in enumerate(partitions):
        clicks = np.zeros(len(minutes), CLICK_ROW)
        clicks["time"], clicks["offset"] = T0 * SECOND + np.array(minutes) * MINUTE, range(len(minutes))
        for start in range(0, len(clicks), batch_size):
            outbox.add(number, Rows(clicks=clicks[start : start + batch_size]), start + batch_size)
        outbox.note_end(number)
    for number in [*outbox.cursors] * 5:  # each refresh crosses at least one of the five gaps
        outbox.note_end(number)
    return (outbox.highest_watermark() - T0 * SECOND) // MINUTE


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_partitions_confirm_each_others_gaps_in_whatever_order_they_are_read(batch_size):
    shifts = [[0, 0, 0, *(minute for minute in range(180) if minute // 30 % 3 == each)] for each in range(3)]
    for partitions in permutations(shifts):
        assert minutes_reached(partitions, batch_size) == 177  # the third row from the end


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_misdated_runs_at_the_ends_of_idle_partitions_stay_unconfirmed(batch_size):
    misdated = [*range(30), *range(1000, 1127)]
    assert minutes_reached([misdated] * 3, batch_size) == 29
