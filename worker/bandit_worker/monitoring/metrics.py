"""Every Prometheus series, read from what was last published."""

from collections.abc import Iterator
from heapq import nlargest

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bandit_worker.learn.roster import PROBATION
from bandit_worker.limits import MAX_ARMS_IN_METRICS
from bandit_worker.messages.policy import ArmPolicy, Policy
from bandit_worker.messages.status import Tally
from bandit_worker.runtime.vitals import Vitals

_DROPPED = ("duplicate", "late", "orphan", "invalid")
_FOR_EACH_ARM = (
    (GaugeMetricFamily, "bandit_traffic_share", "traffic_share", "The arm's share of recent impressions."),
    (GaugeMetricFamily, "bandit_policy_weight", "weight", "The share that the published policy asks for."),
    (CounterMetricFamily, "bandit_impressions_total", "impressions", "Impressions accepted."),
    (CounterMetricFamily, "bandit_clicks_total", "clicks", "Clicks accepted."),
)


def exported_arms(policy: Policy) -> list[ArmPolicy]:
    """All of them, unless there are so many that names are probably being invented."""
    if len(policy.arms) <= MAX_ARMS_IN_METRICS:
        return policy.arms
    real = (arm for arm in policy.arms if arm.weight or arm.impressions >= PROBATION)
    return nlargest(MAX_ARMS_IN_METRICS, real, key=lambda arm: arm.impressions)


class WorkerCollector(Collector):
    """Only the worker that runs the learner has the counts, so a sum over workers doubles nothing."""

    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "bandit_config_refused",
            "1 while the config file is bad, and an older one stays in force.",
            self._vitals.is_config_refused,
        )
        if outlook := self._vitals.outlook:
            yield from _experiment_series(list(outlook.policies.values()))
            yield from _event_series(outlook.tally)


def _experiment_series(policies: list[Policy]) -> Iterator[Metric]:
    regret = GaugeMetricFamily(
        "bandit_estimated_regret",
        "Reward lost so far against the best live arm, by the posterior.",
        labels=["experiment"],
    )
    for policy in policies:
        regret.add_metric([policy.experiment], policy.estimated_regret)
    yield regret
    arms = [(policy.experiment, arm) for policy in policies for arm in exported_arms(policy)]
    for family_type, name, field, meaning in _FOR_EACH_ARM:
        family = family_type(name, meaning, labels=["experiment", "arm"])
        for experiment, arm in arms:
            family.add_metric([experiment, arm.arm], getattr(arm, field))
        yield family


def _event_series(tally: Tally) -> Iterator[Metric]:
    dropped = CounterMetricFamily(
        "bandit_dropped_events_total", "Records not accepted.", labels=["stream", "reason"]
    )
    for stream, counts in tally.events:
        for reason, count in counts:
            if reason in _DROPPED:
                dropped.add_metric([stream, reason], count)
    yield dropped
    yield CounterMetricFamily(
        "bandit_lost_offsets_total",
        "Input offsets deleted or skipped before they were read.",
        tally.lost_offsets,
    )
    yield CounterMetricFamily(
        "bandit_untracked_events_total",
        "Accepted events in no arm's totals, for too many arms.",
        tally.untracked_events,
    )
