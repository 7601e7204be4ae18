"""The regret of `adaptive` through the real `Engine`, as a share of the best textbook sampler's."""

import argparse
from dataclasses import replace
from statistics import geometric_mean

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.simulation.loop import play
from bandit_worker.simulation.scenarios import SCENARIOS, Scenario
from bandit_worker.simulation.workers import EventByEvent
from bandit_worker.simulation.world import World
from benchmarks.regret.scenarios import HELD_BACK, TUNING
from benchmarks.regret.textbook import TEXTBOOKS, textbook_regret

GROUPS = {"built-in": SCENARIOS, "tuning": TUNING, "held-back": HELD_BACK}
_FIRST_STEPS = 60


def publications(world: World, every: int) -> Ints:
    """The steps that get a new policy: the first ones, those at which the arms change, and every nth."""
    steps, live = np.arange(len(world.means)), ~np.isnan(world.means)
    arms_change = np.append(True, (live[1:] != live[:-1]).any(axis=1))
    return np.flatnonzero((steps < _FIRST_STEPS) | (steps % every == 0) | arms_change)


def run_adaptive(world: World, every: int, rng: np.random.Generator) -> tuple[float, float, float]:
    """True regret, estimated regret, and the share of published intervals that held the truth."""
    starts = publications(world, every)
    visitors = np.add.reduceat(world.visitors, starts)
    weights = world.visitors[:, None] + 1e-9
    means, gaps = (
        np.add.reduceat(each * weights, starts) / np.add.reduceat(weights, starts)
        for each in (world.means, world.gaps)
    )
    times_s = np.append(world.times_s[starts], world.times_s[-1])
    coarse = replace(world, times_s=times_s, visitors=visitors, means=means)
    regret, held, columns = 0.0, [], {arm: column for column, arm in enumerate(world.arms)}
    for step, (shown, policy) in enumerate(
        play(coarse, ExperimentConfig(policy="adaptive"), rng, EventByEvent)
    ):
        regret += shown @ gaps[step]
        served = [arm for arm in policy.arms if arm.weight]
        held.append(
            sum(arm.interval[0] <= means[step, columns[arm.arm]] <= arm.interval[1] for arm in served)
            / len(served)
        )
    return regret, policy.estimated_regret, float(np.average(held, weights=np.diff(times_s)))


def measure(name: str, scenario: Scenario, seeds: int, every: int) -> float:
    rows = []
    for seed in range(seeds):
        world_rng, own_rng, *rngs = np.random.default_rng([seed, *name.encode()]).spawn(2 + len(TEXTBOOKS))
        world = scenario(world_rng)
        rivals = [textbook_regret(world, *each) for each in zip(TEXTBOOKS.values(), rngs, strict=True)]
        rows.append([*run_adaptive(world, every, own_rng), *rivals])
    regrets, estimates, coverage, *rivals = np.transpose(rows)
    best = min(rivals, key=np.mean)
    ratio = regrets.mean() / best.mean()
    error = np.std(regrets - ratio * best) / best.mean() / max(seeds - 1, 1) ** 0.5
    cells = [
        name,
        *(f"{each.mean():,.0f}" for each in (*rivals, regrets)),
        f"{ratio:.2f} ± {error:.2f}",
        f"{coverage.mean():.0%}",
        f"{estimates.mean() / regrets.mean():.2f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return float(ratio)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regret", description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        help=f"to save time, adaptive alone publishes only every nth step after the first {_FIRST_STEPS}",
    )
    arguments = parser.parse_args()
    columns = ["scenario", *TEXTBOOKS, "adaptive", "ratio", "coverage", "estimated / true regret"]
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
    ratios = [measure(*each, arguments.seeds, arguments.every) for each in GROUPS[arguments.group].items()]
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.2f}. Worst: {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
