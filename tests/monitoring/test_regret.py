"""Estimated regret against the truth, where every arm has enough data."""

import numpy as np
import pytest

from bandit_worker.simulation.scenarios import SCENARIOS
from benchmarks.regret_error import SETTINGS, coarsened, relative_error


@pytest.mark.parametrize("scenario", ["steady", "daily", "switch", "fatigue"])
def test_it_is_within_a_tenth(scenario):
    rng = np.random.default_rng(0)
    world = coarsened(SCENARIOS[scenario](rng), 30)
    assert abs(relative_error(world, SETTINGS["floor 0.5"], rng)) < 0.1
