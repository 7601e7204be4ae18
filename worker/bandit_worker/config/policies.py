"""The policies that a config can name, and their abilities. Nothing here imports one."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from bandit_worker.config.section import suggestion


class PolicySpec(NamedTuple):
    implementation: str | None = None
    """`module:Class`, which is under `bandits/policies/` if it starts with a dot."""
    is_uniform: bool = False
    """It splits traffic evenly, whatever it has learned."""
    link: Literal["identity", "logit"] | None = None
    rule: Literal["ucb", "thompson"] | None = None
    """A named regression has no class of its own, but these two, as in the published model."""
    discovers: bool = False
    """It finds its own categories and interactions, and its link follows the reward."""

    @property
    def is_contextual(self) -> bool:
        return self.discovers or self.link is not None


BUILT_IN_POLICIES = {
    "adaptive": PolicySpec(".adaptive:Adaptive"),
    "thompson": PolicySpec(".thompson:ThompsonSampling"),
    "epsilon-greedy": PolicySpec(".epsilon_greedy:EpsilonGreedy"),
    "ucb": PolicySpec(".ucb:UCB1"),
    "random": PolicySpec(".random:EvenSplit", is_uniform=True),
    "contextual": PolicySpec(discovers=True),
    "lin-ucb": PolicySpec(link="identity", rule="ucb"),
    "lin-ts": PolicySpec(link="identity", rule="thompson"),
    "logistic-ucb": PolicySpec(link="logit", rule="ucb"),
    "logistic-ts": PolicySpec(link="logit", rule="thompson"),
}
_CLASS_PATH = r"^\w+(\.\w+)*:\w+$"


def is_policy_name(name: str) -> bool:
    return name in BUILT_IN_POLICIES or bool(re.fullmatch(_CLASS_PATH, name))


def policy_spec(name: str) -> PolicySpec:
    return BUILT_IN_POLICIES.get(name) or PolicySpec(name)


def _checked(name: str) -> str:
    if not is_policy_name(name):
        hint = suggestion(name, list(BUILT_IN_POLICIES))
        raise ValueError(f'there is no policy {name!r} (one of your own is "module:Class"); {hint}')
    return name


PolicyName = Annotated[
    str,
    AfterValidator(_checked),
    Field(json_schema_extra={"anyOf": [{"enum": [*BUILT_IN_POLICIES]}, {"pattern": _CLASS_PATH}]}),
]
