"""Users in several tests at once, and the batch oracle for attribution by unit."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import itemgetter

import zstandard

from bandit_worker.worker import snapshots
from tests.support.traffic import DAY, EARLY, HOUR, MINUTE, START, Send, Traffic, closers, summary

UNIT_EXPERIMENTS = {
    "banner": {"policy": "thompson", "watch": {"purchase": {"reward": "gaussian"}}},
    "checkout": {
        "attribution": "unit",
        "goal": "purchase",
        "reward": "gaussian",
        "attribution_window": "2h",
        "policy": "thompson",
        "watch": {"complaint": {"reward": "bernoulli"}},
    },
    "session": {
        "attribution": "unit",
        "goal": "purchase",
        "reward": "gaussian",
        "attribution_window": "7m",
        "policy": "thompson",
    },
    "signup": {"attribution": "unit", "goal": "signup", "attribution_window": "30m", "policy": "thompson"},
    "layout": {
        "attribution": "unit",
        "goal": "signup",
        "attribution_window": "5h",
        "arms": ["a", "b", "c"],
        "policy": "lin-ucb",
        "ridge": 1,
        "raw_features": True,
        "features": {"n": "number"},
    },
}
FIRST_UNIT = 7_654_000_000_000
WINDOWS = {
    "banner": 10 * MINUTE,
    "checkout": 2 * HOUR,
    "session": 7 * MINUTE,
    "signup": 30 * MINUTE,
    "layout": 5 * HOUR,
}
_FAULTS = [{"metric": "purchase"}, {"metric": "signup", "reward": -1}]
_PRECEDENCE = ["accepted", "duplicate", "invalid", "orphan", "skipped"]


def _kinds(experiment):
    settings = UNIT_EXPERIMENTS[experiment]
    watched = {name: each["reward"] for name, each in settings.get("watch", {}).items()}
    return {settings.get("goal", "click"): settings.get("reward", "bernoulli")} | watched


def _open_windows(impressions, outcomes, crossovers):
    """By impression id or by unit, the impressions that were accepted."""
    by_id, by_unit = {}, defaultdict(lambda: defaultdict(list))
    for shown in sorted(impressions, key=itemgetter("timestamp")):
        name = shown["experiment"]
        if name == "banner":
            first = by_id.setdefault(shown["impression_id"], shown)
        else:
            opened = by_unit[str(shown["unit_id"])][name]
            if not opened or shown["timestamp"] > opened[-1]["timestamp"] + WINDOWS[name]:
                opened.append(shown)
            first = opened[-1]
            crossovers[name, str(first["arm"])] += first["arm"] != shown["arm"]
        outcomes["impressions", "accepted" if first is shown else "duplicate"] += 1
    return by_id, by_unit


def unit_oracle(impressions, clicks, in_any_order=True):
    """In the terms of `unit_summary`; and the invalid clicks."""
    outcomes, crossovers, arms, watched, amounts = Counter(), Counter(), {}, Counter(), {}
    by_id, by_unit = _open_windows(impressions, outcomes, crossovers)
    windows = (each for tests in by_unit.values() for opened in tests.values() for each in opened)
    credits, invalid = [], []
    for shown in (*by_id.values(), *windows):
        arms.setdefault((shown["experiment"], str(shown["arm"])), [0, 0, 0])[0] += 1
    for click in sorted(clicks, key=itemgetter("timestamp")):
        metric, time = click.get("metric", "click"), click["timestamp"]
        hosts = [by_id[click["impression_id"]]] if click.get("impression_id") in by_id else []
        for name, opened in by_unit[str(click.get("unit_id"))].items():
            hosts += [each for each in opened if time <= each["timestamp"] + WINDOWS[name]][:1]
        found, keys = ["orphan" if any(metric in _kinds(name) for name in WINDOWS) else "skipped"], set()
        for shown in hosts:
            name, arm = shown["experiment"], str(shown["arm"])
            if metric not in _kinds(name) or not -EARLY <= time - shown["timestamp"] <= WINDOWS[name]:
                continue
            is_amount = _kinds(name)[metric] == "gaussian"
            if "reward" not in click if is_amount else click.get("reward", 1) < 0:
                found.append("invalid")
                continue
            key = (name, id(shown), metric, is_amount and (click.get("click_id") or (time, click["reward"])))
            found.append("duplicate" if key in amounts else "accepted")
            amount = click["reward"] if is_amount else 1
            if metric == next(iter(_kinds(name))):
                arms[name, arm][1] += key not in amounts
                arms[name, arm][2] += amount - amounts.get(key, 0)
            else:
                watched[name, arm, metric, "clicks"] += key not in amounts
                watched[name, arm, metric, "reward"] += amount - amounts.get(key, 0)
            amounts[key] = amount
            keys.add(key)
        outcomes["clicks", outcome := min(found, key=_PRECEDENCE.index)] += 1
        credits += [frozenset(keys)] * bool(keys)
        invalid += [click] * (outcome == "invalid")
    if in_any_order:
        least, most = _accepted_in_any_order(credits)
        outcomes["clicks", "accepted"] = _Between(least, most)
        outcomes["clicks", "duplicate"] = _Between(len(credits) - most, len(credits) - least)
    expected = {"arms": arms, "outcomes": dict(outcomes), "read": len(impressions) + len(clicks)}
    return expected | {"crossovers": _not_zero(crossovers), "watched": _not_zero(watched)}, invalid


@dataclass(eq=False)
class _Between:
    least: int
    most: int

    def __eq__(self, count):
        return self.least <= count <= self.most


def _accepted_in_any_order(credits):
    """At least and at most. One of each set of copies is, unless their windows or their shards differ."""
    groups = {}
    for keys in credits:
        joined = {id(groups[key]): groups[key] for key in keys if key in groups}
        copies = [keys, *(each for group in joined.values() for each in group)]
        groups |= dict.fromkeys(frozenset().union(*copies), copies)
    distinct = {id(copies): copies for copies in groups.values()}.values()
    return len(distinct), sum(
        min(len(copies), len(set(copies)) * len({key[0] == "banner" for keys in copies for key in keys}))
        for copies in distinct
    )


def _not_zero(sums):
    return {key: each for key, each in sums.items() if each}


def unit_summary(status):
    arms = [((each["experiment"], arm["arm"]), arm) for each in status["policies"] for arm in each["arms"]]
    watched = {
        (*key, metric, name): sums[name]
        for key, arm in arms
        for metric, sums in (arm.get("metrics") or {}).items()
        for name in ("clicks", "reward")
    }
    return summary(status) | {
        "read": sum(each["read"] for each in status["events"].values()),
        "crossovers": _not_zero({key: arm.get("crossovers") for key, arm in arms}),
        "watched": _not_zero(watched),
    }


class UnitTraffic(Traffic):
    summary = staticmethod(unit_summary)

    def expected(self, in_any_order=True):
        return unit_oracle(self.events("impressions"), self.events("clicks"), in_any_order)[0]

    def check_letters(self, letters):
        """A click that was invalid only until its window moved has one too."""
        found = [json.loads(each["value"]["data"]) for each in letters]
        refusable = [each for each in self.events("clicks") if "is_faulty" in each]
        assert all(each in refusable for each in found)
        assert all(
            each in found for each in unit_oracle(self.events("impressions"), self.events("clicks"))[1]
        )


def stored_bytes(kafka, read):
    """All that the internal topics hold, decompressed. `read` gives a topic's records."""
    pieces = defaultdict(dict)
    for piece in (snapshots._PIECE.decode(each.value) for each in read(kafka.snapshots_topic)):
        pieces[piece.snapshot_id, piece.count][piece.index] = piece.data
    whole = [
        b"".join(map(data.get, range(count))) for (_, count), data in pieces.items() if len(data) == count
    ]
    topics = (*kafka.internal_topics, kafka.policies_topic)
    plain = [(each.key or b"") + (each.value or b"") for topic in topics for each in read(topic)]
    assert whole
    return b"".join([*map(zstandard.decompress, whole), *plain])


