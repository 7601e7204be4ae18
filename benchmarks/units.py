"""What attribution by unit costs: speed beside attribution by impression, and memory."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from benchmarks.rig import Group, Rig
from benchmarks.throughput import Result, compare, time_worker
from benchmarks.workload import START_MS, Workload, fill

_EXPOSURES_PER_UNIT, _WEEK_S = 3, 7 * 86_400 - 1
_HOURS_PER_WEEK = 168
_SETTLE_S = 3


@dataclass(frozen=True)
class UnitWorkload(Workload):
    """Each unit has three exposures on average, and 5% order. Records are spread over partitions at random.

    Half of the repeats follow within minutes, and the others any time later. 1% are of another arm.
    """

    has_burst_times: bool = False
    """A second time in each event, by which the same week passes in an hour."""

    def config(self, policy: str = "adaptive") -> str:
        settings = 'attribution = "unit"\ngoal = "purchase"\nreward = "gaussian"\nattribution_window = "7d"\n'
        return super().config(policy) + settings

    @property
    def units(self) -> int:
        return self.impressions // _EXPOSURES_PER_UNIT

    @cached_property
    def _firsts(self) -> pl.DataFrame:
        rng, units = np.random.default_rng(1), self.units
        return pl.DataFrame(
            {
                "number": np.arange(units),
                "time": START_MS + rng.integers(self._span_ms, size=units),
                "arm": rng.integers(self.arms, size=units, dtype=np.int32),
            }
        ).with_columns(experiment=0)

    @cached_property
    def shown(self) -> pl.DataFrame:
        rng = np.random.default_rng(2)
        repeats = self._later(rng.integers(self.units, size=self.impressions - self.units), rng)
        is_crossover = pl.Series(rng.random(len(repeats)) < 0.01)
        repeats = repeats.with_columns((pl.col("arm") + is_crossover) % self.arms)
        return pl.concat([self._firsts, repeats]).sort("time")

    @cached_property
    def clicked(self) -> pl.DataFrame:
        rng = np.random.default_rng(3)
        orders = self._later(np.flatnonzero(rng.random(self.units) < self.click_rate), rng)
        return orders.with_columns(amount=rng.integers(1, 500, len(orders))).sort("time")

    def records(self):
        for stream, keys, values in super().records():
            yield stream, np.random.default_rng(4).permutation(len(keys)).astype("S6").tolist(), values

    def await_counts(self, group: Group) -> None:
        group.wait_for_counts(self.units, len(self.clicked), 0, repeats=self.impressions - self.units)

    def check_totals(self, group: Group) -> None:
        own_arms = self._firsts["arm"].gather(self.shown["number"])
        expected = {
            "impressions": self._firsts["arm"].value_counts(),
            "crossovers": own_arms.filter(own_arms != self.shown["arm"]).value_counts(),
            "clicks": self.clicked["arm"].value_counts(),
            "reward": self.clicked.group_by("arm").agg(pl.col("amount").sum()),
        }
        (policy,) = group.policies()
        for name, sums in expected.items():
            found = Counter({arm.arm: getattr(arm, name) or 0 for arm in policy.arms})
            if found != Counter({f"arm-{arm}": total for arm, total in sums.rows()}):
                raise RuntimeError(f"The arms' {name} are not exact.")

    @property
    def _span_ms(self) -> int:
        return int(1000 * self.impressions / self.per_second)

    def _later(self, units: np.ndarray, rng: np.random.Generator) -> pl.DataFrame:
        """An event for each of these, after its first exposure and within the span."""
        rows = self._firsts[units]
        left = START_MS + self._span_ms - rows["time"].to_numpy()
        soon, later = rng.exponential(60_000, len(rows)) % left, rng.random(len(rows)) * left
        delays = np.where(rng.random(len(rows)) < 0.5, soon, later).astype(int) + 1
        return rows.with_columns(pl.col("time") + pl.Series(delays))

    def _times(self) -> pl.Expr:
        burst_us = 1000 * START_MS + (pl.col("time") - START_MS) * 1000 // _HOURS_PER_WEEK
        return fill('%,"burst":%', "time", burst_us) if self.has_burst_times else pl.col("time")

    def _impression(self) -> pl.Expr:
        start = '{"experiment":"home-banner","unit_id":"%","arm":"arm-%","timestamp":%'
        return fill(start + ',"propensity":0.0125,"policy_version":42}', "id", "arm", self._times())

    def _click(self) -> pl.Expr:
        template = '{"unit_id":"%","timestamp":%,"metric":"purchase","reward":%,"click_id":"order-%"}'
        return fill(template, "id", self._times(), "amount", "number")


_WEEK = UnitWorkload(30_000_000, 30_000_000 / _WEEK_S, batches="lz4", has_burst_times=True)
_AS_A_BURST = "".join(f'[fields.{each}]\ntimestamp = "burst"\n' for each in ("impression", "click"))


def time_units(rig: Rig, topics, workload: UnitWorkload) -> Result:
    with rig.group(topics, workload.config()) as group:
        group.start()
        started = time.perf_counter()
        workload.await_counts(group)
        events = workload.impressions + len(workload.clicked)
        result = Result(events / (time.perf_counter() - started), *group.mib("VmHWM"))
        workload.check_totals(group)
    return result


def units(rig: Rig) -> None:
    """Attribution by unit: its speed beside that by impression, and ten million open windows of 7 days."""
    plain, by_unit = rig.sized(Workload()), rig.sized(UnitWorkload())
    with rig.loaded(plain) as plain_topics, rig.loaded(by_unit) as topics:
        pairs = [
            (time_worker(rig, plain_topics, plain), time_units(rig, topics, by_unit))
            for _ in range(rig.rounds)
        ]
    compare("a backlog", pairs, ("by impression", "by unit"))

    workload = replace(rig.sized(_WEEK), per_second=_WEEK.per_second * rig.scale)
    with rig.topics() as empty, rig.group(empty, workload.config()) as group:
        group.start()
        time.sleep(_SETTLE_S)
        (idle_mib,) = group.mib()
    with rig.loaded(workload) as topics:
        for name, fields in (("a week", ""), ("an hour", _AS_A_BURST)):
            with rig.group(topics, workload.config() + fields) as group:
                group.start()
                workload.await_counts(group)
                time.sleep(_SETTLE_S)
                now, peak = (
                    (group.mib(each)[0] - idle_mib) * 2**20 / workload.units for each in ("VmRSS", "VmHWM")
                )
                workload.check_totals(group)
            print(
                f"{workload.units:,} units in {name}: {now:.1f} bytes each above the idle "
                f"{idle_mib:.0f} MiB, and {peak:.1f} at the peak",
                flush=True,
            )
