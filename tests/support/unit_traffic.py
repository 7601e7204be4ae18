"""Users in several tests at once, and the batch oracle for attribution by unit."""

import random
from collections import Counter, defaultdict
from operator import itemgetter

from tests.support.traffic import DAY, EARLY, HOUR, MINUTE, START, Send, Traffic, closers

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
}
WINDOWS = {"banner": 10 * MINUTE, "checkout": 2 * HOUR, "session": 7 * MINUTE, "signup": 30 * MINUTE}
_PRECEDENCE = ["accepted", "duplicate", "orphan", "skipped"]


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


def unit_oracle(impressions, clicks):
    """As `oracle`, with each arm's `crossovers`, and the `watched` sums by experiment, arm and metric."""
    outcomes, crossovers, arms, watched, amounts = Counter(), Counter(), {}, Counter(), {}
    by_id, by_unit = _open_windows(impressions, outcomes, crossovers)
    windows = (each for tests in by_unit.values() for opened in tests.values() for each in opened)
    for shown in (*by_id.values(), *windows):
        arms.setdefault((shown["experiment"], str(shown["arm"])), [0, 0, 0])[0] += 1
    for click in sorted(clicks, key=itemgetter("timestamp")):
        metric, time = click.get("metric", "click"), click["timestamp"]
        hosts = [by_id[click["impression_id"]]] if click.get("impression_id") in by_id else []
        for name, opened in by_unit[str(click.get("unit_id"))].items():
            hosts += [each for each in opened if time <= each["timestamp"] + WINDOWS[name]][:1]
        found = ["orphan" if any(metric in _kinds(name) for name in WINDOWS) else "skipped"]
        for shown in hosts:
            name, arm = shown["experiment"], str(shown["arm"])
            if metric not in _kinds(name) or not -EARLY <= time - shown["timestamp"] <= WINDOWS[name]:
                continue
            is_amount = _kinds(name)[metric] == "gaussian"
            key = (id(shown), metric, is_amount and (click.get("click_id") or (time, click["reward"])))
            found.append("duplicate" if key in amounts else "accepted")
            amount = click["reward"] if is_amount else 1
            if metric == next(iter(_kinds(name))):
                arms[name, arm][1] += key not in amounts
                arms[name, arm][2] += amount - amounts.get(key, 0)
            else:
                watched[name, arm, metric] += amount - amounts.get(key, 0)
            amounts[key] = amount
        outcomes["clicks", min(found, key=_PRECEDENCE.index)] += 1
    return {"arms": arms, "outcomes": dict(outcomes), "crossovers": +crossovers, "watched": dict(watched)}


def in_any_order(summary):
    """An order and its correction in overlapping windows are both new or not, by which is read first."""
    outcomes = dict(summary["outcomes"])
    credited = sum(outcomes.pop(("clicks", each), 0) for each in ("accepted", "duplicate"))
    return {"arms": summary["arms"], "outcomes": outcomes | {("clicks", "credited"): credited}}


def generate_units(seed, units, span=5 * HOUR):
    """A fifth of the events are up to 14 minutes late, and each goes to any partition."""
    rng, sends = random.Random(seed), []
    times = iter(rng.sample(range(EARLY), 40 * units))  # so that no two exposures are at the same time

    def send(stream, time, **event):
        at = time + (rng.randrange(14 * MINUTE) if rng.random() < 0.2 else 0)
        sends.append(Send(at, stream, event | {"timestamp": time}, rng.randrange(1 << 30)))

    for unit in range(seed * 10**6, seed * 10**6 + units):
        start, arm, exposed, shown = START + rng.randrange(span) // EARLY * EARLY, rng.choice("ab"), [], None
        for number in range(rng.choice([1, 2, 6, 12])):
            time = start + rng.choice([0, 0, 1, 2, 4, 5, 15, 16, 61]) * EARLY + next(times)
            name, fields = rng.choice(list(WINDOWS)), {"unit_id": rng.choice([unit, str(unit)])}
            if name == "banner" or rng.random() < 0.5:
                fields["impression_id"] = f"{unit}-{number}"
                shown = fields["impression_id"] if name == "banner" else shown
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
            for _ in range(rng.choice([1, 1, 1, 2])):
                send("clicks", time, **click)
            if "click_id" in click and rng.random() < 0.4:
                send("clicks", time + rng.randrange(1, 5 * MINUTE), **click | {"reward": 12})
    sends.sort(key=lambda each: each.at)
    return Traffic(sends + closers(START + DAY))