def has_a_raw_unit(data):
    return str(FIRST_UNIT).encode()[:5] + b"00" in data


def generate_units(seed, units, span=5 * HOUR, close=True):
    """A fifth of the events are up to 14 minutes late, and each goes to any partition."""
    rng, sends, first = random.Random(seed), [], FIRST_UNIT + seed % 100 * 10_000
    times = iter(rng.sample(range(EARLY), 40 * units))  # so that no two exposures are at the same time

    def send(stream, time, **event):
        at = time + (rng.randrange(14 * MINUTE) if rng.random() < 0.2 else 0)
        sends.append(Send(at, stream, event | {"timestamp": time}, rng.randrange(1 << 30)))

    for unit in range(first, first + units):
        start, arm, exposed, shown = START + rng.randrange(span) // EARLY * EARLY, rng.choice("ab"), [], None
        for number in range(rng.choice([1, 2, 6, 12])):
            time = start + rng.choice([0, 0, 1, 2, 4, 5, 15, 16, 61]) * EARLY + next(times)
            name, fields = rng.choice(list(WINDOWS)), {"unit_id": rng.choice([unit, str(unit)])}
            if name == "banner" or rng.random() < 0.5:
                fields["impression_id"] = f"{unit}-{number}"
                shown = fields["impression_id"] if name == "banner" else shown
            fields |= {"context": {"n": rng.randrange(7)}} if name == "layout" else {}
            send("impressions", time, experiment=name, arm=arm if rng.random() < 0.8 else "c", **fields)
            exposed.append((time, WINDOWS[name]))
        for number in range(rng.choice([0, 1, 3, 8])):
            time, window = rng.choice(exposed)
            time += rng.choice([-EARLY - 1, -EARLY, 0, window, window + 1, *[rng.randrange(window)] * 4])
            metric = rng.choice(["purchase"] * 4 + ["signup", "complaint", "scroll"])
            click = {"unit_id": unit, "metric": metric}
            if metric == "purchase":
                click |= {"reward": rng.choice([-20, 0, 5, 30, 70])}
                click |= rng.choice([{}, {"click_id": f"order-{number}"}])
                click |= {"impression_id": shown} if shown and rng.random() < 0.5 else {}
            if rng.random() < 0.05:
                click = {"unit_id": unit, "is_faulty": True} | rng.choice(_FAULTS)
            for _ in range(rng.choice([1, 1, 1, 2])):
                send("clicks", time, **click)
            if "click_id" in click and rng.random() < 0.4:
                send("clicks", time + rng.randrange(1, 5 * MINUTE), **click | {"reward": 12})
    sends.sort(key=lambda each: each.at)
    return UnitTraffic(sends + closers(START + DAY) * close)
