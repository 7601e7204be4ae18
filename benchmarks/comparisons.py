"""How often comparisons and guardrails are wrong, and how often they find what is there.

Each run goes through the real learner under the default policy, and is read at every publication. The real
drift is that of the ASOS Digital Experiments Dataset (Liu, Cardoso, Couturier and McCoy, NeurIPS 2021;
CC BY 4.0). It is not in this repository.
"""

import argparse
import logging
import zlib
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig, Reward, WatchedMetric
from bandit_worker.core.outcomes import OUTCOMES
from bandit_worker.core.units import DAY, HOUR, MINUTE, SECOND
from bandit_worker.messages.policy import Policy
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.formats.evidence import CLICK_CELL, IMPRESSION_CELL, Evidence, bucket_level
from bandit_worker.pipeline.formats.shuffle import ArmNames, metric_key, reward_code
from benchmarks.regret.table import print_heading, print_row

_START = 1_600_000_000 * SECOND
_MAX_LIFT, _REFUND = 0.1, metric_key("refund")


class Drift(NamedTuple):
    """Spans of a run, each with its share of the visitors and its conversion rate."""

    ends: np.ndarray
    """As shares of the run, after a first 0."""
    visitors: np.ndarray
    rates: np.ndarray


@dataclass(frozen=True)
class Scenario:
    """The first arm is the control, and the last differs from it by `lift`, `sooner` and `harm`."""

    arms: int = 2
    reward: Reward = "bernoulli"
    """Gaussian amounts are log-normal, with a deviation of 1.2 in their logarithm."""
    visitors: int = 100_000
    rate: float = 0.05
    length: int = 14 * DAY
    window: int = 7 * DAY
    delay: int = 2 * HOUR
    """The median of a log-normal, with a deviation of 1.5 in its logarithm, cut off at the window."""
    steps: int = 50
    lift: float = 0.0
    sooner: float = 1.0
    """Divides its delays."""
    harm: float | None = None
    """Its lift in refunds, which 2% of visitors ask for, six times as late. None leaves them unwatched."""
    is_plain: bool = False
    """An impression experiment that only lists its arms, so that the control has no floor."""
    drifts: tuple[Drift, ...] = ()
    policy: str = "adaptive"

    def settings(self) -> ExperimentConfig:
        return ExperimentConfig(
            arms=tuple(f"arm-{number}" for number in range(self.arms)),
            reward=self.reward,
            policy=self.policy,
            attribution="impression" if self.is_plain else "unit",
            attribution_window=timedelta(microseconds=self.window),
            watch={} if self.harm is None else {"refund": WatchedMetric(max_lift=_MAX_LIFT)},
        )


class Outcome(NamedTuple):
    was_significant: bool
    """Any comparison, at any publication."""
    missed: bool
    """Whether any interval ever lacked the true lift."""
    found_lift: bool
    was_stopped: bool
    pooled_significant: bool
    """A z-test on the last arm's and the control's totals, read once at the end."""
    gain_held: bool


def simulated_drift(scenario: Scenario, rng: np.random.Generator) -> Drift:
    """A cycle of ±30% that comes 14 times, a trend of up to ±30%, and one jump of up to ±30%."""
    ends = np.linspace(0, 1, 2001)
    at, (phase, jump_at), (trend, jump) = ends[1:], rng.random(2), rng.uniform(-0.3, 0.3, 2)
    cycle = np.sin(2 * np.pi * (14 * at + phase))
    rates = scenario.rate * (1 + 0.3 * cycle) * (1 + trend * (2 * at - 1)) * (1 + jump * (at > jump_at))
    return Drift(ends, 1 + 0.5 * cycle, rates)


def read_asos(path: Path) -> tuple[Drift, ...]:
    """Each test's new users, and new conversions for each of them, between one report and the next."""
    table = pl.read_csv(path, schema_overrides={"experiment_id": pl.String}).filter(pl.col("metric_id") == 1)
    drifts = []
    for _, test in table.group_by("experiment_id", maintain_order=True):
        rows = test.filter(pl.col("variant_id") == pl.col("variant_id").min()).sort("time_since_start")
        days, users, means = (rows[name].to_numpy() for name in ("time_since_start", "count_c", "mean_c"))
        new = np.diff(users, prepend=0).clip(1)
        rates = (np.diff(users * means, prepend=0) / new).clip(0.001, 0.95)
        drifts.append(Drift(np.append(0, days / days[-1]), new, rates))
    return tuple(drifts)


