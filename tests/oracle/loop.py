"""A closed loop: a `Selector`'s decisions are an `Engine`'s only traffic, and no arms are listed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special

from bandit_worker import Config, Engine, Policy, Selector
from bandit_worker.client.policies import KnownPolicies
from tests.oracle.cases import DAY, Case
from tests.support.events import T0

COUNTRIES = ("de", "fr")
_MEAN_SIZES = {"bernoulli": 1, "poisson": 2, "gaussian": 50}
_HUGE = 400  # times the usual size
_CLICK = np.dtype([("arrival", float), ("impression_id", int), ("timestamp", float), ("reward", float)])


class Step(NamedTuple):
    visits: pl.DataFrame
    """For each visitor the decision, and the shown arm's true mean beside the best and the average."""
    policy: Policy
    """As published at the end."""


def config_of(case: Case, step: int) -> Config:
    features = {"country": list(COUNTRIES), "age": "number"}
    settings = {"policy": case.policy, "reward": case.reward, "attribution_window": case.window}
    if case.reloads and step // 5 % 2:
        features = {"age": "number", "country": list(COUNTRIES[::-1])}
        settings["retire_after"] = "9d"
    return Config.from_table(
        {"experiments": {"x": settings | {"features": features, "holdout": case.holdout}}}
    )


def run(case: Case, seed: int) -> Iterator[Step]:
    rng = np.random.default_rng(seed)
    engine, selector = Engine(config_of(case, 0)), Selector(seed=seed)
    # What a connected selector knows before its first policy.
    selector._policies = KnownPolicies(config_of(case, 0))
    # There the first arms' rates go one place round, which only a contextual policy is asked to learn.
    in_france = dict(
        zip(case.rates, np.roll(list(case.rates.values()), int(case.is_contextual)), strict=True)
    )
    on_their_way, first_id = np.empty(0, _CLICK), 0
    for step in range(case.steps):
        rates = case.later_rates if case.later_rates and step >= case.steps // 3 else case.rates
        count, arms = rng.poisson(case.visitors), list(rates)
        times = T0 + case.step_s * (step + np.sort(rng.random(count)))
        countries, ages = rng.integers(2, size=count), rng.integers(18, 80, count)
        contexts, has_context = _contexts(case, rng, countries, ages)
        shown = [selector.select("x", context, arms) for context in contexts]

        table = np.array([[each.get(arm, rates[arm]) for arm in arms] for each in ({}, in_france)])
        chosen = np.array([arms.index(each.arm) for each in shown])
        ids, stamps = first_id + np.arange(count), times + _skews(rng, case.device_skews, count)
        if case.misdated_run and step % 7 == 6:
            stamps[-case.misdated_run :] += 14 * DAY
        rewards = (rng.random(count) < table[countries, chosen]) * _sizes(case, rng, count)
        if case.huge_order and case.reward != "bernoulli" and step == 0:
            rewards[chosen.argmin()] = _HUGE * _MEAN_SIZES[case.reward]
        on_their_way = np.sort(np.append(on_their_way, _clicks(case, rng, ids, times, stamps, rewards)))
        due, on_their_way = np.split(
            on_their_way, [on_their_way["arrival"].searchsorted(T0 + case.step_s * (step + 1))]
        )

        fields = ("arm", "holdout", "policy_version", "eligible", "context")
        impressions = [
            {"impression_id": number, "timestamp": stamp, **{field: getattr(each, field) for field in fields}}
            for each, number, stamp in zip(shown, ids.tolist(), stamps.tolist(), strict=True)
        ]
        assert engine.process(impressions, {name: due[name] for name in _CLICK.names[1:]}) == []
        if case.reloads:
            engine.configure(config_of(case, step + 1))
        selector.update(Policy.model_validate_json(engine.policy("x").model_dump_json()))
        first_id += count

        means = table[countries] * _MEAN_SIZES[case.reward]
        visits = {
            "arm": [each.arm for each in shown],
            "holdout": [each.holdout for each in shown],
            "propensity": [each.propensity for each in shown],
            "eligible": len(arms),
            "has_context": has_context,
            "mean": means[np.arange(count), chosen],
            "best": means.max(axis=1),
            "average": means.mean(axis=1),
        }
        yield Step(pl.DataFrame(visits), selector.policy("x"))


def _contexts(case, rng, countries, ages):
    if not case.is_contextual:
        return [None] * len(ages), np.ones(len(ages), bool)
    has_context = rng.random(len(ages)) < (0.5 if case.spelling == "absent" else 1)
    names = [name.upper() if case.spelling == "capitals" else name for name in COUNTRIES]
    return [
        {"age": age} | ({"country": names[country]} if told else {})
        for country, age, told in zip(countries, ages.tolist(), has_context, strict=True)
    ], has_context


def _skews(rng, skews, count):
    shares, seconds = zip(*skews, (1 - sum(share for share, _ in skews), 0), strict=True)
    return rng.choice(seconds, count, p=shares)


def _sizes(case, rng, count):
    """What an impression earns if it earns anything."""
    mean = _MEAN_SIZES[case.reward]
    if case.reward == "bernoulli":
        return np.ones(count)
    if case.heavy_tail:
        tail = rng.lognormal(-(1.5**2) / 2, 1.5, count)
        return 1.0 + rng.poisson(tail * (mean - 1)) if case.reward == "poisson" else mean * tail
    return 1.0 + rng.poisson(mean - 1, count) if case.reward == "poisson" else rng.uniform(30, 70, count)


def _clicks(case, rng, ids, times, stamps, rewards):
    within = special.ndtr(np.log(case.longest_delay_s / case.median_delay_s) / 1.2)
    delays = case.median_delay_s * np.exp(1.2 * special.ndtri(within * rng.random(len(ids))))
    delays[rewards == 0] = case.zeros_after_s or np.inf
    clicks = np.empty(len(ids), _CLICK)
    clicks["arrival"], clicks["impression_id"], clicks["reward"] = times + delays, ids, rewards
    clicks["timestamp"] = stamps + delays + _skews(rng, case.click_skews, len(ids))
    return clicks[np.isfinite(delays)]
