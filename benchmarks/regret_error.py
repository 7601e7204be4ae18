"""How far estimated regret is from the truth after a simulated day: `python -m benchmarks.regret_error`."""

from dataclasses import replace

import numpy as np

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.simulation.loop import play
from bandit_worker.simulation.scenarios import SCENARIOS
from bandit_worker.simulation.trial import record_trial

SETTINGS = {
    "floor 0.5": ExperimentConfig(exploration_floor=0.5),
    "default": ExperimentConfig(),
}
_RUNS, _MINUTES_PER_STEP = 5, 10


def coarsened(world, factor):
    """The same visitors, in fewer and longer steps."""
    visitors = world.visitors.reshape(-1, factor).sum(axis=1)
    return replace(world, times_s=world.times_s[::factor], visitors=visitors, means=world.means[::factor])


def relative_error(world, settings, rng):
    steps = list(play(world, settings, rng))
    return steps[-1].policy.estimated_regret / record_trial(world, steps).regret()[-1] - 1


if __name__ == "__main__":
    for scenario in ("steady", "daily", "switch", "fatigue"):
        for name, settings in SETTINGS.items():
            rngs = map(np.random.default_rng, range(_RUNS))
            errors = [
                relative_error(coarsened(SCENARIOS[scenario](rng), _MINUTES_PER_STEP), settings, rng)
                for rng in rngs
            ]
            print(f"{scenario:10}{name:12}", *(f"{error:+7.1%}" for error in sorted(errors)), flush=True)
