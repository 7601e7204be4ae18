"""Short ways to write events and engines in tests. Times are seconds after an arbitrary start."""

from itertools import count

from bandit_worker import Config, Engine

T0 = 1_600_000_000
_ids = count()


def engine_with(top=None, **settings):
    experiment = {"policy": "thompson"} | settings
    return Engine(Config.from_table({"experiments": {"x": experiment}, **(top or {})}))


def shown(impression_id, at, arm="a", **more):
    return {"impression_id": impression_id, "arm": arm, "timestamp": round((T0 + at) * 1e6), **more}


def click(impression_id, at, **more):
    return {"impression_id": impression_id, "timestamp": round((T0 + at) * 1e6), **more}


def batch(results, at=0, span=60, reward=1, delay=1, **more):
    """Impressions and clicks for {arm: (clicks, impressions)}, spread evenly over `span`."""
    impressions, clicks = [], []
    for arm, (successes, trials) in results.items():
        for number in range(trials):
            name, time = f"batch-{next(_ids)}", at + span * number / trials
            impressions.append(shown(name, time, arm, **more))
            if (number + 1) * successes // trials > number * successes // trials:
                clicks.append(click(name, time + delay, reward=reward))
    return impressions, clicks


def pass_time(engine, to):
    """Moves every clock with clicks that have no impression, and so change no arm."""
    engine.process(clicks=[click(f"nobody-{next(_ids)}", to) for _ in range(3)])


def settled(results, **settings):
    """An engine that has seen these results, with every window closed."""
    engine = engine_with(**settings)
    engine.process(*batch(results))
    pass_time(engine, 7200)
    return engine


def by_arm(engine, field="weight"):
    return {arm.arm: getattr(arm, field) for arm in engine.policy("x").arms}


def outcomes(counts):
    return {outcome: number for outcome, number in counts if number and outcome != "read"}
