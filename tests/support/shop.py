"""A checkout test with a known answer: shoppers come back, keep their arm, buy late and ask for refunds."""

import json

import numpy as np

from tests.support.traffic import DAY, HOUR, START

CHECKOUT = {
    "attribution": "unit",
    "arms": ["old", "new"],
    "goal": "purchase",
    "attribution_window": "1d",
    "watch": {"refund": {"max_lift": 0.1}},
}
PURCHASES, REFUNDS = {"old": 0.1, "new": 0.2}, {"old": 0.02, "new": 0.1}


def shoppers(count, span=4 * DAY, seed=0, delay=3 * HOUR):
    """Exposures and clicks in order of time. The share of "new" rises from 20% to 80%.

    Those who come back after their window buy three times as often, so they would bias a result.
    """
    rng, shown, clicks = np.random.default_rng(seed), [], []
    for number in range(count):
        share, first = 0.2 + 0.6 * number / count, START + span * number // count
        arm, unit = "new" if rng.random() < share else "old", {"unit_id": f"u-{number}"}
        visits = [first, *(first + rng.choice([HOUR, 30 * HOUR], rng.integers(3), replace=False)).tolist()]
        for time in visits:
            how = {"kept": True} if time > first else {"propensity": share if arm == "new" else 1 - share}
            shown.append(unit | {"arm": arm, "timestamp": time} | how)
            factor = {0: 1, HOUR: 0, 30 * HOUR: 3}[time - first]
            for metric, rates in (("purchase", PURCHASES), ("refund", REFUNDS)):
                if rng.random() < factor * rates[arm]:
                    clicks.append(unit | {"metric": metric, "timestamp": time + int(rng.integers(delay))})
    return [sorted(each, key=lambda event: event["timestamp"]) for each in (shown, clicks)]


def recording(folder, impressions, clicks, complete=True):
    for name, events in (("impressions", impressions), ("clicks", clicks)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, events)))
    (folder / "recording.json").write_text(json.dumps({"complete": complete}))
    return folder
