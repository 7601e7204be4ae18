"""Stops an arm whose interval on a watched metric lies wholly beyond a guardrail."""

from collections.abc import Iterator

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.pipeline.formats.snapshot import Stop


def breaches(settings: ExperimentConfig, metric: str, lifts: Floats) -> Iterator[tuple[int, Stop]]:
    """From [arm, (lift, low, high)], the arms that break one of the metric's guardrails."""
    watched, (_, low, high) = settings.watch[metric], lifts.T
    for key, bound, sign, end in (
        ("max_lift", watched.max_lift, 1, low),
        ("min_lift", watched.min_lift, -1, high),
    ):
        if bound is None:
            continue
        for arm in np.flatnonzero(sign * end > sign * bound).tolist():
            reason = (
                f"Its {metric!r} was at least {abs(end[arm]):.1%} {'above' if sign > 0 else 'below'} that of "
                f"the control, {settings.control_arm!r}, and {key} is {bound:g}."
            )
            yield arm, Stop(metric, key, bound, reason)


def still_holding(stops: dict[str, Stop], settings: ExperimentConfig) -> dict[str, Stop]:
    """A stop is lifted when its guardrail is dropped or loosened, or its arm is made the control."""

    def holds(stop: Stop) -> bool:
        bound = getattr(settings.watch.get(stop.metric), stop.key, None)
        return bound is not None and abs(bound) <= abs(stop.bound)

    return {arm: stop for arm, stop in stops.items() if arm != settings.control_arm and holds(stop)}
