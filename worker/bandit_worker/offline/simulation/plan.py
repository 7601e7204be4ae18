"""From what the user asked for to the worlds and settings to simulate."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from bandit_worker.bandits.policies.loading import load_class
from bandit_worker.config import Config
from bandit_worker.config.durations import format_duration, parse_duration
from bandit_worker.config.experiment import ExperimentConfig, Reward
from bandit_worker.config.policies import BUILT_IN_POLICIES, is_policy_name, policy_spec
from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import BanditError
from bandit_worker.core.limits import MAX_REWARD
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.offline.simulation.feedback import EXPERIMENT
from bandit_worker.offline.simulation.scenarios import (
    CONTEXT_SCENARIOS,
    SCENARIOS,
    STEPS,
    Scenario,
    steady_traffic,
)
from bandit_worker.offline.simulation.segments import (
    example_segment,
    names_segment,
    parse_segment,
    population,
)
from bandit_worker.offline.simulation.units import with_returning_units
from bandit_worker.offline.simulation.world import ContextWorld, World

_EXAMPLE_ARMS, _EXAMPLE_RATES = ("a", "b", "c"), (0.04, 0.05)
_MOST_ARMS, _MOST_VISITORS, _MOST_DAYS = 1000, 10**14, 1000
_RUNS, _SCENARIO_RUNS = 20, 2
_CONTEXT_STEPS = 48
_CONTEXT_EXAMPLE_RATES, _MOST_CONTEXT_VISITORS = (0.04, 0.08), 1_000_000
_BEYOND_CLICKS = ("control", "attribution", "goal", "watch")
_RETURNING, _MOST_RETURNING = "50%", 0.99
_FOR_EACH_METRIC = ("rates", "delay", "deviation")


@dataclass(frozen=True)
class TrafficFlags:
    """The flags that describe the user's own world, as typed. None means the default."""

    rates: list[str] | None = None
    traffic: str | None = None
    duration: str | None = None
    delay: list[str] | None = None
    deviation: list[str] | None = None
    returning: str | None = None

    def by_metric(self, settings: ExperimentConfig) -> dict[str, dict[str, str]]:
        """A value is the goal's, unless it starts with a metric's name and a colon."""
        found: dict[str, dict[str, str]] = {metric: {} for metric in settings.rewards}
        for flag in _FOR_EACH_METRIC:
            for text in getattr(self, flag) or ():
                metric, value = _metric_and_value(flag, text, settings)
                found[metric][flag] = value
        return found


def _metric_and_value(flag: str, text: str, settings: ExperimentConfig) -> tuple[str, str]:
    for metric in sorted(settings.rewards, key=len, reverse=True):
        if text.startswith(f"{metric}:"):
            return metric, text.removeprefix(f"{metric}:")
    name, colon, _ = text.partition(":")
    if colon and settings.arms and not any(":" in arm for arm in settings.arms):
        hint = suggestion(name, list(settings.rewards))
        raise BanditError(f"--{flag}: the experiment has no metric {name!r}; {hint}")
    return settings.goal, text


class SimulationPlan(NamedTuple):
    scenario: Scenario
    settings: ExperimentConfig
    description: str
    usual_runs: int
    has_context: bool = False


def plan_simulation(
    config: Config | None,
    experiment: str | None,
    scenario: str | None,
    flags: TrafficFlags,
    policies: list[str] | None = None,
) -> SimulationPlan:
    if experiment and not config:
        raise BanditError("--experiment picks from a config. Give CONFIG too.")
    config = config or Config(experiments={EXPERIMENT: ExperimentConfig()})
    if not experiment and len(config.experiments) == 1:  # a template stands for any of its experiments
        (experiment,) = config.experiments
    settings = config.settings_for(config.choose_experiment(experiment))
    settings = settings.model_copy(update={"archive_after": None})
    interval_s, scenarios = config.publish_interval.total_seconds(), SCENARIOS | CONTEXT_SCENARIOS
    if scenario is None:
        is_wanted = any(policy_spec(name).is_contextual for name in policies or [settings.policy])
        if (
            is_wanted
            or any(map(names_segment, flags.rates or ()))
            or (settings.is_contextual and not flags.rates)
        ):
            return _plan_context_world(settings, interval_s, flags)
        return _plan_own_world(settings, interval_s, flags)
    if scenario not in scenarios:
        raise BanditError(f"There is no scenario {scenario!r}; {suggestion(scenario, list(scenarios))}")
    for flag, value in vars(flags).items():
        if value is not None:
            raise BanditError(f"A scenario has its own arms and traffic. Leave out --{flag} or --scenario.")
    settings = _without(settings, "arms", "disabled", "pinned", "priors", *_BEYOND_CLICKS)
    description, has_context = f"{scenario}: {scenarios[scenario].__doc__}", scenario in CONTEXT_SCENARIOS
    return SimulationPlan(scenarios[scenario], settings, description, _SCENARIO_RUNS, has_context)


