"""The `simulate` command: runs the trials under a progress bar, and prints what they show."""

import logging
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from bandit_worker.cli.outputs import check_plot
from bandit_worker.cli.progress import ProgressDisplay
from bandit_worker.cli.text import make_console, print_table, reward_words, say
from bandit_worker.config import Config
from bandit_worker.offline.simulation.context_loop import config_in, run_context_trial
from bandit_worker.offline.simulation.loop import run_closed_loop
from bandit_worker.offline.simulation.plan import (
    SimulationPlan,
    TrafficFlags,
    choose_policies,
    plan_simulation,
)
from bandit_worker.offline.simulation.trial import SimulationReport, Trial, record_trial, summarise
from bandit_worker.offline.simulation.world import ContextWorld, time_unit
from bandit_worker.pipeline import driver


def run_simulation(
    *,
    config: Path | None,
    experiment: str | None,
    scenario: str | None,
    policies: list[str] | None,
    runs: int | None,
    seed: int,
    plot: Path | None,
    json: bool,
    **traffic: Any,
) -> None:
    if plot := plot or (None if json else Path("bandit-simulation.png")):
        check_plot(plot)
    loaded = Config.load(config) if config else None
    plan = plan_simulation(loaded, experiment, scenario, TrafficFlags(**traffic), policies)
    names = choose_policies(policies, plan.settings, plan.has_context)
    if not json:
        say(*plan.description.splitlines())

    driver.logger.setLevel(logging.ERROR)  # the report counts the arms that are stopped
    trials = _run_trials(plan, names, runs or plan.usual_runs, seed)
    report = summarise(trials, plan.settings)
    if json:
        print(report.model_dump_json())
    else:
        is_clicks = scenario is not None or plan.settings.reward == "bernoulli"
        unit = reward_words(plan.settings.goal, is_clicks)
        _print_report(
            report, unit, "units' windows" if plan.settings.is_by_unit else "visitors", plan.has_context
        )
        _print_comparisons(report, plan.settings.control_arm)
    if plot:
        from bandit_worker.offline.simulation.plot import save_plot

        save_plot(trials, plot)
        if not json:
            make_console().print(f"Saved the plot as {plot}.", soft_wrap=True)


def _run_trials(plan: SimulationPlan, policies: list[str], runs: int, seed: int) -> dict[str, list[Trial]]:
    worlds = [plan.scenario(np.random.default_rng([seed, run])) for run in range(runs)]
    trials: dict[str, list[Trial]] = {policy: [] for policy in policies}
    done, total = count(1), len(policies) * sum(len(each.means) for each in worlds)
    settings_of = {policy: plan.settings.model_copy(update={"policy": policy}) for policy in policies}
    if isinstance(worlds[0], ContextWorld):
        for settings in settings_of.values():  # so that no policy is refused after the others have run
            config_in(worlds[0], settings)
    with ProgressDisplay() as display:

        def on_step() -> None:
            display.progress("Simulating", next(done) / total)

        for run, world in enumerate(worlds):
            for policy, settings in settings_of.items():
                rng = np.random.default_rng([seed, run, 1])
                if isinstance(world, ContextWorld):
                    trial = run_context_trial(world, settings, rng, on_step)
                else:
                    trial = record_trial(world, run_closed_loop(world, settings, rng), on_step)
                trials[policy].append(trial)
    return trials


def _print_report(report: SimulationReport, unit: str, visitors: str, has_context: bool) -> None:
    def amount(value: float) -> str:
        is_whole = 100 <= max(report.even_split_regret, abs(value)) < 1e15
        return f"{round(value):,}" if is_whole else f"{value:.3g}"

    best = "each visitor's best arm" if has_context else "the best arm"
    make_console().print(
        f"\nAlways showing {best} would earn {amount(report.best_reward)} {unit} from "
        f"{report.visitors:,} {visitors}.\nAn even split loses {amount(report.even_split_regret)} of that. "
        f"Over {report.runs} run{'s' * (report.runs > 1)}:\n"
    )
    rows = [["policy", "loses", "saves", "on best", "half decided", "90% decided", "wrong"]]
    for each in report.policies:
        error = "" if each.regret_error is None else f" ± {amount(each.regret_error)}"
        rewards = (amount(each.regret) + error, amount(each.saved), f"{each.best_arm_share:.0%}")
        times = (_span(each.median_decided_s), _span(each.slow_decided_s))
        rows.append([each.policy, *rewards, *times, f"{each.wrong_runs} of {each.decided_runs}"])
    first = report.policies[0]
    change = f"{amount(abs(first.saved))} {unit} {'more' if first.saved >= 0 else 'less'}"
    if has_context:  # a verdict names one arm for everyone
        print_table(*(row[:4] for row in rows))
        say("", f"In all, {first.policy} earns {change} than an even split.")
        return
    print_table(*rows)
    if first.median_decided_s is None:
        duration = f"most runs are still undecided after {_span(report.duration_s)}"
    else:
        duration = f"the test is typically decided after {_span(first.median_decided_s)}"
    say("", f"With {first.policy}, {duration}.", f"In all it earns {change} than an even split.")
    if any(each.stopped_runs for each in first.stops):
        say("That split has no guardrail, so it goes on showing the arms that were stopped.")


def _print_comparisons(report: SimulationReport, control: str | None) -> None:
    comparisons = [
        [
            *(
                policy.policy,
                each.arm,
                each.metric,
                "none" if each.true_lift is None else f"{each.true_lift:+.1%}",
            ),
            *(
                f"{each.significant_runs} of {report.runs}",
                _span(each.median_significant_s),
                _span(each.slow_significant_s),
            ),
        ]
        for policy in report.policies
        for each in policy.comparisons
    ]
    stops = [
        [policy.policy, each.arm, f"{each.stopped_runs} of {report.runs}", _span(each.median_stopped_s)]
        for policy in report.policies
        for each in policy.stops
    ]
    if comparisons:
        say("", f"Against the control, {control}:", "")
        print_table(
            ["policy", "arm", "metric", "true lift", "significant", "half by", "90% by"], *comparisons
        )
    if stops:
        print()
        print_table(["policy", "arm", "stopped by a guardrail", "half by"], *stops)
    if comparisons:
        print()


def _span(span_s: float | None) -> str:
    if span_s is None:
        return "not yet"
    unit, unit_s = time_unit(span_s)
    return f"{span_s / unit_s:.1f} {unit}s"
