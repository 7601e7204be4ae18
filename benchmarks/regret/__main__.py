"""The regret of `adaptive` through the real `Engine`, as a share of the best textbook sampler's."""

from dataclasses import replace

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.simulation.loop import play
from bandit_worker.simulation.scenarios import SCENARIOS
from bandit_worker.simulation.workers import EventByEvent
from bandit_worker.simulation.world import World
from benchmarks.regret.scenarios import HELD_BACK, TUNING
from benchmarks.regret.table import Run, is_due, parser_for, print_table
from benchmarks.regret.textbook import TEXTBOOKS, textbook_regret

GROUPS = {"built-in": SCENARIOS, "tuning": TUNING, "held-back": HELD_BACK}


def publications(world: World, every: int) -> Ints:
    """The steps that get a new policy: those that are due, and those at which the arms change."""
    steps, live = np.arange(len(world.means)), ~np.isnan(world.means)
    arms_change = np.append(True, (live[1:] != live[:-1]).any(axis=1))
    return np.flatnonzero(is_due(steps, every) | arms_change)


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


def run(name: str, seed: int, every: int) -> Run:
    world_rng, own_rng, *rngs = np.random.default_rng([seed, *name.encode()]).spawn(2 + len(TEXTBOOKS))
    world = (SCENARIOS | TUNING | HELD_BACK)[name](world_rng)
    rivals = [textbook_regret(world, *each) for each in zip(TEXTBOOKS.values(), rngs, strict=True)]
    return Run(*run_adaptive(world, every, own_rng), rivals)


def main() -> None:
    parser = parser_for("benchmarks.regret", __doc__)
    parser.add_argument("group", choices=GROUPS)
    arguments = parser.parse_args()
    print_table(GROUPS[arguments.group], run, arguments)


if __name__ == "__main__":
    main()