def _without(settings: ExperimentConfig, *keys: str) -> ExperimentConfig:
    return settings.model_copy(update={key: getattr(ExperimentConfig(), key) for key in keys})


def choose_policies(
    names: list[str] | None, settings: ExperimentConfig, has_context: bool = False
) -> list[str]:
    if not names and has_context:
        names = [
            *[settings.policy] * settings.is_contextual,
            "contextual",
            settings.policy,
            "adaptive",
            "random",
        ]
    names = names or [*[settings.policy] * (not settings.is_contextual), "adaptive", "thompson", "random"]
    for name in names:
        if policy_spec(name).is_contextual and not has_context:
            raise BanditError(
                f"This scenario's visitors have no context, so {name} cannot be compared in it. "
                f"Choose --scenario {' or '.join(CONTEXT_SCENARIOS)}."
            )
        if not is_policy_name(name):
            raise BanditError(f"There is no policy {name!r}; {suggestion(name, list(BUILT_IN_POLICIES))}")
        if name not in BUILT_IN_POLICIES:
            load_class(name)
    return list(dict.fromkeys(names))


def _plan_context_world(settings: ExperimentConfig, interval_s: float, flags: TrafficFlags) -> SimulationPlan:
    """The user's own world, in which each segment has rates of its own. A later one overrides an earlier."""
    segments = [parse_segment(each, settings.features) for each in flags.rates or () if names_segment(each)]
    flags = replace(flags, rates=[each for each in flags.rates or () if not names_segment(each)])
    given = flags.by_metric(settings)
    if flags.returning or any(given[metric] for metric in settings.watch):
        raise BanditError(
            "Visitors with a context come once, and have only the goal. Leave out --returning and the "
            "watched metrics, or give --rates with no segment and --policy adaptive."
        )
    own: dict[str, Any] = {flag: [text] for flag, text in given[settings.goal].items()}
    plain = TrafficFlags(traffic=flags.traffic, duration=flags.duration or "2d", **own)
    plan = _plan_own_world(_without(settings, *_BEYOND_CLICKS), interval_s, plain, has_context=True)
    world, (usual, *lines) = plan.scenario(np.random.default_rng()), plan.description.splitlines()
    if (visitors := world.visitors.sum()) > _MOST_CONTEXT_VISITORS:
        raise BanditError(
            f"With context, every visitor is simulated singly, and a run can have "
            f"{_MOST_CONTEXT_VISITORS:,}. This has {visitors:,}. Lower --traffic or --duration."
        )
    rules = [(when, _means(rates, plan.settings)[0]) for when, rates in segments]
    if not flags.rates and not segments and settings.features:
        rules = [
            (example_segment(settings.features), dict(zip(world.arms, world.means[0, ::-1], strict=True)))
        ]
    contexts = population(settings.features, [each for when, _ in rules for each in when])
    places = np.zeros(len(contexts), np.int64)
    for place, (when, _) in enumerate(rules, 1):
        places[[all(each.holds(context) for each in when) for context in contexts]] = place
    exceptions = [
        f"For {','.join(map(str, when))} (about {np.mean(places == place):.0%} of visitors): "
        f"{_listed(means)}."
        for place, (when, means) in enumerate(rules, 1)
    ]
    if settings.is_by_unit or settings.watch:
        lines.append("Here every visitor comes once, and only the goal is counted, as clicks.")
    if settings.arm_features:
        lines.append("Here the arms have no features. They do with --scenario catalogue.")
    rates = np.array([world.means[0], *([means[arm] for arm in world.arms] for _, means in rules)])
    world = ContextWorld(
        **vars(world), features=settings.features, contexts=contexts, segments=places, rates=rates
    )
    description = "\n".join([usual, *exceptions, *lines])
    return SimulationPlan(lambda _: world, plan.settings, description, _SCENARIO_RUNS, has_context=True)


