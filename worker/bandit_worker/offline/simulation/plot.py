"""The layout of `simulate`'s picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bandit_worker.columns.kernel import Floats
from bandit_worker.offline import charts
from bandit_worker.offline.simulation.trial import Trial
from bandit_worker.offline.simulation.world import time_unit


def _counts(trial: Trial) -> Floats:
    """[step, band] Where visitors differ, an arm's share does not show whether the right ones saw it."""
    if truth := trial.by_visitor:
        return np.column_stack([truth.on_best, trial.shown.sum(axis=1) - truth.on_best])
    return trial.shown.astype(np.float64)


@charts.styled
def save_plot(trials: Mapping[str, Sequence[Trial]], path: Path) -> None:
    figure = Figure(figsize=(max(3.4 * len(trials), 6) + 2, 7.2))
    top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
    regret, traffic = top.subplots(1, 2), bottom.subplots(1, len(trials), sharey=True, squeeze=False)[0]
    runs = next(iter(trials.values()))
    world = runs[0].world
    unit, unit_s = time_unit(world.times_s[-1])
    times = world.times_s / unit_s

    top.suptitle("Reward lost against the best arm: mean, and the middle half of the runs")
    even_split = np.append(0, np.mean([trial.regret_of_even_split() for trial in runs], axis=0))
    curves = {name: np.array([np.append(0, run.regret()) for run in each]) for name, each in trials.items()}
    for axes in regret:
        legend = charts.draw_regret(axes, times, ("even split", even_split), curves.items())
    charts.add_legend(regret[0], legend)
    regret[0].set_title("against an even split")
    ends = sorted(max(np.quantile(each[:, -1], 0.75), each[:, -1].mean()) for each in curves.values())
    regret[1].set(title="close up", ylim=(0, 1.1 * max(ends[:2]) or None))  # on the two best policies

    # Shares can be averaged only if every run has the same arms and rates.
    count = len(runs) if all(trial.world is world for trial in runs) else 1
    bottom.suptitle(f"Share of traffic: {'mean of the runs' if count > 1 else 'first run'}")
    shown = np.array([np.sum([_counts(trial) for trial in each[:count]], axis=0) for each in trials.values()])
    named, arms = np.argsort(-shown.sum(axis=(0, 1)), kind="stable")[: len(charts.COLOURS)], world.arms
    if runs[0].by_visitor:
        named, arms = np.arange(1), ["the visitor's best arm"]
    legends = []
    for axes, policy, counts in zip(traffic, trials, shown, strict=True):
        has_visitors = counts.any(axis=1)
        shares = counts[has_visitors].T[named] / counts[has_visitors].sum(axis=1)
        edges = np.append(0, times[1:][has_visitors])
        legends.append(charts.draw_traffic(axes, edges, [arms[arm] for arm in named], shares))
        axes.set_title(policy)
    charts.add_legend(traffic[-1], max(legends, key=len), is_beside=True)

    for axes in (*regret, *traffic):
        axes.set(xlabel=f"{unit}s", xlim=(0, times[-1]))
    figure.savefig(path)
