"""The learner's clocks, from those that the shards report."""

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.formats.evidence import Evidence
from bandit_worker.pipeline.formats.snapshot import Snapshot


class EventClocks:
    """Works on a snapshot in place. What `note` is told takes effect at the next `advance`."""

    def __init__(self, state: Snapshot) -> None:
        self._state, self._by_metric = state, dict[str, int]()
        self._watermark = NEVER
        self._follow_metrics()

    @property
    def now(self) -> int:
        return self._state.max_event_time

    @property
    def reached(self) -> int:
        """The time up to which all input has been read. It falls back if an idle partition has a backlog."""
        return int(self._state.shards["reached_time"].min())

    def of(self, metric: str) -> int:
        """The time up to which that metric's clicks have arrived."""
        return self._by_metric.get(metric, self._state.click_clock)

    def closed(self, metric: str) -> int:
        """A window that ended earlier is final. `of` alone passes a partition that nobody is reading."""
        return min(self.of(metric), self._watermark)

    def note(self, evidence: Evidence) -> None:
        shards, at, by_metric = self._state.shards, evidence.shard, self._state.metric_clocks
        for metric in evidence.metric_clocks.keys() - by_metric.keys():
            by_metric[metric] = shards["click_clock"].copy()
        reported = (
            (shards["click_clock"], evidence.click_clock),
            (shards["max_event_time"], evidence.max_event_time),
            *(
                (times, evidence.metric_clocks.get(name, evidence.click_clock))
                for name, times in by_metric.items()
            ),
        )
        for times, time in reported:
            # A clock that misdated rows took ahead comes back. One that is only reading old rows does not.
            if time > times[at] or (evidence.is_input_complete and time > NEVER):
                times[at] = time
        shards["reached_time"][at] = evidence.reached_time
        shards["watermark"][at] = evidence.watermark

    def advance(self) -> tuple[int, int] | None:
        """If any clock moved, returns the earlier times of the slowest click clock and of `now`."""
        state, before = self._state, (self._state.click_clock, self.now, self._by_metric)
        state.click_clock = int(state.shards["click_clock"].min())
        state.max_event_time = int(state.shards["max_event_time"].max())
        self._watermark = int(state.shards["watermark"].min())
        self._follow_metrics()
        if before == (state.click_clock, self.now, self._by_metric):
            return None
        return min(before[0], state.click_clock), min(before[1], self.now)

    def for_new_shards(self, shards: int) -> dict[str, Ints]:
        return {metric: np.full(shards, time) for metric, time in self._by_metric.items()}

    def _follow_metrics(self) -> None:
        self._by_metric = {metric: int(times.min()) for metric, times in self._state.metric_clocks.items()}
