"""Generated events with every awkward case, and the batch oracle that says what they must add up to."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
START = 1_574_553_600_000  # 2019-11-24
WILD = START + 1000 * DAY
EARLY = 2 * MINUTE
EXPERIMENTS = {
    "banner": {"attribution_window": "10m", "policy": "thompson"},
    "basket": {"attribution_window": "3m", "policy": "thompson", "reward": "poisson"},
}
WINDOWS = {"banner": 10 * MINUTE, "basket": 3 * MINUTE}
COUNTED = {"basket", "shop"}
SHOP_WINDOW = 5 * MINUTE
GOALS = {"shop": "purchase"}
CLOSERS = 256  # in old data it takes 128 rows to confirm a leap, and another leap may be pending


def oracle(impressions, clicks, window_of=lambda shown: WINDOWS.get(shown["experiment"], SHOP_WINDOW)):
    """The contract's attribution rules over whole lists. Anything that is not a dict is invalid."""
    first, arms, outcomes, seen = {}, {}, Counter(), {}
    for shown in impressions:
        if not isinstance(shown, dict):
            outcomes["impressions", "invalid"] += 1
        elif first.setdefault(str(shown["impression_id"]), shown) is not shown:
            outcomes["impressions", "duplicate"] += 1
        else:
            outcomes["impressions", "accepted"] += 1
            arms.setdefault((shown["experiment"], str(shown["arm"])), [0, 0, 0])[0] += 1
    for click in clicks:
        shown = first.get(str(click["impression_id"])) if isinstance(click, dict) else None
        if shown and click.get("metric", "click") != GOALS.get(shown["experiment"], "click"):
            outcomes["clicks", "skipped"] += 1
        elif not isinstance(click, dict) or (shown and click.get("reward", 1) < 0):
            outcomes["clicks", "invalid"] += 1
        elif not shown or not -EARLY <= click["timestamp"] - shown["timestamp"] <= window_of(shown):
            outcomes["clicks", "orphan"] += 1
        else:
            reward, sums = click.get("reward", 1), shown["experiment"] in COUNTED
            identity = (id(shown), click.get("click_id") or (click["timestamp"], reward) if sums else None)
            outcomes["clicks", "duplicate" if identity in seen else "accepted"] += 1
            totals = arms[shown["experiment"], str(shown["arm"])]
            if identity not in seen:
                totals[1:] = totals[1] + 1, totals[2] + (reward if sums else 1)
                seen[identity] = click["timestamp"], reward
            elif sums and click["timestamp"] > seen[identity][0]:
                totals[2] += reward - seen[identity][1]
                seen[identity] = click["timestamp"], reward
    return {"arms": arms, "outcomes": dict(outcomes)}


def summary(status):
    """A status document in the oracle's terms."""
    for counts in status["events"].values():
        assert 2 * counts["read"] == sum(counts.values())
    return {
        "arms": {
            (policy["experiment"], arm["arm"]): [arm["impressions"], arm["clicks"], arm["reward"]]
            for policy in status["policies"]
            for arm in policy["arms"]
            if arm["impressions"]
        },
        "outcomes": {
            (stream, outcome): count
            for stream, counts in status["events"].items()
            for outcome, count in counts.items()
            if count and outcome != "read"
        },
    }


def encode(event):
    return json.dumps(event).encode() if isinstance(event, dict) else event


@dataclass
class Send:
    at: int
    stream: str
    event: dict | bytes
    key: int
    """Picks the partition. Copies that differ share one, so that "the first one read" is defined."""


