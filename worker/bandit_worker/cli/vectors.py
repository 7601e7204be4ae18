"""What `Selector` makes of some units and policies, for a port to another language to be checked against."""

from itertools import product
from typing import Any

from bandit_worker.client.selector import Selector
from bandit_worker.decision.units import uniform_draws, unit_digest, unit_hash
from bandit_worker.messages.events import ID_PART_SEPARATOR
from bandit_worker.messages.policy import Policy

# The long ones fill one block of BLAKE2b exactly, and more than two.
_UNITS = ("user-17", "7", "zoë@example.com", "用户🙂", f"uk{ID_PART_SEPARATOR}7", "u" * 119, "u" * 300)
_POLICIES = (
    ({"old": 0.5, "new": 0.5}, 0.0, 0.0),
    ({"a": 0.55, "off": 0.0, "b": 0.3, "c": 0.15}, 0.3, 0.15),
    ({"c": 1 / 3, "b": 1 / 3, "a": 1 / 3}, 1.0, 0.0),
)
_EXPERIMENT = "checkout"
_UNUSED = {"impressions": 0, "clicks": 0, "reward": 0, "mean": 0, "interval": (0, 1), "p_best": 0}


def vectors() -> dict[str, Any]:
    return {
        "description": "docs/serving.md states the algorithms. Propensities are rounded to 12 places.",
        "units": [_hashes(unit, None) for unit in _UNITS] + [_hashes(_UNITS[0], "old")],
        "draws": [_draws(*each) for each in _POLICIES],
    }


def _hashes(unit: str, former_arm: str | None) -> dict[str, Any]:
    u, v = uniform_draws(hashed := unit_hash(_EXPERIMENT, unit, former_arm))
    given = {"experiment": _EXPERIMENT, "unit": unit, "former_arm": former_arm}
    return given | {"digest": unit_digest(unit), "hash": hashed.hex(), "u": u, "v": v}


def _draws(weights: dict[str, float], uniform_share: float, holdout: float) -> dict[str, Any]:
    arms = [{"arm": arm, "weight": weight} for arm, weight in weights.items()]
    policy = {"experiment": _EXPERIMENT, "uniform_share": uniform_share, "holdout": holdout, "arms": arms}
    whole = [each | _UNUSED | {"posterior": {"family": "beta", "alpha": 1, "beta": 1}} for each in arms]
    fields = policy | {"arms": whole, "version": 1, "published_at": 0, "policy": "adaptive"}
    selector = Selector([Policy.model_validate(fields)])
    cases = []
    for eligible, number in product([None, ["c", "off", "b"]] if "c" in weights else [None], range(20)):
        shown = selector.select(_EXPERIMENT, eligible=eligible, unit=(unit := f"user-{number}"))
        drawn = {"arm": shown.arm, "propensity": round(shown.propensity or 0, 12), "holdout": shown.holdout}
        cases.append({"unit": unit, "eligible": eligible} | drawn)
    return {"policy": policy, "cases": cases}
