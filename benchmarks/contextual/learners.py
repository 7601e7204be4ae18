"""Each chooses an arm for every visitor, and hears of a round's clicks at the end of that round."""

import numpy as np

from bandit_worker import Config, Engine, Selector
from bandit_worker.messages.policy import Policy
from benchmarks.contextual.worlds import World

START = 1_600_000_000
_LEARNING_RATES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_EXPLORATIONS = (
    # The winners of the Contextual Bandit Bake-off (Bietti et al., 2021), and a later one.
    "--regcb --regcbopt --mellowness 0.001 --cb_min_cost -1 --cb_max_cost 0",
    "--epsilon 0",
    "--squarecb --gamma_scale 100",
)
VW_SETTINGS = [f"{each} -l {rate}" for each in _EXPLORATIONS for rate in _LEARNING_RATES]

# On a catalogue each takes minutes, so these are the rates around the best one of the tuning world.
VW_CATALOGUE_SETTINGS = [
    *(f"{each} -l {rate}" for each in _EXPLORATIONS[::2] for rate in (0.03, 0.1, 0.3)),
    "--epsilon 0 -l 0.1",
]


def _rows(columns: dict[str, np.ndarray]) -> list[dict]:
    return [
        dict(zip(columns, row, strict=True))
        for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]


def _kinds(columns: dict[str, np.ndarray], are_listed: bool) -> dict:
    return {
        name: "number" if each.dtype == float else np.unique(each).tolist() if are_listed else "category"
        for name, each in columns.items()
    }


def run_ours(world: World, seed: int, policy: str = "contextual") -> tuple[list[int], Policy]:
    """Through `Engine` and `Selector`, with default settings. Also returns the last policy."""
    table = {
        "policy": policy,
        "features": _kinds(world.contexts, policy != "contextual"),
        "attribution_window": "10s",
    }
    table |= (
        {"arm_features": _kinds(world.products, False)}
        if world.products
        else {"arms": list(range(world.rates.shape[1]))}
    )
    engine, selector = Engine(Config.from_table({"experiments": {"x": table}})), Selector(seed=seed)
    contexts, products, chosen = _rows(world.contexts), _rows(world.products), []
    rng = np.random.default_rng(seed)
    for number, members in enumerate(world.members()):
        if number or not products:
            selector.update(engine.policy("x"))
        impressions, clicks = [], []
        for place, visitor in enumerate(members):
            time = START + (number + place / len(members) / 2) * world.round_s
            event = {"impression_id": visitor, "timestamp": time, "context": contexts[visitor]}
            if products:
                offered = world.offered[visitor].tolist()
                eligible = {str(each): products[each] for each in offered}
                arm = (
                    selector.select("x", contexts[visitor], eligible).arm
                    if number
                    else str(rng.choice(offered))
                )
                chosen.append(offered.index(int(arm)))
                event |= {"arm_features": eligible[arm], "eligible": list(eligible)}
            else:
                chosen.append(int(arm := selector.select("x", contexts[visitor]).arm))
            impressions.append(event | {"arm": arm})
            if world.clicks[visitor, chosen[-1]]:
                clicks.append({"impression_id": visitor, "timestamp": time})
        # A round may pass without a click, so some that match nothing say that the stream is alive.
        end = START + (number + 1) * world.round_s
        engine.process(
            impressions, clicks + [{"impression_id": f"{number}-{n}", "timestamp": end} for n in range(3)]
        )
    return chosen, engine.policy("x")


def _vw_features(columns: dict[str, np.ndarray]) -> list[str]:
    """Numbers are standardised."""
    texts = [
        [f"{name}:{value:.3f}" for value in ((each - each.mean()) / (each.std() or 1)).tolist()]
        if each.dtype == float
        else [f"{name}={value}" for value in each.tolist()]
        for name, each in columns.items()
    ]
    return list(map(" ".join, zip(*texts, strict=True)))


def run_vw(world: World, seed: int, settings: str) -> list[int]:
    from vowpalwabbit import Workspace

    model, rng = Workspace(f"--cb_explore_adf -q UA -b 22 --quiet {settings}"), np.random.default_rng(seed)
    contexts, chosen = _vw_features(world.contexts), []
    described = _vw_features(world.products) or [""] * world.rates.shape[1]
    actions = [f"|A id{arm} {each}" for arm, each in enumerate(described)]
    for members in world.members():
        labelled = []
        for visitor in members:
            own = (
                actions
                if world.offered is None
                else [actions[each] for each in world.offered[visitor].tolist()]
            )
            lines = [f"shared |U {contexts[visitor]}", *own]
            chances = model.predict(lines)
            arm = min(int(np.searchsorted(np.cumsum(chances), rng.random(), "right")), len(own) - 1)
            lines[1 + arm] = f"0:{-int(world.clicks[visitor, arm])}:{max(chances[arm], 1e-6)} {own[arm]}"
            chosen.append(arm)
            labelled.append(lines)
        for lines in labelled:
            model.learn(lines)
    model.finish()
    return chosen


def run_segment_samplers(world: World, seed: int) -> list[int]:
    """Beta(1, 1) Thompson sampling in each true segment, with no exploration floor."""
    rng, chosen = np.random.default_rng(seed), []
    counts = np.ones((2, world.segments.max() + 1, world.rates.shape[1]))
    for members in world.members():
        segments = world.segments[members]
        arms = rng.beta(counts[1, segments], counts[0, segments]).argmax(axis=1)
        np.add.at(counts, (world.clicks[members, arms].astype(int), segments, arms), 1)
        chosen += arms.tolist()
    return chosen
