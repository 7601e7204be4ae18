"""Textbook Thompson sampling with a Beta(1, 1) prior and no exploration floor, in three common forms."""

from typing import NamedTuple

import numpy as np

from bandit_worker.offline.simulation.visitors import Visitors
from bandit_worker.offline.simulation.world import World

_DRAWS = 64


class Textbook(NamedTuple):
    waits: bool = False
    """Whether an impression counts only once its window has closed. Otherwise it is a miss until clicked."""
    half_life_s: float = np.inf


TEXTBOOKS = {"waits": Textbook(waits=True), "at once": Textbook(), "forgets": Textbook(half_life_s=4 * 3600)}


def textbook_regret(world: World, sampler: Textbook, rng: np.random.Generator) -> float:
    """The steps of the world must be of one length."""
    visitors, step_s = Visitors(world, rng), world.times_s[1] - world.times_s[0]
    lag = int(np.ceil(world.window_s / step_s - 0.5)) if sampler.waits else 0
    keep = 0.5 ** (step_s / sampler.half_life_s)
    shown, clicked = np.zeros((2, *world.means.shape))
    trials, successes = np.zeros((2, len(world.arms)))
    for step, means in enumerate(world.means):
        live = np.flatnonzero(~np.isnan(means))
        draws = rng.beta(1 + successes[live], 1 + (trials - successes)[live].clip(0), (_DRAWS, len(live)))
        batch = visitors.visit(step, np.bincount(live[draws.argmax(axis=1)], minlength=len(means)) / _DRAWS)
        shown[step], clicks = batch.shown, batch.clicks
        if sampler.waits:
            np.add.at(clicked, (clicks["step"], clicks["arm"]), clicks["count"])
            if step >= lag:
                trials, successes = trials + shown[step - lag], successes + clicked[step - lag]
        else:
            news = np.bincount(clicks["arm"], clicks["count"] * keep ** (step - clicks["step"]), len(means))
            trials, successes = keep * trials + batch.shown, keep * successes + news
    return float((shown * world.gaps).sum())
