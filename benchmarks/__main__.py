"""Runs the benchmarks beside their peers, and fails unless every count is exact. See docs/benchmarks.md."""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from bandit_worker.config import Config
from bandit_worker.log.kafka.local import LocalKafka
from bandit_worker.worker.warm_up import warm_up
from benchmarks import (
    catalogue,
    churn,
    control,
    decisions,
    experiments,
    footprint,
    months,
    offline,
    paths,
    throughput,
    units,
    waiting,
)
from benchmarks.rig import CORES, Rig


def commands(rig: Rig) -> None:
    """`Engine` and the offline commands, in CPU seconds, up to ten times the usual size."""
    offline.main(quick=rig.scale < 1)


def serving(rig: Rig) -> None:
    """`Selector` and `serve`, against Vowpal Wabbit."""
    os.sched_setaffinity(0, CORES)  # the server must not share one core with its load and its broker
    decisions.main(quick=rig.scale < 1)
    os.sched_setaffinity(0, CORES[:1])


BENCHMARKS = {
    each.__name__.replace("_", "-"): each
    for each in (
        *(
            throughput.batches,
            throughput.shapes,
            throughput.formats,
            paths.paths,
            throughput.contextual,
            catalogue.catalogue,
            throughput.frameworks,
        ),
        *(footprint.scaling, footprint.memory, waiting.latency, waiting.recovery, waiting.start_up),
        *(
            experiments.experiments,
            months.months,
            units.units,
            control.control,
            commands,
            serving,
            churn.churn,
        ),
    )
}


def main() -> None:
    listing = "\n".join(f"  {name:12}{each.__doc__}" for name, each in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="which to run; by default all but `churn`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
    parser.add_argument(
        "--rows",
        default="",
        metavar="REGEX",
        help="only these of `batches`, `shapes`, `formats`, `paths`, `contextual` and `catalogue`",
    )
    parser.add_argument(
        "--hand-loop", type=Path, default=throughput.HAND_LOOP, help="another peer for `batches`"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose among {', '.join(BENCHMARKS)}")
    runners = BENCHMARKS | {"batches": partial(throughput.batches, hand_loop=options.hand_loop)}

    warm_up(Config.from_table({"experiments": {"any": {}}}))
    os.sched_setaffinity(0, CORES[:1])
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalKafka(Path(scratch, "kafka"), settings={"log.segment.delete.delay.ms": "0"}) as broker,
    ):
        rig = Rig(broker.address, Path(scratch), options.rounds, options.scale, options.rows)
        for name in options.names or [name for name in BENCHMARKS if name != "churn"]:
            print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
            started = time.monotonic()
            runners[name](rig)
            print(f"({time.monotonic() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
