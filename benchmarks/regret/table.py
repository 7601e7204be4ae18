"""The options and the table that the regret benchmarks share."""

import argparse
from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks.regret.textbook import TEXTBOOKS

_FIRST_STEPS = 60


class Run(NamedTuple):
    regret: float
    estimated_regret: float
    coverage: float
    rivals: list[float]
    """The regret of each of TEXTBOOKS."""


def parser_for(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--only", nargs="+", metavar="SCENARIO")
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        help=f"to save time, adaptive alone publishes only every nth step after the first {_FIRST_STEPS}",
    )
    return parser


def is_due(step, every: int):
    """Whether a step, or each in an array of them, begins with a new policy."""
    return (step < _FIRST_STEPS) | (step % every == 0)


def print_table(
    names: Iterable[str], run: Callable[[str, int, int], Run], options: argparse.Namespace
) -> None:
    """`run` takes a scenario's name, a seed and `--every`."""
    columns = ["scenario", *TEXTBOOKS, "adaptive", "ratio", "coverage", "estimated / true regret"]
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
    ratios = [
        _print_row(name, [run(name, seed, options.every) for seed in range(options.seeds)])
        for name in options.only or names
    ]
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.2f}. Worst: {max(ratios):.2f}.")


def _print_row(name: str, runs: list[Run]) -> float:
    regrets, estimates, coverage, rivals = map(np.array, zip(*runs, strict=True))
    best = min(rivals.T, key=np.mean)
    ratio = regrets.mean() / best.mean()
    error = np.std(regrets - ratio * best) / best.mean() / max(len(runs) - 1, 1) ** 0.5
    cells = [
        name,
        *(f"{each.mean():,.0f}" for each in (*rivals.T, regrets)),
        f"{ratio:.2f} ± {error:.2f}",
        f"{coverage.mean():.0%}",
        f"{estimates.mean() / regrets.mean():.2f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return float(ratio)
