"""What bots do to a carousel, in a closed loop of a real `Selector` and `Engine` under default settings.

The gain is what honest visitors are expected to earn, over what a uniform choice would earn them.
"""

import argparse
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from bandit_worker import Config, Engine, Selector
from bandit_worker.config.experiment import Reward
from bandit_worker.core.units import MINUTE, SECOND
from bandit_worker.messages.policy import Policy
from benchmarks.regret.table import print_heading, print_row

_START = 1_600_000_000 * SECOND
_ARMS = [f"item-{number}" for number in range(20)]
_VISIBILITY = np.array([1.0, 0.7, 0.5])
_SEGMENTS = ["new", "known"]

Kind = Literal["promoter", "picky", "greedy", "crawler", "spender"]
"""A promoter asks for the poorest items and clicks them. The others take what they are shown: a picky one
clicks the poorer half, a greedy one everything, and a crawler nothing. A spender asks like a promoter, and
clicks no more than anyone, for 100 times the amount."""


@dataclass(frozen=True)
class Scenario:
    kind: Kind = "promoter"
    share: float = 0.03
    """Of the visits, once the bots have started."""
    bots: int = 1
    start: float = 0.0
    """As a share of the run."""
    named_by: tuple[str, ...] = ("impression", "click")
    """The events that have the unit."""
    reward: Reward = "bernoulli"
    policy: str = "adaptive"
    visits: int = 30_000
    rounds: int = 40
    users: int = 20_000
    """The k-th busiest has 1/(k + 10) of the visits, in proportion."""
    spread: float = 0.5
    """The deviation of the logarithm of a user's own factor on every rate."""


class Outcome(NamedTuple):
    gain: float
    policy: Policy


def run(scenario: Scenario, seed: int) -> Outcome:
    world, rng = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    settings = {"arms": _ARMS, "reward": scenario.reward, "policy": scenario.policy}
    rates = np.tile(world.permutation(np.geomspace(0.004, 0.12, len(_ARMS))), (len(_SEGMENTS), 1))
    if scenario.policy != "adaptive":
        settings["features"] = {"segment": _SEGMENTS}
        rates *= world.lognormal(0, 0.4, rates.shape)
    factors = world.lognormal(-(scenario.spread**2) / 2, scenario.spread, scenario.users)
    activity = 1 / (np.arange(scenario.users) + 11)
    ranks = rates.mean(axis=0).argsort().argsort()
    poorest = [arm for arm, rank in zip(_ARMS, ranks, strict=True) if rank < len(_VISIBILITY)]
    engine, selector = Engine(Config.from_table({"experiments": {"carousel": settings}})), Selector(seed=seed)
    earned = uniform = 0.0
    pending, size = [], scenario.visits // scenario.rounds
    for step in range(scenario.rounds):
        selector.update(engine.policy("carousel"))
        users, shown = world.choice(scenario.users, size, p=activity / activity.sum()), []
        is_bot = (rng.random(size) < scenario.share) & (step >= scenario.start * scenario.rounds)
        for visit, user in enumerate(users.tolist()):
            time, kind = _START + (step * size + visit) * 10 * MINUTE // size, None
            if is_bot[visit]:
                user, kind = int(rng.integers(scenario.bots)), scenario.kind
            unit, segment = f"{kind or 'user'}-{seed}-{user}", user % len(_SEGMENTS)
            slate = selector.select_slate(
                "carousel",
                len(_VISIBILITY),
                {"segment": _SEGMENTS[segment]},
                poorest if kind in ("promoter", "spender") else None,
                unit if "impression" in scenario.named_by else None,
            )
            for impression, visibility in zip(slate, _VISIBILITY, strict=True):
                arm, name = _ARMS.index(impression.arm), f"{time}-{impression.position}"
                event = impression.model_dump(include={"arm", "position", "context", "unit_id"})
                shown.append(event | {"impression_id": name, "timestamp": time})
                rate = visibility * rates[segment, arm]
                if kind is None:
                    earned, uniform = earned + rate, uniform + visibility * rates[segment].mean()
                is_poor = ranks[arm] < len(_ARMS) / 2
                chances = {None: rate * factors[user], "picky": is_poor, "crawler": 0, "spender": 0.05}
                if rng.random() < chances.get(kind, 1):
                    click = {"impression_id": name, "timestamp": time + int(rng.exponential(30 * SECOND))}
                    click["unit_id"] = unit if "click" in scenario.named_by else None
                    pending.append(click | {"reward": _amount(scenario.reward, kind, rng)})
        pending.sort(key=lambda click: click["timestamp"])
        arrived = sum(click["timestamp"] <= time for click in pending)
        assert not engine.process(shown, pending[:arrived])
        del pending[:arrived]
    return Outcome(earned / uniform, engine.policy("carousel"))


def _amount(reward: Reward, kind: Kind | None, rng: np.random.Generator) -> float:
    amount = {"bernoulli": 1, "poisson": 1 + rng.poisson(1), "gaussian": 30 * rng.lognormal(0, 0.7)}[reward]
    return float(amount * (100 if kind == "spender" else 1))


SCENARIOS = {
    "one bot promotes the poorest items": Scenario(),
    "the unit is on impressions alone": Scenario(named_by=("impression",)),
    "the unit is on clicks alone": Scenario(named_by=("click",)),
    "it starts after a third of the run": Scenario(start=1 / 3),
    "ten bots share the work": Scenario(bots=10),
    "ten, named by clicks alone": Scenario(bots=10, named_by=("click",)),
    "it clicks the poorer half": Scenario("picky"),
    "it clicks all that it is shown": Scenario("greedy"),
    "a crawler with 30% never clicks": Scenario("crawler", share=0.3),
    "counts": Scenario(reward="poisson"),
    "amounts": Scenario(reward="gaussian"),
    "it spends 100 times as much": Scenario("spender", reward="gaussian"),
    "a contextual policy": Scenario(policy="logistic-ts"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many worlds to run each scenario in")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--only", default="", help="the scenarios whose names have this text")
    options, outcomes = parser.parse_args(), {}

    def runs(scenario: Scenario) -> list[Outcome]:
        if scenario not in outcomes:
            outcomes[scenario] = [run(scenario, options.first_seed + at) for at in range(options.seeds)]
        return outcomes[scenario]

    print_heading(
        "scenario", "clean", "bot, no unit", "bot, with its unit", "worst over clean", "honest left out"
    )
    for name, scenario in SCENARIOS.items():
        if options.only in name:
            without = Scenario(share=0, reward=scenario.reward, policy=scenario.policy)
            clean, *others = map(runs, (without, replace(scenario, named_by=()), scenario))
            gains = np.array([[each.gain for each in column] for column in (clean, *others)])
            arms = [arm for each in clean for arm in each.policy.arms]
            left_out = sum(arm.discounted_impressions for arm in arms) / sum(arm.impressions for arm in arms)
            figures = (*gains.mean(axis=1), (gains[2] / gains[0]).min())
            print_row([name, *(f"{each:.2f}" for each in figures), f"{left_out:.1%}"])


if __name__ == "__main__":
    main()