@dataclass
class Traffic:
    sends: list[Send] = field(default_factory=list)
    summary = staticmethod(summary)

    def events(self, stream):
        return [send.event for send in self.sends if send.stream == stream]

    def expected(self):
        return oracle(self.events("impressions"), self.events("clicks"))

    def dead_letters(self):
        return sum(
            count for (_, outcome), count in self.expected()["outcomes"].items() if outcome == "invalid"
        )

    def check_letters(self, letters):
        assert (
            len({(each["topic"], each["partition"], each["offset"]) for each in letters})
            == self.dead_letters()
        )

    def slices(self, span=20 * MINUTE):
        """Runs of sends that may be written in any order without one partition leaving another behind."""
        runs = {}
        for send in self.sends:
            runs.setdefault(send.at // span, []).append(send)
        return list(runs.values())

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        for stream in {"impressions", "clicks", *(each.stream for each in self.sends)}:
            (folder / f"{stream}.jsonl").write_bytes(
                b"".join(encode(each) + b"\n" for each in self.events(stream))
            )
        return folder


def closers(at, name="closer"):
    """Enough later impressions, on one partition, to close every window and end every wait."""
    event, arms = {"experiment": "banner", "timestamp": at}, ["a", "b", 3]
    return [
        Send(at, "impressions", event | {"impression_id": f"{name}-{n}", "arm": arms[n % 3]}, 0)
        for n in range(CLOSERS)
    ]


def generate(seed, count, span=3 * HOUR, start=START, wild=True, close=True, outage=None):
    """`outage` is a (from, until) in which no click is sent; those due then are sent at its end."""
    rng, sends = random.Random(seed), []

    def send(stream, event, due, key=None):
        at = due + (rng.randrange(14 * MINUTE) if rng.random() < 0.2 else 0)
        sends.append(Send(at, stream, event, rng.randrange(1 << 30) if key is None else key))
        return sends[-1]

    for number in range(count):
        experiment, time = rng.choice(list(WINDOWS)), start + rng.randrange(span)
        name, window = seed * 10**9 + number, WINDOWS[experiment]
        shown = {
            "impression_id": name,
            "experiment": experiment,
            "arm": rng.choice(["a", "b", 3]),
            "timestamp": time,
        }
        shown["context"] = {"n": number % 7, "country": ["kr", "jp"][number % 2]}
        first = send("impressions", shown, time)
        # Repeats, sometimes in a run that lasts far longer than the window.
        for repeat in range(1, 1 + rng.choice([0] * 12 + [1, 1, 9])):
            later = time + repeat * (window - 1)
            if later >= first.at and (
                repeat == 1 or sends[-1].event["timestamp"] == later - window + 1 > time
            ):
                copy = shown | {"impression_id": str(name), "arm": "typo", "timestamp": later}
                sends.append(Send(later + 1, "impressions", copy, first.key))
        if rng.random() < 0.05:
            send("impressions", dict(shown), time, first.key)
        for _ in range(rng.choice([0, 0, 1, 1, 3])):
            delay = rng.choice([-EARLY - 1, -EARLY, 0, window, window + 1, *[rng.randrange(window)] * 4])
            click = {"impression_id": rng.choice([name, str(name)]), "timestamp": time + delay}
            if experiment in COUNTED:
                click |= rng.choice([{}, {"reward": 2}, {"reward": 0}, {"click_id": "again"}])
            if rng.random() < 0.02 and 0 <= delay <= window:
                click["reward"] = -1
            for _ in range(rng.choice([1, 1, 1, 2])):
                send("clicks", dict(click), click["timestamp"])
        if rng.random() < 0.05:
            send("clicks", {"impression_id": f"nobody-{name}", "timestamp": time}, time)
        if rng.random() < 0.03:
            send(
                rng.choice(["impressions", "clicks"]),
                rng.choice([b"{not json", b"[1]", b'{"arm":"a"}']),
                time,
            )
    if wild:
        middle = start + span // 5
        shown = {
            "impression_id": f"wild-{seed}",
            "experiment": "banner",
            "arm": "b",
            "timestamp": WILD,
            "context": {"n": 5},
        }
        send("impressions", shown, middle)
        send("impressions", dict(shown), middle + span // 2)
        send(
            "clicks",
            {"impression_id": shown["impression_id"], "timestamp": WILD + 1},
            start + rng.randrange(span),
        )
        send("clicks", {"impression_id": seed * 10**9, "timestamp": WILD}, sends[0].at + MINUTE)
    sends.sort(key=lambda each: each.at)
    for each in sends if outage else ():
        if each.stream == "clicks" and outage[0] <= each.at < outage[1]:
            each.at = outage[1]
    sends.sort(key=lambda each: each.at)
    return Traffic(sends + (closers(WILD + DAY) if close else []))
