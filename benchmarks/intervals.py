"""How often each of `evaluate`'s intervals holds the truth, on seeded logs with a known answer."""

import argparse

import numpy as np

from tests.support.coverage import WORLDS, coverage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    for name, world in WORLDS.items():
        held = coverage(world, runs, seed=1)
        print(f"{name}: " + ", ".join(f"{key} {np.mean(each):.1%}" for key, each in held.items()), flush=True)


if __name__ == "__main__":
    main()
