"""Policies with chosen results, for the code that shows them."""

from bandit_worker import Policy

_AMOUNTS = {"family": "student-t", "location": 10, "scale": 1, "degrees_of_freedom": 99}
REASON = "Its 'refund' was at least 31.0% above that of the control, 'old', and max_lift is 0.1."


def arm_with(name, weight=0.5, **fields):
    usual = {"impressions": 1000, "clicks": 200, "reward": 10_000.5, "mean": 10, "interval": (9, 11)}
    return {"arm": name, "weight": weight, "p_best": weight, "posterior": _AMOUNTS} | usual | fields


def compared(metric, arm, low, high):
    found = {"lift": (low + high) / 2, "interval": (low, high), "significant": low > 0 or high < 0}
    return {"metric": metric, "arm": arm} | found


def checkout(**fields):
    usual = {
        "experiment": "checkout",
        "attribution": "unit",
        "goal": "purchase",
        "control": "old",
        "arms": [arm_with("old"), arm_with("new")],
    }
    return Policy(version=1, published_at=0, policy="adaptive", **usual | fields)


def crowded(arms=40, metrics=20, **fields):
    """Each fourth arm is stopped. The control has the least weight of the others."""
    names, watched = ["old", *(f"arm-{n}" for n in range(1, arms))], [f"metric-{n}" for n in range(metrics)]
    totals = {"metrics": {name: {"clicks": 3, "reward": 3} for name in watched}}
    stopped = {"weight": 0, "status": "stopped", "reason": REASON}
    comparisons = [
        compared(metric, arm, *((0.2, 0.4) if n % 4 == 3 and metric == watched[0] else (-0.1, 0.15)))
        for metric in ("purchase", *watched)
        for n, arm in enumerate(names[1:], 1)
    ]
    return checkout(
        arms=[
            arm_with(name, **totals | (stopped if n % 4 == 3 else {"weight": (n + 1) / 1000}))
            for n, name in enumerate(names)
        ],
        comparisons=comparisons,
        guardrails={watched[0]: {"max_lift": 0.1}},
        **fields,
    )


def catalogue(winner="sku-1", **fields):
    """The arm with the higher mean wins only in the smaller segment."""

    def segment(when, share, *arms):
        rates = [
            {"arm": arm, "mean": mean, "interval": (mean - 1, mean + 1), "p_best": p_best}
            for arm, mean, p_best in zip(arms, (12, 8), (0.97, 0.03), strict=True)
        ]
        return {"when": when, "share": share, "rates": rates}

    usual = {
        "experiment": "carousel",
        "arms": [arm_with(winner), arm_with("sku-2", mean=11)],
        "other_arms": {"arms": 5000, "impressions": 70_000, "clicks": 900, "reward": 900},
        "segments": [
            segment(["country = de", "age < 35"], 0.7, winner, "sku-2"),
            segment(["country != de"], 0.3, "sku-2", winner),
        ],
        "effects": [["country", "age"], ["arm_features.price"]],
        "features": [{"name": "arm_features.price", "absent": 4, "unknown": 0, "unusable_share": 0}],
    }
    return Policy(version=1, published_at=0, policy="contextual", **usual | fields)
