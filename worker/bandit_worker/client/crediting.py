"""What a sender must know of each table of `[experiments]`, from its own config or from the policies."""

from collections.abc import Mapping
from typing import NamedTuple

from bandit_worker.config.experiment import ExperimentConfig


class Crediting(NamedTuple):
    is_by_unit: bool
    rewards: Mapping[str, str]
    """The kind of each metric."""


def crediting_of(tables: Mapping[str, ExperimentConfig]) -> dict[str, Crediting]:
    return {name: Crediting(each.is_by_unit, each.rewards) for name, each in tables.items()}
