"""Regret and verdicts on real headline tests, each replayed with its observed click rates as the truth.

The data is the Upworthy Research Archive (Matias, Munger, Aubin Le Quéré and Ebersole, Scientific Data 8,
2021; CC BY 4.0). It is not in this repository.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.offline.simulation.world import World
from benchmarks.regret.closed_loop import run_policy
from benchmarks.regret.newsroom import Events, Sums, run_template
from benchmarks.regret.table import COLUMNS, cells_of, print_heading, print_row
from benchmarks.regret.textbook import TEXTBOOKS, textbook_regret

HALVES = {"tuning": slice(0, None, 2), "held-back": slice(1, None, 2)}
_STEPS, _STEP_S = 50, 600


def read_tests(path: Path) -> list[np.ndarray]:
    """Each test's click rates, in the order of the file."""
    rates = (pl.col("clicks") / pl.col("impressions")).alias("rates")
    arms = pl.read_csv(path, columns=["test", "impressions", "clicks"], schema_overrides={"test": pl.String})
    return [each.to_numpy() for each in arms.group_by("test", maintain_order=True).agg(rates)["rates"]]


def world_of(
    rates: np.ndarray, visitors_per_step: int = 1000, first_step: int = 0, steps: int = _STEPS
) -> World:
    """Each step's clicks are in before the next begins."""
    return World(
        arms=[f"arm-{number + 1}" for number in range(len(rates))],
        times_s=(first_step + np.arange(steps + 1.0)) * _STEP_S,
        visitors=np.full(steps, visitors_per_step),
        means=np.tile(rates, (steps, 1)),
        window_s=60,
        median_delay_s=0,
    )


def in_order(tests: list[np.ndarray], visitors_per_step: int = 1000) -> list[World]:
    return [world_of(rates, visitors_per_step, at * _STEPS) for at, rates in enumerate(tests)]


def overlapping(tests: list[np.ndarray], visitors_per_step: int = 1000) -> list[World]:
    """One starts at each step. Their lives are log-normal around 30 steps, so about fifty are live."""
    lives = np.random.default_rng(len(tests)).lognormal(np.log(30), 1, len(tests)).round().clip(2, 400)
    return [world_of(rates, visitors_per_step, at, int(lives[at])) for at, rates in enumerate(tests)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regret.upworthy", description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV with a row for each arm: test, impressions and clicks")
    parser.add_argument("--half", choices=HALVES, default="held-back")
    parser.add_argument("--visitors", type=int, default=1000, help=f"in each of the {_STEPS} steps")
    parser.add_argument("--policies", nargs="+", default=["adaptive", "thompson"])
    parser.add_argument("--template", action="store_true", help="let the tests learn from each other")
    parser.add_argument(
        "--events", action="store_true", help="as --template, but join each event in an Engine"
    )
    parser.add_argument("--overlapping", action="store_true", help="fifty at a time, with varying lifetimes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    schedule = overlapping if options.overlapping else in_order
    worlds = schedule(read_tests(options.data)[HALVES[options.half]], options.visitors)

    def rng(test: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([test, purpose + 2 * options.seed])

    rival = np.array(
        [textbook_regret(each, TEXTBOOKS["at once"], rng(at, 0)) for at, each in enumerate(worlds)]
    )
    print(f"{len(worlds)} tests. The textbook sampler loses {rival.mean():,.1f} clicks.\n")
    print_heading("policy", "clicks lost", *COLUMNS, "decided", "their mean loss / `tolerated_loss`")
    for policy in options.policies:
        settings = ExperimentConfig(policy=policy)
        if options.template or options.events:
            runs = run_template(worlds, settings, lambda at: rng(at, 1), Events if options.events else Sums)
        else:
            runs = [run_policy(each, settings, rng(at, 1)) for at, each in enumerate(worlds)]
        losses = [run.decided_loss for run in runs if not np.isnan(run.decided_loss)]
        loss = f"{np.mean(losses) / settings.tolerated_loss:.2f}" if losses else "-"
        print_row([policy, *cells_of(runs, rival), str(len(losses)), loss])


if __name__ == "__main__":
    main()
