"""Which arms get series of their own."""

from collections.abc import Collection, Mapping
from datetime import datetime
from heapq import nlargest

from bandit_worker.core.limits import (
    MAX_ARMS_IN_ALL_METRICS,
    MAX_ARMS_IN_METRICS,
    MAX_EXPERIMENTS_IN_METRICS,
    MAX_PAIRS_IN_ALL_METRICS,
)
from bandit_worker.core.units import EPOCH
from bandit_worker.messages.policy import ArmPolicy, Policy
from bandit_worker.pipeline.learn.lifecycle import MIN_IMPRESSIONS_TO_SERVE


def _room_for_each(sizes: list[int], room: int) -> int:
    """The most that an experiment may export. Small experiments leave their room to large ones."""
    for done, size in enumerate(sorted(sizes)):
        if (share := room // (len(sizes) - done)) < size:
            return min(share, MAX_ARMS_IN_METRICS)
        room -= size
    return MAX_ARMS_IN_METRICS


def exported_experiments(policies: Mapping[str, Policy]) -> dict[str, Policy]:
    """The config's own. Of templates', those that may need an operator, and then the newest with traffic."""

    def rank(policy: Policy) -> tuple[bool, bool, datetime]:
        needs_operator = bool(policy.state == "frozen" or policy.jump or policy.stopped_arms)
        return needs_operator, policy.impressions >= MIN_IMPRESSIONS_TO_SERVE, policy.started_at or EPOCH

    named = [each for each in policies.values() if not each.template_name]
    started = [each for each in policies.values() if each.template_name]
    return {each.experiment: each for each in named + nlargest(MAX_EXPERIMENTS_IN_METRICS, started, rank)}


def arms_for_each(policies: Collection[Policy]) -> int:
    return _room_for_each([len(policy.arms) for policy in policies], MAX_ARMS_IN_ALL_METRICS)


def compared_arms(policies: Collection[Policy]) -> dict[str, list[ArmPolicy]]:
    """For each experiment, the arms whose comparisons and watched totals get series."""
    measured = [(each, 1 + len(each.watched)) for each in policies if each.comparisons or each.watched]
    pairs = _room_for_each([len(each.arms) * metrics for each, metrics in measured], MAX_PAIRS_IN_ALL_METRICS)
    return {each.experiment: exported_arms(each, pairs // metrics) for each, metrics in measured}


def exported_arms(policy: Policy, most: int = MAX_ARMS_IN_METRICS) -> list[ArmPolicy]:
    """All of them if there is room. Otherwise the most shown, which changes slowly, so series last."""
    if len(policy.arms) <= most:
        return policy.arms
    real = (arm for arm in policy.arms if arm.weight or arm.impressions >= MIN_IMPRESSIONS_TO_SERVE)
    return nlargest(most, real, key=lambda arm: arm.impressions)
