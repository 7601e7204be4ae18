"""How often ordinary traffic raises the alert for a jump in an arm's rate: drift, sales and first windows."""

import argparse

import numpy as np

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.feedback import AggregateFeedback
from bandit_worker.offline.simulation.loop import run_closed_loop
from benchmarks.regret.closed_loop import FIRST_STEPS, coarsened
from benchmarks.regret.scenarios import HELD_BACK, SHIFTS, TUNING
from benchmarks.regret.table import print_heading, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100])
    seeds, scenarios, quiet = parser.parse_args().seeds, TUNING | HELD_BACK | SHIFTS, 0
    print_heading("scenario", "runs with a jump", "policies with one")
    for name, scenario in scenarios.items():
        runs = []
        for rng in map(np.random.default_rng, seeds):
            world, _ = coarsened(scenario(rng), 3, FIRST_STEPS)
            steps = run_closed_loop(world, ExperimentConfig(), rng, AggregateFeedback)
            runs.append([step.policy.jump is not None for step in steps])
        if alarms := sum(map(any, runs)):
            print_row([name, f"{alarms} of {len(runs)}", f"{np.concatenate(runs).mean():.1%}"])
        quiet += not alarms
    print(f"\n{quiet} of {len(scenarios)} scenarios had none.")


if __name__ == "__main__":
    main()
