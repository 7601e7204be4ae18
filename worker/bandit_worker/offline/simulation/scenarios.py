"""The user's own world, and built-in ones. Those draw their rates afresh, so runs cover many experiments."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.random import Generator
from scipy import special

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.offline.simulation.world import Catalogue, ContextWorld, World

Scenario = Callable[[Generator], World]

STEPS = 120
_MINUTES = 1440
_VISITORS_PER_ARM_IN_FIRST_STEP = 10


def steady_traffic(
    arms: int, per_second: float, duration_s: float, interval_s: float, steps: int = STEPS
) -> tuple[Floats, Ints]:
    """A world's `times_s` and `visitors`.

    Steps lengthen with time, since most is learned early. None is shorter than the publish interval.
    """
    head_start_s = 8 * max(_VISITORS_PER_ARM_IN_FIRST_STEP * arms / per_second, interval_s)
    times_s = np.geomspace(head_start_s, head_start_s + duration_s, steps + 1)[:-1] - head_start_s
    times_s = np.append(np.unique(times_s // interval_s) * interval_s, duration_s)
    return times_s, np.diff(np.round(times_s * per_second)).astype(np.int64)


def constant(
    rng: Generator, means: Floats, per_step: float, steps: int = _MINUTES, step_s: float = 60
) -> World:
    """Unchanging arms, a window of an hour, and clicks that take about three minutes."""
    return World(
        arms=[f"arm-{number + 1}" for number in range(len(means))],
        times_s=np.arange(steps + 1.0) * step_s,
        visitors=rng.poisson(per_step, steps),
        means=np.tile(means, (steps, 1)),
        window_s=3600,
        median_delay_s=180,
    )


def progress(world: World) -> Floats:
    """[step, 1] From 0 at the start towards 1 at the end."""
    return np.asarray(world.times_s[:-1, None] / world.times_s[-1])


def with_newcomer(world: World, step: int, mean: float, replacing: int | None = None) -> World:
    means = np.column_stack([world.means, np.full(len(world.means), np.nan)])
    means[step:, -1] = mean
    if replacing is not None:
        means[step:, replacing] = np.nan
    return replace(world, arms=[*world.arms, f"arm-{len(world.arms) + 1}"], means=means)


def _near_3_percent(rng: Generator, arms: int) -> Floats:
    return rng.beta(12, 388, arms)


def steady(rng: Generator) -> World:
    """Ten arms near 3%, and 1,000 visitors a minute for a day."""
    return constant(rng, _near_3_percent(rng, 10), 1000)


def three_pages(rng: Generator) -> World:
    """Rates of 70%, 80% and 90%, and 10 visitors a minute."""
    return constant(rng, rng.permutation([0.7, 0.8, 0.9]), 10)


def rare(rng: Generator) -> World:
    """Eighty arms near 0.4%, and 2,000 visitors a minute."""
    return constant(rng, rng.beta(6, 1494, 80), 2000)


def churn(rng: Generator) -> World:
    """As steady, but a new arm takes the place of an old one about twice an hour."""
    world = steady(rng)
    for step in np.flatnonzero(rng.random(_MINUTES) < 1 / 30):
        leaving = rng.choice(np.flatnonzero(~np.isnan(world.means[step])))
        world = with_newcomer(world, int(step), _near_3_percent(rng, 1)[0], leaving)
    return world


def daily(rng: Generator) -> World:
    """As steady, but all rates rise and fall together by 60%."""
    world = steady(rng)
    phase = 2 * np.pi * (progress(world) + rng.random())
    return replace(world, means=world.means * (1 + 0.6 * np.sin(phase)))


def switch(rng: Generator) -> World:
    """As steady, but the best arm trades rates with another, and later a third overtakes both."""
    world = steady(rng)
    rates, traded_at, overtaken_at = world.means[0].copy(), rng.integers(400, 560), rng.integers(880, 1040)
    best = rates.argmax()
    second, third = rng.permutation(np.flatnonzero(rates < rates[best]))[:2]
    world.means[traded_at:, best], world.means[traded_at:, second] = rates[second], rates[best]
    world.means[overtaken_at:, third] = 1.25 * rates[best]
    return world


def fatigue(rng: Generator) -> World:
    """As steady, but each arm wears out, with a half-life between 8 hours and 3 days."""
    world = steady(rng)
    half_lives_in_days = 3 ** rng.uniform(-1, 1, len(world.arms))
    return replace(world, means=world.means * 0.5 ** (progress(world) / half_lives_in_days))


def slow_clicks(rng: Generator) -> World:
    """As steady, but a click takes about 20 minutes."""
    return replace(steady(rng), median_delay_s=22 * 60, delay_spread=0.7)


def segments(rng: Generator) -> World:
    """Four arms at 3% to 9%, ranked anew for each country and device. 1,500 visitors an hour for a day."""
    pairs = list(product(("de", "jp", "us"), ("phone", "desktop")))
    visitors = list(product(pairs, range(20, 70)))
    rates = rng.permuted(np.tile([0.03, 0.04, 0.05, 0.09], (len(pairs), 1)), axis=1)
    return ContextWorld(
        **vars(constant(rng, rates.mean(axis=0), 500, steps=72, step_s=1200)),
        features={"country": "category", "device": "category", "age": "number"},
        contexts=[{"country": country, "device": device, "age": age} for (country, device), age in visitors],
        segments=np.array([pairs.index(pair) for pair, _ in visitors]),
        rates=rates,
    )


def catalogue(rng: Generator) -> World:
    """300 products, of which half are replaced each day, and 30 are offered to each of 15,000 visitors."""
    live, count, steps, genres = 300, 750, 36, ("books", "games", "garden", "music", "sport")
    genre, brand, price = (
        rng.integers(len(genres), size=count),
        rng.integers(8, size=count),
        rng.random(count),
    )
    pairs = list(product(range(len(genres)), (False, True)))
    interest, is_member = np.array(pairs).T[:, :, None]
    own = rng.normal(0, 0.4, 8)[brand] + rng.normal(0, 0.25, count)
    rates = special.expit(own + 1.2 * (interest == genre) - 1.5 * price * (1 - is_member) - 3)
    world = constant(rng, rates.mean(axis=0), 15_000 / steps, steps, step_s=7200)
    ages = np.arange(count) - np.linspace(0, count - live, steps).round()[:, None]
    world.means[(ages < 0) | (ages >= live)] = np.nan
    products = [
        {
            "genre": genres[genre[at]],
            "brand": f"brand-{brand[at]}",
            "price": round(5 + 95 * price.item(at), 2),
        }
        for at in range(count)
    ]
    return ContextWorld(
        **vars(world),
        features={"interest": "category", "member": "number"},
        contexts=[{"interest": genres[each], "member": member} for each, member in pairs],
        segments=np.arange(len(pairs)),
        rates=rates,
        catalogue=Catalogue({"genre": "category", "brand": "category", "price": "number"}, products, 30),
    )


def by_name(*scenarios: Scenario) -> dict[str, Scenario]:
    return {scenario.__name__.replace("_", "-"): scenario for scenario in scenarios}


SCENARIOS = by_name(steady, three_pages, rare, churn, daily, switch, fatigue, slow_clicks)
CONTEXT_SCENARIOS = by_name(segments, catalogue)
