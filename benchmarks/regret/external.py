"""The regret of the real `Engine` in another simulator, with that simulator's scenarios and rivals.

Its folder holds two modules, which are imported and run. A step is a minute, and arms are integers.

- `scenarios` has `SCENARIOS`, functions from a generator to a world with `rates[step, slot]`, and
  `regret(scenario, learner, seed)`, which drives a learner with the two methods of `EngineLearner`.
- `baselines` has the learner `Thompson(seed, wait, half_life)`.
"""

import sys
from functools import wraps
from importlib import import_module

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config import Config
from bandit_worker.engine import Engine
from bandit_worker.simulation.visitors import START
from bandit_worker.units import MINUTE, SECOND
from benchmarks.regret.table import Run, is_due, parser_for, print_table
from benchmarks.regret.textbook import TEXTBOOKS

_EXPERIMENT = "regret"


class EngineLearner:
    """Turns a simulator's counts into single events, for an `Engine` with default settings."""

    def __init__(self, every: int) -> None:
        self._every, self._arms, self._engine = every, [], None
        self._next_id, self._unclicked = 0, []  # [step][arm] The first impression that has no click yet.
        self._impressions, self._clicks = [], []
        self.intervals: list[Floats] = []
        """[step][slot, end] As published when the step began."""

    def weights(self, arms: Ints) -> Floats:
        names = list(map(str, arms.tolist()))
        if names != self._arms or is_due(len(self.intervals), self._every):
            self._process()
            if names != self._arms:
                self._configure(names)
            published = {arm.arm: arm for arm in self._engine.policy(_EXPERIMENT).arms}
            self._served = np.array([(published[name].weight, *published[name].interval) for name in names])
        self.intervals.append(self._served[:, 1:])
        return self._served[:, 0]

    def observe(self, arms: Ints, shown: Ints, clicks: Ints) -> None:
        """`clicks[age, arm]` arrived in this step, on impressions of `age` steps ago."""
        step, first_ids = len(self._unclicked), np.zeros(clicks.shape[1], np.int64)
        first_ids[arms] = self._next_id + shown.cumsum() - shown
        self._unclicked.append(first_ids.tolist())
        ids, start = self._next_id + np.arange(shown.sum()), START + step * MINUTE
        self._next_id += len(ids)
        self._impressions.append((ids, np.full(len(ids), start + 30 * SECOND), arms.repeat(shown)))
        clicked = []
        for age, arm, count in np.transpose([*clicks.nonzero(), clicks[clicks > 0]]).tolist():
            unclicked = self._unclicked[step - age]
            clicked += range(unclicked[arm], unclicked[arm] + count)
            unclicked[arm] += count
        self._clicks.append((np.array(clicked, np.int64), np.full(len(clicked), start + 59 * SECOND)))

    def estimated_regret(self) -> float:
        self._process()
        return self._engine.policy(_EXPERIMENT).estimated_regret

    def _configure(self, names: list[str]) -> None:
        config = Config.from_table(
            {"experiments": {_EXPERIMENT: {"arms": names, "attribution_window": "1h"}}}
        )
        self._arms, self._engine = names, self._engine or Engine(config)
        self._engine.configure(config)

    def _process(self) -> None:
        if self._impressions:
            self._engine.process(_columns(self._impressions), _columns(self._clicks))
            self._impressions, self._clicks = [], []


def _columns(steps: list[tuple[Ints, ...]]) -> dict[str, Ints]:
    columns = map(np.concatenate, zip(*steps, strict=True))
    return dict(zip(("impression_id", "timestamp", "arm"), columns, strict=False))


def main() -> None:
    parser = parser_for("benchmarks.regret.external", __doc__)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = True
    sys.path.insert(0, arguments.folder)
    simulator, thompson = import_module("scenarios"), import_module("baselines").Thompson
    scenarios = {each.__name__.replace("_", "-"): each for each in simulator.SCENARIOS}

    def run(name: str, seed: int, every: int) -> Run:
        learner, worlds = EngineLearner(every), []

        @wraps(scenarios[name])
        def watched(rng: np.random.Generator) -> object:
            worlds.append(scenarios[name](rng))
            return worlds[0]

        regret = simulator.regret(watched, learner, seed)
        (low, high), rates = np.moveaxis(learner.intervals, 2, 0), worlds[0].rates
        rivals = [thompson(seed, each.waits, each.half_life_s / 60) for each in TEXTBOOKS.values()]
        return Run(
            regret,
            learner.estimated_regret(),
            np.mean((low <= rates) & (rates <= high)),
            [simulator.regret(scenarios[name], rival, seed) for rival in rivals],
        )

    print_table(scenarios, run, arguments)


if __name__ == "__main__":
    main()