def _visits(scenario: Scenario, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each visitor's time, in order, and conversion rate."""
    drifts = scenario.drifts
    drift = drifts[rng.integers(len(drifts))] if drifts else simulated_drift(scenario, rng)
    shares = np.append(0, drift.visitors.cumsum()) / drift.visitors.sum()
    at = np.interp(np.sort(rng.random(scenario.visitors)), shares, drift.ends)
    return _START + (at * scenario.length).astype(np.int64), drift.rates[drift.ends[1:].searchsorted(at)]


def _amounts(reward: Reward, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.lognormal(-0.72, 1.2, count) if reward == "gaussian" else np.ones(count)  # their mean is 1


def _cells(dtype: np.dtype, scenario: Scenario, code: int, arms: np.ndarray, times: np.ndarray) -> np.ndarray:
    cells, level = np.zeros(len(arms), dtype), bucket_level(scenario.window)
    cells["arm"], cells["reward_code"], cells["level"], cells["bucket"] = (
        arms + 1,
        code,
        level,
        times >> level,
    )
    return cells


def _clicks(
    scenario: Scenario,
    code: int,
    median: int,
    arms: np.ndarray,
    times: np.ndarray,
    amounts: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """One cell for each reward, as the join would make it, and when each arrives."""
    delays = np.full(len(arms), np.inf)
    while (is_late := delays >= scenario.window).any():
        delays[is_late] = rng.lognormal(np.log(median), 1.5, is_late.sum())
    delays[arms == scenario.arms - 1] /= scenario.sooner
    cells = _cells(CLICK_CELL, scenario, code, arms, times)
    cells["is_watched"], cells["clicks"] = code == _REFUND, 1
    cells["delay_bin"] = (np.ceil(2 * np.log2(delays)) - 32).clip(0)
    cells["size"], cells["reward"], cells["square"] = (
        np.floor(2 * np.log2(amounts)) + 2200,
        amounts,
        amounts**2,
    )
    return cells, times + delays


def play(scenario: Scenario, rng: np.random.Generator) -> tuple[list[Policy], float]:
    """Every policy, with a last one after all windows have closed, and the true gain over an even split."""
    settings = scenario.settings()
    driver, code = Driver(Config(experiments={"x": settings})), reward_code(settings)
    names = ArmNames(
        np.arange(scenario.arms) + 1, msgspec.msgpack.encode([("x", arm) for arm in settings.arms])
    )
    is_last = np.arange(scenario.arms) == scenario.arms - 1
    factors, (times, rates) = 1 + scenario.lift * is_last, _visits(scenario, rng)
    ends = _START + np.append(
        np.linspace(0, scenario.length, scenario.steps + 1)[1:], scenario.length + scenario.window
    )
    policies, gain, start, waiting, due = [driver.policy("x")], 0.0, 0, np.empty(0, CLICK_CELL), np.empty(0)
    for step, end in enumerate(ends.astype(np.int64).tolist()):
        now = slice(start, start := times.searchsorted(end, "right"))
        weights = np.array([arm.weight for arm in policies[-1].arms])
        arms = rng.choice(scenario.arms, len(times[now]), p=weights)
        gain += rates[now] @ (factors[arms] - factors[weights > 0].mean())
        impressions = _cells(IMPRESSION_CELL, scenario, code, arms, times[now])
        impressions["first"], impressions["last"], impressions["impressions"] = times[now], times[now], 1
        metrics = [(code, scenario.reward, scenario.delay, rates[now] * factors[arms])]
        if scenario.harm is not None:
            chances = 0.02 * rates[now] / rates.mean() * (1 + scenario.harm * is_last[arms])
            metrics.append((_REFUND, "bernoulli", 6 * scenario.delay, chances))
        for metric, kind, median, chances in metrics:
            paid = rng.random(len(arms)) < chances
            new = _clicks(
                scenario, metric, median, arms[paid], times[now][paid], _amounts(kind, paid.sum(), rng), rng
            )
            waiting, due = np.append(waiting, new[0]), np.append(due, new[1])
        counts = np.zeros((2, len(OUTCOMES)), np.int64)
        driver.learn(Evidence(0, step, counts, 0, end, end, impressions, waiting[due <= end], names))
        waiting, due = waiting[due > end], due[due > end]
        policies.append(driver.policy("x"))
    return policies, gain


def run(scenario: Scenario, rng: np.random.Generator) -> Outcome:
    policies, gain = play(scenario, rng)
    last, (control, *_, arm) = policies[-1], policies[-1].arms
    truth = {("click", arm.arm): scenario.lift, ("refund", arm.arm): scenario.harm}
    read = [each for policy in policies for each in policy.comparisons]
    rate = (arm.clicks + control.clicks) / (arm.impressions + control.impressions)
    deviation = np.sqrt(rate * (1 - rate) * (1 / arm.impressions + 1 / control.impressions))
    return Outcome(
        was_significant=any(each.significant for each in read),
        missed=any(
            not each.interval[0] <= truth.get((each.metric, each.arm), 0) <= each.interval[1] for each in read
        ),
        found_lift=any(
            each.significant and each.lift * scenario.lift > 0
            for each in read
            if (each.metric, each.arm) == ("click", arm.arm)
        ),
        was_stopped=any(each.status == "stopped" for each in last.arms),
        pooled_significant=abs(arm.clicks / arm.impressions - control.clicks / control.impressions)
        > 1.96 * deviation,
        gain_held=last.gain.interval[0] <= gain <= last.gain.interval[1],
    )


def fixed_horizon(scenario: Scenario, rng: np.random.Generator) -> bool:
    """Whether Welch's test finds the lift, on an even split of two arms, once every reward has come."""
    rates = _visits(scenario, rng)[1]
    control, arm = (
        (rng.random(len(each)) < each) * _amounts(scenario.reward, len(each), rng)
        for each in (rates[::2], rates[1::2] * (1 + scenario.lift))
    )
    deviation = np.sqrt(arm.var() / len(arm) + control.var() / len(control))
    return bool((arm.mean() - control.mean()) * np.sign(scenario.lift) > 1.96 * deviation)


def shares(scenario: Scenario, runs: int, seed: int) -> Outcome:
    """Of the runs, for each outcome."""
    return Outcome(*np.mean([run(scenario, np.random.default_rng([seed, at])) for at in range(runs)], axis=0))


BANNER = Scenario(length=30 * MINUTE, window=10 * MINUTE, delay=5 * SECOND, is_plain=True)


def scenarios(asos: tuple[Drift, ...]) -> dict[str, Scenario]:
    amounts = Scenario(reward="gaussian")
    return {
        "A/A, 2 arms, amounts and refunds": replace(amounts, harm=0),
        "A/A, 10 arms, amounts and refunds": replace(amounts, arms=10, harm=0),
        "A/A, 2 arms, banner": BANNER,
        "A/A, 10 arms, banner": replace(BANNER, arms=10),
        **{f"A/A, {arms} arms, ASOS": Scenario(arms, drifts=asos) for arms in (2, 10) if asos},
        "rewards 4 times sooner": Scenario(delay=12 * HOUR, sooner=4, harm=0),
        "lift +10%": Scenario(lift=0.1),
        "lift +10%, even split": Scenario(lift=0.1, policy="random"),
        "lift +20%": Scenario(lift=0.2),
        "lift -20%": Scenario(lift=-0.2),
        "lift +40%, amounts": replace(amounts, lift=0.4),
        "refunds +10%, lift +10%": Scenario(lift=0.1, harm=_MAX_LIFT),
        "refunds +50%, lift +10%": Scenario(lift=0.1, harm=0.5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparisons", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the ASOS dataset's CSV")
    parser.add_argument(
        "--runs", type=int, default=100, help="of each scenario, and twice as many of an A/A test"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="the scenarios whose names hold this")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # of each stop
    print_heading(
        "scenario",
        "ever significant",
        "ever missed",
        "found the lift",
        "stopped",
        "pooled test",
        "gain held",
        "fixed horizon",
    )
    for name, scenario in scenarios(read_asos(options.data) if options.data else ()).items():
        if options.only in name:
            seed = options.seed << 32 | zlib.crc32(name.encode())
            runs = options.runs * (1 + name.startswith("A/A"))
            rng, found = np.random.default_rng(seed), shares(scenario, runs, seed)
            power = scenario.lift and np.mean([fixed_horizon(scenario, rng) for _ in range(runs)])
            print_row([name, *(f"{each:.1%}" for each in found), f"{power:.1%}" if scenario.lift else "-"])


if __name__ == "__main__":
    main()
