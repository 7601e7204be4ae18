"""From a policy's shares to the published weights: warm-up, the floor, pins and the holdout."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from traceback import extract_tb
from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.policies.protocol import BasePolicy, CandidateArms
from bandit_worker.columns.kernel import Floats
from bandit_worker.core.errors import PolicyError
from bandit_worker.decision.propensities import mix_uniform, with_pins

_SUM_TOLERANCE = 1e-4  # a policy may work in single precision
CONTROL_FLOOR = 0.1
"""A comparison is only as precise as its smaller side."""


class Allocation(NamedTuple):
    weights: Floats
    uniform_share: float
    scores: Floats | None


def allocate(policy: BasePolicy, arms: CandidateArms, is_warming_up: bool) -> Allocation:
    settings, free = arms.observations.settings, arms
    weights, is_free = np.zeros(len(arms)), np.ones(len(arms), np.bool_)
    if settings.pinned:
        weights = np.array([settings.pinned.get(name, 0.0) for name in arms.names])
        is_free = weights == 0
        free = replace(arms, columns=arms.columns[is_free])
    scores = _ask(policy.scores, arms, is_distribution=False)
    uniform = 1.0 if is_warming_up or settings.is_uniform else 0.0
    if len(free):
        shares = None if is_warming_up else _ask(policy.shares, free, is_distribution=True)
        shares = np.full(len(free), 1 / len(free)) if shares is None else shares
        uniform = uniform or (0.0 if scores is None else len(shares) * shares.min())
        shares = mix_uniform(shares, settings.exploration_floor, len(free))
        if settings.wants_comparisons and not settings.is_contextual and settings.control_arm in free.names:
            least = CONTROL_FLOOR / max(1 - weights.sum(), _SUM_TOLERANCE)
            even = (1 - (1 - uniform) * (1 - settings.exploration_floor)) / len(free)
            shares = _raised(shares, free.names.index(settings.control_arm), least, even)
        weights = with_pins(weights, is_free, shares)
    weights = mix_uniform(weights / weights.sum(), settings.holdout, len(arms))
    uniform = 1 - (1 - uniform) * (1 - settings.exploration_floor) * (1 - settings.holdout)
    # A pin may leave an arm less than its uniform share.
    return Allocation(weights, min(uniform, len(weights) * weights.min(), 1.0), scores)


def _raised(shares: Floats, arm: int, least: float, even: float) -> Floats:
    """With that arm's share at `least`, as far as the others have more than `even` to give."""
    spare = (shares - even).clip(0)
    spare[arm] = 0
    if (lacking := min(least - shares[arm], spare.sum())) > 0:
        shares = shares - spare * (lacking / spare.sum())
        shares[arm] += lacking
    return shares


def _ask(
    method: Callable[[CandidateArms], object], arms: CandidateArms, is_distribution: bool
) -> Floats | None:
    """The method may be a user's, so nothing that it does is taken on trust."""
    name = arms.observations.settings.policy
    try:
        if (answer := method(arms)) is None and not is_distribution:
            return None
    except (Exception, SystemExit) as error:
        frame = extract_tb(error.__traceback__)[:2][-1]
        raise PolicyError(
            f"The policy {name!r} raised {error!r} at line {frame.lineno} of {frame.filename}."
        ) from error
    with suppress(TypeError, ValueError):
        numbers = np.asarray(answer, np.float64)
        is_valid = numbers.shape == (len(arms),) and np.isfinite(numbers).all()
        if is_valid and (
            not is_distribution or (numbers.min() >= 0 and abs(numbers.sum() - 1) < _SUM_TOLERANCE)
        ):
            return numbers
    wanted = "shares that are not negative and sum to 1" if is_distribution else "finite scores"
    raise PolicyError(f"The policy {name!r} must give {len(arms)} {wanted}, but gave {answer!r:.100}.")
