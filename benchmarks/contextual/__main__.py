"""Prints a table for each kind of world: our regret, a rival's, and how well ours was estimated."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contextual import learners, worlds


def _vw(settings: list[str]) -> dict[str, Callable]:
    return {each: partial(learners.run_vw, settings=each) for each in settings}


def _ours(*policies: str) -> dict[str, Callable]:
    return {each: lambda world, seed, each=each: learners.run_ours(world, seed, each)[0] for each in policies}


_SAMPLERS = {"a Thompson sampler for each segment": learners.run_segment_samplers}
SUITES = {
    "classes": (worlds.CLASSES, _vw(learners.VW_SETTINGS)),
    "catalogues": (worlds.CATALOGUES, _vw(learners.VW_CATALOGUE_SETTINGS)),
    "segments": (worlds.SEGMENTS, _SAMPLERS),
    "drift": (worlds.DRIFT, _SAMPLERS),
    "noise": (worlds.NOISE, _ours("adaptive")),
    "sloped": (worlds.SLOPED, _ours("logistic-ucb", "logistic-ts")),
}


def _kept(file: Path | None, key: str, work: Callable[[], float]) -> float:
    kept = json.loads(file.read_text()) if file and file.exists() else {}
    if key not in kept:
        kept[key] = work()
        if file:
            file.write_text(json.dumps(kept, indent=0))
    return kept[key]


def _regret(world: worlds.World, seed: int, run: Callable) -> float:
    return float(world.regrets(run(world, seed)).sum())


def compare(suite: str, options: argparse.Namespace) -> None:
    (chosen, rivals), ratios = SUITES[suite], []
    print(f"| {suite} | {options.policy} | rival | ratio | estimated / true | interval held | the rival |")
    print("|---" * 7 + "|")
    for name, make in chosen.items():
        if name.endswith("*") != options.tuning:
            continue
        ours, theirs = [], {rival: [] for rival in rivals}
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            world = make(seed)
            arms, policy = learners.run_ours(world, seed, options.policy)
            ours.append((world.regrets(arms).sum(), policy.estimated_regret, *policy.regret_interval))
            for rival, run in rivals.items():
                key, work = f"{name}, {seed}, {rival}", partial(_regret, world, seed, run)
                theirs[rival].append(_kept(options.keep, key, work))
        truth, estimate, low, high = np.array(ours).T
        best, rival = min((np.mean(each), rival) for rival, each in theirs.items())
        ratios.append(truth.mean() / best)
        held = f"{np.count_nonzero((low <= truth) & (truth <= high))} of {len(truth)}"
        # A class is not known from its features, so its misses are more than any policy's regret.
        estimated = "| |" if suite == "classes" else f"| {estimate.sum() / truth.sum():.2f} | {held}"
        print(
            f"| {name} | {truth.mean():,.0f} | {best:,.0f} | {ratios[-1]:.2f} {estimated} | {rival} |",
            flush=True,
        )
    print(f"| geometric mean | | | {np.exp(np.log(ratios).mean()):.2f} | | | |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--policy", default="contextual")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tuning", action="store_true", help="run the worlds that were tuned on instead")
    parser.add_argument("--keep", type=Path, help="a file that keeps the rivals' results for the next run")
    options = parser.parse_args()
    for suite in options.suites:
        compare(suite, options)


if __name__ == "__main__":
    main()
