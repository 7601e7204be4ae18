"""Lays the weights that an operator holds over a policy whose counts and estimates go on."""

from math import fsum

from bandit_worker.core.units import to_datetime
from bandit_worker.messages.action import Action
from bandit_worker.messages.policy import WITHDRAWN, ArmPolicy, Policy
from bandit_worker.pipeline.formats.snapshot import Steering


def steered(live: Policy, steering: Steering | None) -> Policy:
    if steering is None:
        return live
    trail = {
        "actions": list(map(Action.model_validate_json, steering.actions)),
        "excluded": [(to_datetime(since), to_datetime(until)) for since, until in steering.excluded],
    }
    policy = _holding(live, Policy.model_validate_json(steering.held)) if steering.held else live
    return policy.model_copy(update=trail)


def frozen(policy: Policy) -> Policy:
    """An arm that is new to it gets only its part of the floor."""
    return policy.model_copy(update={"state": "frozen", "new_arm_share": policy.new_arm_share and 0.0})


def shipped(policy: Policy, name: str) -> Policy:
    arms = [arm.model_copy(update={"weight": float(arm.arm == name)}) for arm in policy.arms]
    fields = {"state": "shipped", "arms": arms, "uniform_share": 0.0, "holdout": 0.0, "model": None}
    return frozen(policy).model_copy(update=fields)


def _holding(live: Policy, held: Policy) -> Policy:
    """If no arm that it serves is left, the live weights are."""
    withdrawn = {arm.arm for arm in live.arms if arm.status in WITHDRAWN}
    served = {arm.arm: arm for arm in held.arms if arm.weight and arm.arm not in withdrawn}
    if not served:
        return live
    total = fsum(arm.weight for arm in served.values())
    total = 1.0 if abs(total - 1) < 1e-9 else total

    def as_held(arm: ArmPolicy) -> ArmPolicy:
        if not (then := served.get(arm.arm)):
            is_new = held.state == "frozen" and arm.status == "serving"
            return arm.model_copy(update={"weight": 0.0, "status": "new" if is_new else arm.status})
        # A slate's later places and the choice among eligible arms follow the scores and posteriors.
        ranking = {"score": then.score, "posterior": then.posterior} if held.state == "frozen" else {}
        return arm.model_copy(update={"weight": then.weight / total, "status": "serving"} | ranking)

    listed = {arm.arm for arm in live.arms}  # a rebuild may not have reached them all
    unseen = (arm for name, arm in served.items() if name not in listed)
    arms = [
        *live.arms,
        *(arm.model_copy(update={"impressions": 0, "clicks": 0, "reward": 0.0}) for arm in unseen),
    ]
    least = min(arm.weight for arm in served.values()) / total
    uniform = held.uniform_share if total == 1 else min(held.uniform_share, len(served) * least)
    return live.model_copy(
        update={
            "arms": list(map(as_held, arms)),
            "state": held.state,
            "uniform_share": uniform,
            "holdout": min(held.holdout, uniform),
            "new_arm_share": held.new_arm_share,
            "model": held.model,
        }
    )
