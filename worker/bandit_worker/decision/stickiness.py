"""Whether a unit stays on the arm that it was given."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.decision.chooser import Chooser
from bandit_worker.messages.policy import WITHDRAWN

Standing = Literal["kept", "diverted", "moved"]
"""It gets its arm, another for this request alone, or another from now on."""


class Assignment(NamedTuple):
    arm: str
    is_holdout: bool | None = None
    policy_version: int = 0
    nonce: str = ""
    """Tells apart two processes that drew the same arm at once, so that only one logs a draw."""


def standing_under(chooser: Chooser, eligible: Collection[str] | None, assigned: Assignment) -> Standing:
    policy = chooser.head
    # Another process may have read a newer policy, which added the arm or brought it back.
    is_from_newer = assigned.policy_version > policy.version
    if assigned.arm not in chooser.statuses:
        if policy.new_arm_share is not None:  # arms are discovered, so the request says which there are
            return "kept" if assigned.arm in chooser.new_arms(eligible) else "diverted"
        if not is_from_newer:
            return "moved"
    elif chooser.statuses[assigned.arm] in WITHDRAWN:
        return "diverted" if is_from_newer else "moved"
    return "kept" if eligible is None or assigned.arm in eligible else "diverted"


def standing_before_policy(
    settings: ExperimentConfig, eligible: Collection[str] | None, assigned: Assignment
) -> Standing:
    """Nobody is moved, since the application's config may be older than the worker's."""
    arm = assigned.arm
    is_served = arm in (settings.arms or eligible or ()) and arm not in settings.disabled
    return "kept" if is_served and (eligible is None or arm in eligible) else "diverted"
