"""Fills numba's cache with all that a worker needs, under any config."""

from bandit_worker.config import Config
from bandit_worker.config.policies import BUILT_IN_POLICIES
from bandit_worker.worker.warm_up import warm_up

every_kind_of_mapping = {
    "kafka": {"impressions_topic": "all", "clicks_topic": "all"},
    "registry": {"url": "http://127.0.0.1"},  # which a warm-up never asks
    "fields": {
        "impression": {"where": "!(_headers.kind == 'click')", "impression_id": "_key || id"},
        "click": {"time_format": "%Y%m%d"},
    },
}
experiments = {name: {"policy": name} for name in BUILT_IN_POLICIES} | {"by-unit": {"attribution": "unit"}}
warm_up(Config.from_table({"experiments": experiments} | every_kind_of_mapping))