def _plan_own_world(
    settings: ExperimentConfig, interval_s: float, flags: TrafficFlags, has_context: bool = False
) -> SimulationPlan:
    examples, steps = (_CONTEXT_EXAMPLE_RATES, _CONTEXT_STEPS) if has_context else (_EXAMPLE_RATES, STEPS)
    given = flags.by_metric(settings)
    own = given.pop(settings.goal)
    means, source = _means(own.get("rates"), settings, examples)
    table: dict[str, Any] = settings.model_dump() | {"arms": list(means), "disabled": []}
    for key in ("pinned", "priors"):
        table[key] = {arm: each for arm, each in table[key].items() if arm not in settings.disabled}
    table["control"] = None if settings.control in settings.disabled else settings.control
    served = Config.from_table({"experiments": {EXPERIMENT: table}}, "--rates").experiments[EXPERIMENT]

    traffic, duration = flags.traffic or "1000/h", flags.duration or "14d"
    delay = own.get("delay") or _tenth(settings.attribution_window)
    per_second, duration_s = _per_second(traffic), _seconds("duration", duration)
    if duration_s > _MOST_DAYS * 86400:
        raise BanditError(f"--duration can be at most {_MOST_DAYS}d.")
    if not 1 <= per_second * duration_s <= _MOST_VISITORS:
        raise BanditError(f"--traffic and --duration must make between 1 and {_MOST_VISITORS:,} visitors.")
    times_s, visitors = steady_traffic(len(means), per_second, duration_s, interval_s, steps)
    world = World(
        arms=list(means),
        times_s=times_s,
        visitors=visitors,
        means=np.tile(list(means.values()), (len(visitors), 1)),
        window_s=served.attribution_window.total_seconds(),
        median_delay_s=_delay_s(delay, settings),
        reward=served.reward,
        deviation=_deviation(own.get("deviation"), settings.reward),
    )
    takes = "A click takes" if settings.goal == CLICK_METRIC else f"The goal, {settings.goal}, takes"
    lines = [f"{source}: {_listed(means)}.", f"Traffic of {traffic} for {duration}. {takes} about {delay}."]
    if settings.is_by_unit:
        world = with_returning_units(world, share := _returning(flags.returning or _RETURNING))
        how = "keep their arms" if settings.sticky else "draw again once their windows have closed"
        lines.append(f"{100 * share:g}% of the visits are by units that have come before, which {how}.")
    elif flags.returning:
        raise BanditError('--returning is for an experiment with attribution = "unit" in CONFIG.')
    watched = {}
    for metric, texts in given.items():
        if texts:
            texts = {"delay": delay} | texts
            watched[metric] = _watched(
                world, metric, texts, settings.model_copy(update={"arms": settings.arms or served.arms})
            )
            rates = _listed(dict(zip(world.arms, watched[metric].means[0], strict=True)))
            lines.append(f"Watched, {metric}: {rates}. It takes about {texts['delay']}.")
        else:
            lines.append(f"Watched, {metric}: it never occurs. Give its rates with --rates {metric}:RATES.")
    world = replace(world, watched=watched)
    return SimulationPlan(lambda _: world, served, "\n".join(lines), _RUNS)


def _watched(world: World, metric: str, texts: dict[str, str], settings: ExperimentConfig) -> World:
    if "rates" not in texts:
        raise BanditError(f"Give the rates of {metric!r} too, with --rates {metric}:RATES.")
    reward = settings.watch[metric].reward
    means, _ = _means(texts["rates"], settings.model_copy(update={"reward": reward}))
    return replace(
        world,
        means=np.tile([means[arm] for arm in world.arms], (len(world.means), 1)),
        median_delay_s=_delay_s(texts["delay"], settings),
        reward=reward,
        deviation=_deviation(texts.get("deviation"), reward, f" {metric}:NUMBER"),
    )


def _tenth(window: timedelta) -> str:
    hours = window / timedelta(hours=10)
    is_whole_days = window % timedelta(days=1) == timedelta(0)
    return f"{hours:g}h" if hours > 1 and is_whole_days else format_duration(window / 10)


def _listed(means: dict[str, float]) -> str:
    return ", ".join(f"{arm} {mean:g}" for arm, mean in list(means.items())[:8]) + ", ..." * (len(means) > 8)


