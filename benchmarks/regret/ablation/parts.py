"""The parts, and the scenarios in which each could matter. Patching them keeps switches out of the source."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from bandit_worker.bandits.models import adaptive as model
from bandit_worker.bandits.models.adaptive import (
    candidates,
    change_detection,
    counts,
    filtering,
    prior,
    smoothing,
    timing,
    trajectories,
    two_way,
)
from bandit_worker.bandits.policies import adaptive as policy
from bandit_worker.columns.kernel import inlined

GROUPS = {
    "steady": ["steady", "three-pages", "close-pair", "trio", "very-rare", "trickle", "needle", "far-apart"],
    "many": ["needle", "gallery", "far-apart", "catalogue"],
    "delay": ["slow-clicks", "slow-orders", "short-burst", "high-rates"],
    "level": ["daily", "sale", "slump", "outage", "flash-sales", "small-shop", "weekends", "headlines"],
    "smooth": ["daily", "fatigue"],
    "change": ["switch", "fatigue", "sleeper", "riser", "wander", "sold-out", "week", "word-of-mouth"],
}


class Part(NamedTuple):
    group: str
    owner: object
    """A module, whose constant `old` becomes `new`; or a function, in whose source it does."""
    old: str
    new: object

    @property
    def steers(self) -> bool:
        """Whether it can affect the weights. If not, it needs no closed loop of its own."""
        return inspect.getmodule(self.owner) not in (smoothing, trajectories, two_way)

    @contextmanager
    def off(self) -> Iterator[None]:
        is_constant = inspect.ismodule(self.owner)
        owner, name, value = self[1:] if is_constant else _edited(*self[1:])
        original = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, original)


@cache
def _edited(function, old: str, new: str) -> tuple[object, str, object]:
    """The attribute to set, and its value, for the function to run with that change."""
    source, module, names = inspect.getsource(function), inspect.getmodule(function), {}
    if source.count(old) != 1:
        raise ValueError(f"{function.__name__} must hold {old!r} once. Bring parts.py up to date with it.")
    exec(source.replace(old, new).removeprefix("@kernel"), vars(module), names)
    if hasattr(function, "py_func"):
        return module, function.__name__, inlined(names[function.__name__])
    return function, "__code__", names[function.__name__].__code__


def _without_model(dynamics: filtering.Dynamics) -> Part:
    others = {each: weight for each, weight in candidates._PRIOR_WEIGHTS.items() if each != dynamics}
    return Part("change" if dynamics.changes_arms else "level", candidates, "_PRIOR_WEIGHTS", others)


_FIXED_PRIOR = "shapes, prior_means = np.array(priors.fixed_level[:2])[..., None]; exposure = inputs"
PARTS = {
    **{f"model-{at}": _without_model(each) for at, each in enumerate(candidates._PRIOR_WEIGHTS) if at},
    "open-window-variance": Part("delay", counts.as_counts, "(1 - arrived[:, None])", "0"),
    "clicks-before-change": Part("steady", counts, "_CLICKS_BEFORE_CHANGE", 1e-6),
    "timing-offsets": Part("level", counts.as_counts, " * np.exp(offsets)", ""),
    "timing-errors": Part("level", timing, "_TIMING_ERROR", 0),
    "delay-curve-error": Part("delay", candidates, "_DELAY_CURVE_ERROR", 0),
    "learned-variation": Part("many", prior._hyperposterior, "log_likelihoods.sum(axis=1)", "0"),
    "laplace-term": Part("steady", prior._hyperposterior, "0.5 * np.log1p(information)", "0"),
    "few-arms-variance": Part("steady", prior.learn_priors, "(1 + 1 / len(totals))", "1"),
    "extra-jump-variation": Part("change", prior, "_EXTRA_JUMP_VARIATION", 0),
    "first-level": Part("level", prior.learn_priors, "float(levels[0])", "1"),
    "occam-factor": Part("level", filtering._filter, "0.5 * math.log1p", "0 * math.log1p"),
    "common-factor": Part("level", candidates._average, "- factor * means", "- means"),
    "prior-mean-variance": Part("steady", candidates._average, "shrinkage**2", "0"),
    "no-trends-in-weights": Part("smooth", model.fit, ".without_trends()", ""),
    "pending-in-width": Part("delay", model._exploration, " + data.pending", ""),
    "optimism": Part("steady", policy, "_OPTIMISM", 0),
    "optimism-for-arms": Part("many", policy, "_OPTIMISM_FOR_ARMS", 0),
    "narrowing": Part("steady", policy, "_NARROWING", 1),
    "hazard": Part("change", change_detection, "_HAZARD", 0),
    "hazard-by-arms": Part("many", change_detection, "_ARMS_AT_HALF_HAZARD", 1e9),
    "hazard-per-jump": Part("change", change_detection, "_HAZARD_PER_JUMP", 0),
    "value-by-size": Part("steady", change_detection, "_COUNTS_AT_HALF_VALUE", 1e-9),
    "value-by-level": Part("level", change_detection, "_LEVEL_POWER", 0),
    "value-by-room": Part("steady", change_detection.forced_exploration, "max(1 - best, 0)", "1"),
    "lead": Part("steady", change_detection, "_LEAD_IN_DEVIATIONS", 0),
    "steepness": Part("change", change_detection, "_STEEPNESS", 1),
    "pending-in-test": Part("delay", change_detection._shiryaev_roberts, " + pending", ""),
    "strata": Part("change", trajectories.draw_from, "round(share *", "round(of_constant *"),
    "drawn-slopes": Part("change", smoothing._slopes, "slopes + gains", "slopes  # + gains"),
    "drawn-prior": Part("many", two_way.draw_constant_arms, "exposure = inputs", _FIXED_PRIOR),
    "drawn-levels": Part("level", two_way._draw_levels, "+ errors", "+ 0 * errors"),
}
