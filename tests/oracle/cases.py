"""Worlds with known rates, and the ways in which real traffic is untidy."""

from dataclasses import dataclass, field, replace
from typing import get_args

from bandit_worker.config.experiment import Reward
from bandit_worker.config.policies import BUILT_IN_POLICIES

MINUTE, DAY = 60, 86_400
KINDS = [
    (policy, reward)
    for policy, spec in BUILT_IN_POLICIES.items()
    for reward in get_args(Reward)
    if reward == "bernoulli" or spec.link != "logit"
]


@dataclass(frozen=True)
class Case:
    """Times are in seconds. An arm's rate is its chance of earning anything."""

    policy: str = "adaptive"
    reward: str = "bernoulli"
    rates: dict[str, float] = field(default_factory=lambda: {"a": 0.1, "b": 0.3, "c": 0.15})
    later_rates: dict[str, float] | None = None
    """From a third of the way on. Only arms with a rate are eligible."""
    steps: int = 40
    step_s: float = MINUTE
    visitors: float = 200
    """In each step."""
    median_delay_s: float = 30
    longest_delay_s: float = 4 * MINUTE
    window: str = "10m"
    click_skews: tuple[tuple[float, float], ...] = ()
    """That share of the clicks is stamped that much too late."""
    device_skews: tuple[tuple[float, float], ...] = ()
    """The same for visitors, whose impression and click are both stamped so."""
    misdated_run: int = 0
    """So many visitors at the end of every seventh step are stamped 14 days ahead."""
    zeros_after_s: float | None = None
    """When those who earn nothing send a reward of 0."""
    heavy_tail: bool = False
    huge_order: bool = False
    spelling: str = "clean"
    """Of the country that contextual policies are told: "clean", "capitals", or half the time "absent"."""
    reloads: bool = False
    holdout: float = 0.1

    @property
    def is_contextual(self):
        return BUILT_IN_POLICIES[self.policy].is_contextual


DISTURBANCES = {
    "tidy": {},
    "a few fast clicks": {"click_skews": ((0.02, 4 * MINUTE),)},
    "many fast clicks": {"click_skews": ((0.2, 4 * MINUTE),)},
    "all clicks fast": {"click_skews": ((1, 3 * MINUTE),)},
    "all clicks slow": {"click_skews": ((1, -90),)},
    "fast and slow devices": {"device_skews": ((0.1, 4 * MINUTE), (0.1, -10 * MINUTE))},
    "wild devices": {"device_skews": ((0.01, 14 * DAY), (0.01, -3000 * DAY))},
    "misdated runs": {"misdated_run": 20},
    "zeros": {"zeros_after_s": 5 * MINUTE},
    "heavy tail": {"heavy_tail": True},
    "huge order": {"huge_order": True},
    "rates of 0 and 1": {"rates": {"a": 0, "b": 1, "c": 0.5}},
    "one a minute": {"visitors": 120, "step_s": 120 * MINUTE},
    "a million a minute": {"visitors": 1700, "step_s": 0.1, "median_delay_s": 0.2, "longest_delay_s": 1},
    "arms come and go": {"later_rates": {"a": 0.1, "c": 0.15, "d": 0.4}},
    "a better arm comes": {"later_rates": {"a": 0.1, "b": 0.3, "c": 0.15, "d": 0.55}},
    "capitals": {"spelling": "capitals"},
    "absent feature": {"spelling": "absent"},
    "reloads": {"reloads": True},
    "first window": {
        "window": "7d",
        "median_delay_s": 15 * MINUTE,
        "longest_delay_s": 7 * DAY,
        "visitors": 600,
    },
}
COMBINATIONS = (
    ("a few fast clicks", "fast and slow devices", "zeros", "huge order", "reloads", "capitals"),
    ("misdated runs", "wild devices", "heavy tail", "arms come and go", "absent feature"),
    ("one a minute", "many fast clicks", "a better arm comes", "huge order", "reloads"),
    ("rates of 0 and 1", "all clicks slow", "zeros", "wild devices"),
)
MIXES = [(name,) for name in DISTURBANCES] + list(COMBINATIONS)


def case_of(policy, reward, mix):
    case = Case(policy, reward)
    for name in mix:
        case = replace(case, **DISTURBANCES[name])
    return case


def applies(policy, reward, mix):
    """Whether any of the mix makes a difference to that policy and reward."""
    idle = {"heavy tail", "huge order"} if reward == "bernoulli" else set()
    return bool(set(mix) - idle - (set() if Case(policy).is_contextual else {"capitals", "absent feature"}))
