"""Estimated regret against the truth, where every arm has enough data."""

import numpy as np
import pytest

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.simulation.scenarios import SCENARIOS
from benchmarks.regret_error import coarsened, relative_error


@pytest.mark.parametrize("scenario", ["steady", "daily", "switch", "fatigue"])
@pytest.mark.parametrize("changes", [{}, {"policy": "random"}, {"policy": "thompson", "half_life": "3h"}])
def test_it_is_within_a_tenth(scenario, changes):
    rng = np.random.default_rng(0)
    world = coarsened(SCENARIOS[scenario](rng), 30)
    assert abs(relative_error(world, ExperimentConfig(exploration_floor=0.5, **changes), rng)) < 0.1
