"""The weights that an experiment had, at times that are further apart with age."""

import msgspec

from bandit_worker.columns.hashing import hash_text
from bandit_worker.core.units import MINUTE, SECOND, from_datetime
from bandit_worker.messages.policy import ArmPolicy, Policy
from bandit_worker.pipeline.formats.snapshot import PastWeights

_MOST_KEPT, _MOST_BYTES, _LEAST_APART = 32, 4 << 20, 10 * SECOND


class _Weights(msgspec.Struct, array_like=True):
    uniform_share: float
    holdout: float
    model: str | None
    by_arm: dict[int, float]
    """By the hash of its name, which may be a whole headline."""
    rankings: dict[int, str]
    """Each arm's score and posterior as JSON, if they order a slate."""


def remember(past: list[PastWeights], policy: Policy, now: int) -> None:
    if past and 0 <= now - past[-1].time < _LEAST_APART:
        return
    served = {hash_text(arm.arm): arm for arm in policy.arms if arm.weight}
    ranked = served.items() if policy.visibility else ()
    weights = _Weights(
        *(policy.uniform_share, policy.holdout, policy.model.model_dump_json() if policy.model else None),
        by_arm={key: arm.weight for key, arm in served.items()},
        rankings={key: arm.model_dump_json(include={"score", "posterior"}) for key, arm in ranked},
    )
    past[:] = (each for each in past if each.time < now)  # the clock may have stood on misdated rows
    past.append(PastWeights(now, from_datetime(policy.published_at), msgspec.msgpack.encode(weights)))
    while len(past) > max(min(_MOST_KEPT, _MOST_BYTES // len(past[-1].encoded)), 3):
        gaps = [
            (newer.time - older.time) / (now - newer.time + MINUTE)
            for older, newer in zip(past, past[2:], strict=False)
        ]
        del past[1 + gaps.index(min(gaps))]


def recall(past: list[PastWeights], time: int, policy: Policy) -> tuple[int, Policy] | None:
    """The last time up to `time` that is remembered, and the policy with its weights of then.

    That is event time. But for old events, a time that lies among the publications is one of those.
    """
    is_wall_clock = bool(past) and past[-1].time < past[0].published_at <= time
    times = (each.published_at if is_wall_clock else each.time for each in past)
    if not (earlier := [(at, each) for at, each in zip(times, past, strict=True) if at <= time]):
        return None
    time, weights = earlier[-1][0], msgspec.msgpack.decode(earlier[-1][1].encoded, type=_Weights)

    def as_then(arm: ArmPolicy) -> object:
        key = hash_text(arm.arm)
        ranking = msgspec.json.decode(weights.rankings.get(key, "{}"))
        return arm.model_dump() | ranking | {"weight": weights.by_arm.get(key, 0.0)}

    fields = {
        "arms": list(map(as_then, policy.arms)),
        "uniform_share": weights.uniform_share,
        "holdout": weights.holdout,
        "model": weights.model and msgspec.json.decode(weights.model),
    }
    return time, Policy.model_validate(policy.model_dump() | fields)
