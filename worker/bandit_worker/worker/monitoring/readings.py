"""What `status` and the status page tell of a policy: its leading arms, and its comparisons in words."""

from collections.abc import Callable
from heapq import nlargest
from operator import attrgetter
from typing import Literal

from bandit_worker.config.policies import policy_spec
from bandit_worker.core.limits import MAX_COMPARISONS
from bandit_worker.messages.policy import ArmPolicy, Comparison, Guardrail, OtherArms, Policy
from bandit_worker.messages.versioned import Model

Result = Literal["better", "worse", "higher", "lower", "cannot tell yet"]
Standing = Literal["broken", "kept", "cannot tell yet"]
UNKNOWN: Literal["cannot tell yet"] = "cannot tell yet"


class Reading(Model):
    """One arm against the control, on one metric."""

    metric: str
    arm: str
    lift: float | None
    interval: tuple[float, float] | None
    """None while there is too little data to bound it."""
    result: Result
    guardrail: Standing | None
    """None if the metric has none."""


def has_context(policy: Policy) -> bool:
    """Whether its arms were shown to different visitors, so that their own estimates do not rank them."""
    return policy.model is not None or policy_spec(policy.policy).is_contextual


def totals(policy: Policy) -> OtherArms:
    """Of all its arms, listed or not."""
    others = policy.other_arms or OtherArms(arms=0, impressions=0, clicks=0, reward=0)
    return OtherArms(
        arms=others.arms + len(policy.arms),
        impressions=policy.impressions,
        clicks=others.clicks + sum(arm.clicks for arm in policy.arms),
        reward=others.reward + sum(arm.reward for arm in policy.arms),
    )


def share_of(policy: Policy) -> Callable[[ArmPolicy], float]:
    """With context, no request is served by the weights, so the traffic that was observed says more."""
    return attrgetter("traffic_share" if has_context(policy) else "weight")


def leading_arms(policy: Policy, most: int) -> list[ArmPolicy]:
    """By `share_of`. The control and a few stopped arms are never left out, since other lines name them."""
    stopped = [arm.arm for arm in policy.stopped_arms[: most // 4]]
    named = {policy.control, policy.verdict and policy.verdict.leader, *stopped}
    share = share_of(policy)
    arms = nlargest(most, policy.arms, key=lambda arm: (arm.arm in named, share(arm), arm.impressions))
    return sorted(arms, key=lambda arm: (-share(arm), -arm.impressions))


def readings(policy: Policy) -> list[Reading]:
    """Of the arms that have had traffic. Broken guardrails come first, then the other significant ones."""
    found = {(each.metric, each.arm): each for each in policy.comparisons}
    pairs = list(found)
    if found or policy.attribution == "unit" or policy.watched:
        # A full list lacks pairs of which nothing can be said here, not even that they are undecided.
        is_whole = len(found) < MAX_COMPARISONS and policy.control is not None
        arms = [arm.arm for arm in policy.arms if is_whole and arm.impressions and arm.arm != policy.control]
        pairs += [(metric, arm) for metric in (policy.goal, *policy.watched) for arm in arms]
    read = [_reading(policy, *pair, found.get(pair)) for pair in dict.fromkeys(pairs)]
    return sorted(
        read,
        key=lambda each: (
            each.guardrail != "broken",
            each.result == UNKNOWN,
            each.metric != policy.goal,
            each.metric == policy.goal and -(each.lift or 0),
        ),
    )


def _reading(policy: Policy, metric: str, arm: str, comparison: Comparison | None) -> Reading:
    guardrail = policy.guardrails.get(metric)
    result: Result = UNKNOWN
    if comparison and comparison.significant:
        is_higher = comparison.interval[0] > 0
        result = "higher" if is_higher else "lower"
        if metric == policy.goal:
            result = "better" if is_higher else "worse"
        elif guardrail and (guardrail.min_lift is None) != (guardrail.max_lift is None):
            result = "better" if is_higher == (guardrail.max_lift is None) else "worse"
    return Reading(
        metric=metric,
        arm=arm,
        lift=comparison.lift if comparison else None,
        interval=comparison.interval if comparison else None,
        result=result,
        guardrail=_standing(guardrail, comparison) if guardrail else None,
    )


def _standing(guardrail: Guardrail, comparison: Comparison | None) -> Standing:
    if comparison is None:
        return UNKNOWN
    low, high = comparison.interval
    least = -float("inf") if guardrail.min_lift is None else guardrail.min_lift
    most = float("inf") if guardrail.max_lift is None else guardrail.max_lift
    if low > most or high < least:
        return "broken"
    return "kept" if least <= low and high <= most else UNKNOWN


def caveats(policy: Policy, read: list[Reading]) -> list[str]:
    """What to say after the verdict, where it could seem to contradict the comparisons.

    The verdict asks what choosing the leader would cost now, and a comparison what the whole test proves.
    """
    if policy.verdict is None:
        return []
    leader, control, is_decided = policy.verdict.leader, policy.control, policy.verdict.decided
    served = {arm.arm for arm in policy.arms if arm.weight > 0}
    results = {each.arm: each.result for each in read if each.metric == policy.goal and each.arm in served}
    winner = next((arm for arm, result in results.items() if result == "better"), None)
    found = []
    if results.get(leader) == "worse" or (leader == control and winner):
        found.append(
            f"That goes by the model's present estimates. Over the whole test, {leader} has done worse than "
            f"{winner if leader == control else control}."
        )
    elif is_decided and results.get(leader) == UNKNOWN:
        found.append(f"So little is at stake, but {leader} is not proven better than {control}.")
    elif is_decided and leader == control and UNKNOWN in results.values():
        found.append("So little is at stake, but not every other arm is proven worse.")
    elif not is_decided and results.get(leader) == "better":
        found.append(
            f"It is proven better than {control}, but the model is not yet sure that it is the best."
        )
    if is_decided and any(each.arm == leader and each.guardrail == UNKNOWN for each in read):
        found.append("It is not yet known to keep every guardrail.")
    return found
