"""How often the first `decided` verdict is wrong, for several values of `tolerated_loss`."""

import argparse
from typing import NamedTuple

import numpy as np

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.feedback import AggregateFeedback
from bandit_worker.offline.simulation.loop import run_closed_loop
from bandit_worker.offline.simulation.scenarios import steady_traffic
from bandit_worker.offline.simulation.world import World

LIFTS = (0, 0.02, 0.05, 0.2)
TOLERANCES = (0.002, 0.0005, 0.0001)
_RATE, _VISITORS_PER_SECOND, _VISITORS = 0.05, 1, 1_000_000


class Call(NamedTuple):
    visitors: int
    leader: str


def first_calls(lift: float, policy: str, rng: np.random.Generator) -> dict[float, Call]:
    """The verdict does not steer traffic, so one run serves for every tolerance."""
    settings = ExperimentConfig(policy=policy, tolerated_loss=max(TOLERANCES))
    times_s, arriving = steady_traffic(2, _VISITORS_PER_SECOND, _VISITORS / _VISITORS_PER_SECOND, 1)
    means = np.tile([_RATE, _RATE * (1 + lift)], (len(arriving), 1))
    window_s = settings.attribution_window.total_seconds()
    world = World(["a", "b"], times_s, arriving, means, window_s, median_delay_s=60)
    calls: dict[float, Call] = {}
    for visitors, (_, published) in zip(
        world.visitors.cumsum(), run_closed_loop(world, settings, rng, AggregateFeedback), strict=True
    ):
        verdict, best = published.verdict, max(arm.mean for arm in published.arms)
        for tolerance in TOLERANCES:
            if verdict.decided and verdict.expected_loss <= tolerance * best:
                calls.setdefault(tolerance, Call(visitors, verdict.leader))
        if len(calls) == len(TOLERANCES):
            break
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regret.verdicts", description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--policy", default="adaptive")
    arguments = parser.parse_args()
    print(
        "| true lift | tolerated_loss | decided | for the worse arm | median visitors by then |\n|"
        + "---|" * 5
    )
    for number, lift in enumerate(LIFTS):
        runs = [
            first_calls(lift, arguments.policy, np.random.default_rng([number, run]))
            for run in range(arguments.runs)
        ]
        for tolerance in TOLERANCES:
            calls = [run[tolerance] for run in runs if tolerance in run]
            wrong = sum(call.leader == "a" for call in calls) if lift else "-"
            visitors = f"{np.median([call.visitors for call in calls]):,.0f}" if calls else "-"
            print(f"| {lift:.0%} | {tolerance:g} | {len(calls)} | {wrong} | {visitors} |", flush=True)


if __name__ == "__main__":
    main()
