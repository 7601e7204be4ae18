"""Policies with chosen weights, and selectors that have a config and no Kafka."""

import json
from contextlib import contextmanager

from bandit_worker import Config, Policy, Selector
from bandit_worker.log.kafka.local import free_ports

_ESTIMATES = {"impressions": 0, "clicks": 0, "reward": 0, "mean": 0.5, "interval": (0, 1), "p_best": 0}


def policy_with(weights, version=1, statuses=None, experiment="x", **fields):
    posterior = {"family": "beta", "alpha": 1, "beta": 1}
    arms = [
        {"arm": arm, "weight": weight, "status": (statuses or {}).get(arm, "serving"), "posterior": posterior}
        | _ESTIMATES
        for arm, weight in weights.items()
    ]
    return Policy(
        experiment=experiment, version=version, published_at=0, policy="thompson", arms=arms, **fields
    )


@contextmanager
def connected(mapping=None, **table):
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}
    selector = Selector.connect(Config.from_table({"kafka": kafka} | table), 0, mapping)
    try:
        yield selector
    finally:
        selector.close(timeout_s=0)


def queued(selector, topic):
    return list(map(json.loads, selector.connection.ensure_started().by_topic[topic].events))