def _means(
    rates: str | None, settings: ExperimentConfig, examples: tuple[float, float] = _EXAMPLE_RATES
) -> tuple[dict[str, float], str]:
    """The true mean of each arm that may be served, and where those came from."""
    arms = [arm for arm in settings.arms or () if arm not in settings.disabled]
    if rates is not None:
        means, source = _parse_rates(rates, arms), "Rates"
    elif arms and all(arm in settings.priors for arm in arms):
        means, source = {arm: settings.priors[arm].mean for arm in arms}, "Rates from the priors"
    elif settings.reward == "bernoulli":
        arms = arms or list(_EXAMPLE_ARMS)
        means = dict(zip(arms, np.linspace(*examples, len(arms)).round(6).tolist(), strict=True))
        source = "Example rates (give your own with --rates)"
    else:
        raise BanditError("Give each arm's mean reward with --rates, as in --rates 1.2,1.3.")
    if missing := [arm for arm in arms if arm not in means]:
        raise BanditError(f"--rates lacks the config's arm {missing[0]!r}. Give a rate for each arm.")
    means = {arm: mean for arm, mean in means.items() if arm not in settings.disabled}
    if settings.arms and (extra := [arm for arm in means if arm not in arms]):
        raise BanditError(f"--rates names {extra[0]!r}, which is not in the config's arms.")
    if not 2 <= len(means) <= _MOST_ARMS:
        raise BanditError(f"A simulation takes between 2 and {_MOST_ARMS:,} arms, as in --rates 0.04,0.05.")
    most = 1 if settings.reward == "bernoulli" else MAX_REWARD / 100
    least = -most if settings.reward == "gaussian" else 0
    if not all(least <= mean <= most for mean in means.values()):
        raise BanditError(f"--rates must be between {least:g} and {most:g} for {settings.reward} rewards.")
    return means, source


def _parse_rates(text: str, arms: list[str]) -> dict[str, float]:
    items = [item.strip().rpartition("=") for item in text.split(",")]
    try:
        rates = [_number(rate) for *_, rate in items]
    except ValueError:
        raise BanditError(f"Cannot read --rates {text!r}. Write 0.04,0.05 or old=4%,new=5%.") from None
    names = [name.strip() for name, *_ in items]
    if not any(names):
        names = arms or [f"arm-{number + 1}" for number in range(len(rates))]
    if len(names) != len(rates):
        raise BanditError(f"--rates needs one rate for each of the {len(names)} arms that the config serves.")
    if not all(names) or len(set(names)) < len(names):
        raise BanditError("In --rates, give every arm a name of its own, or name none.")
    return dict(zip(names, rates, strict=True))


def _per_second(traffic: str) -> float:
    if not (parts := re.fullmatch(r"(\d[\d,]*(?:\.\d+)?) ?/ ?(s|m|h|d)", traffic)):
        raise BanditError(
            f"Cannot read --traffic {traffic!r}. Write visitors for each s, m, h or d, as in 500/h."
        )
    return float(parts[1].replace(",", "")) / _seconds("traffic", f"1{parts[2]}")


def _seconds(flag: str, text: str) -> float:
    try:
        return parse_duration(text).total_seconds()
    except ValueError as error:
        raise BanditError(f"--{flag}: {error}.") from None


def _delay_s(text: str, settings: ExperimentConfig) -> float:
    if (delay_s := _seconds("delay", text)) >= (window := settings.attribution_window).total_seconds():
        raise BanditError(
            f"--delay must be shorter than the attribution window, {format_duration(window)}. "
            "Set a longer attribution_window in CONFIG."
        )
    return delay_s


def _number(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _returning(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := _number(text)) <= _MOST_RETURNING:
            return share
    raise BanditError(f"--returning is a share of the visits from 0 to {_MOST_RETURNING:.0%}, as in 60%.")


def _deviation(text: str | None, reward: Reward, argument: str = "") -> float:
    if reward != "gaussian":
        if text is not None:
            raise BanditError('--deviation is for a metric with reward = "gaussian" in CONFIG.')
        return math.nan
    with suppress(ValueError):
        if 0 < (deviation := float(text or "")) <= MAX_REWARD / 100:
            return deviation
    raise BanditError(f"Give --deviation{argument}: the standard deviation of one visitor's amount, above 0.")
