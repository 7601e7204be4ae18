"""Thousands of small experiments under one template, each with a past of its own."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from bandit_worker.columns.hashing import hash_bytes, hash_text
from bandit_worker.columns.kernel import as_bytes
from bandit_worker.config import Config
from bandit_worker.core.outcomes import OUTCOMES
from bandit_worker.core.units import DAY, HOUR, MILLISECOND, SECOND
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.formats.evidence import (
    CLICK_CELL,
    DELAY_EDGES,
    IMPRESSION_CELL,
    Evidence,
    bucket_level,
    size_class,
)
from bandit_worker.pipeline.formats.shuffle import ArmNames, reward_code
from benchmarks.workload import START_MS, WINDOW_MS, Workload

_LEVEL = bucket_level(WINDOW_MS * MILLISECOND)
_STEPS, _EXPERIMENTS_AT_ONCE = 200, 100
_PAST_MEAN_DELAY = 30 * SECOND


@dataclass(frozen=True)
class Newsroom(Workload):
    """They are 2 to 72 hours old. An experiment's traffic goes as its rank to the power of -`skew`."""

    per_second: float = 3000
    mean_delay_ms: int = 2000
    experiments: int = 10_000
    arms: int = 5
    skew: float = 1.0

    def config(self, policy: str = "adaptive") -> str:
        return '[experiments."article-*"]\n'

    @cached_property
    def shown(self) -> pl.DataFrame:
        rng, rows = np.random.default_rng(4), Workload.shown.func(self)
        experiments = rng.choice(self.experiments, len(rows), p=self._shares).astype(np.int32)
        is_clicked = rng.random(len(rows)) < self._rates[experiments, rows["arm"].to_numpy()]
        return rows.with_columns(experiment=experiments, is_clicked=is_clicked)

    def past(self, config: Config) -> tuple[Driver, Counter]:
        """Learned from the sums that the join would have sent. With the arms' totals so far."""
        driver, rng = Driver(config), np.random.default_rng(5)
        code = reward_code(config.experiments["article-*"])
        for number, first in enumerate(range(0, self.experiments, _EXPERIMENTS_AT_ONCE)):
            some = np.arange(first, min(first + _EXPERIMENTS_AT_ONCE, self.experiments))
            driver.learn(self._evidence(some, code, number, rng))
        totals = Counter(
            {
                (name, arm, total): int(count)
                for name, each in driver.learner.experiments.items()
                for total in ("impressions", "clicks")
                for arm, count in zip(each.state.names, each.state.arms[total], strict=True)
            }
        )
        return driver, totals

    @cached_property
    def _experiment_names(self) -> list[str]:
        return [f"article-{n}" for n in range(self.experiments)]

    @cached_property
    def _shares(self) -> np.ndarray:
        weights = np.arange(1, self.experiments + 1) ** -float(self.skew)
        return weights / weights.sum()

    @cached_property
    def _rates(self) -> np.ndarray:
        return self.click_rate * np.random.default_rng(6).uniform(0.7, 1.3, (self.experiments, self.arms))

    def _evidence(self, experiments: np.ndarray, code: int, offset: int, rng) -> Evidence:
        """In steps that widen with age, more finely than the learner's epochs do."""
        now, width = START_MS * MILLISECOND, 1 << _LEVEL
        lives = np.exp(rng.uniform(np.log(2 * HOUR), np.log(3 * DAY), len(experiments)))
        ages = np.geomspace(lives, width / 2, _STEPS + 1).T
        expected = self.per_second * self._shares[experiments, None] * -np.diff(ages) / SECOND / self.arms
        counts = rng.poisson(expected[..., None].repeat(self.arms, axis=2))
        rows, steps, arms = counts.nonzero()
        names = [
            (self._experiment_names[each], f"arm-{arm}") for each in experiments for arm in range(self.arms)
        ]
        keys = np.array([_arm_key(*each) for each in names]).reshape(-1, self.arms)
        times, shown = now - ages[rows, steps].astype(int), np.zeros(len(rows), IMPRESSION_CELL)
        shown["arm"], shown["impressions"] = keys[rows, arms], counts[counts > 0]
        shown["first"] = shown["last"] = times

        cells = np.arange(len(rows)).repeat(
            rng.binomial(shown["impressions"], self._rates[experiments[rows], arms])
        )
        delays = rng.exponential(_PAST_MEAN_DELAY, len(cells))
        has_come = delays < np.minimum(now - times[cells], WINDOW_MS * MILLISECOND)
        places = cells[has_come] * len(DELAY_EDGES) + DELAY_EDGES.searchsorted(delays[has_come])
        places, clicks = np.unique(places, return_counts=True)
        clicked = np.zeros(len(places), CLICK_CELL)
        cells, clicked["delay_bin"] = divmod(places, len(DELAY_EDGES))
        clicked["arm"], clicked["size"] = shown["arm"][cells], size_class(1.0)
        clicked["clicks"] = clicked["reward"] = clicked["square"] = clicks
        for table, shown_at in ((shown, times), (clicked, times[cells])):
            table["reward_code"], table["level"], table["bucket"] = code, _LEVEL, shown_at >> _LEVEL
        by_key = dict(zip(keys.ravel().tolist(), names, strict=True))
        no_counts = np.zeros((2, len(OUTCOMES)), np.int64)
        return Evidence(0, offset, no_counts, 0, now, now, shown, clicked, ArmNames.of(by_key))


def _arm_key(experiment: str, arm: str) -> int:
    return hash_bytes(as_bytes(arm.encode()), 0, len(arm), hash_text(experiment))[1]
