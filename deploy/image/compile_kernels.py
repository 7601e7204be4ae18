"""Fills numba's cache with all that any config needs."""

from typing import get_args

from bandit_worker.config import Config
from bandit_worker.config.experiment import PolicyName
from bandit_worker.warm_up import warm_up

warm_up(Config.from_table({"experiments": {name: {"policy": name} for name in get_args(PolicyName)}}))
