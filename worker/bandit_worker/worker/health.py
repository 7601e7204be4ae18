"""What the loop leaves for other threads to show. Each field is replaced whole, so it needs no lock."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from bandit_worker.core.units import NEVER
from bandit_worker.log.ports import Clock
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Report
from bandit_worker.messages.status import Tally, Trouble

# Longer than any one call to Kafka can take before it gives up.
STALLED_AFTER_S = 120
UNREADY_AFTER_S = 10
DURATION_EDGES_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


@dataclass(frozen=True)
class LastPublished:
    """What the learner last published."""

    policies: Mapping[str, Policy]
    reports: Mapping[str, Report]
    tally: Tally
    published_s: float
    """On the monotonic clock."""


@dataclass(frozen=True)
class Load:
    """The state of the partitions that one worker owns."""

    lag: Mapping[str, int] = field(default_factory=dict)
    """Offsets still to be read, for each topic."""
    held_events: int = 0
    watermark: int = NEVER


@dataclass(frozen=True)
class Durations:
    counts: tuple[int, ...] = (0,) * (len(DURATION_EDGES_S) + 1)
    """Up to each of `DURATION_EDGES_S` and above the one before, and then above them all."""
    sum_s: float = 0.0


class Health:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._turned_s = self._worked_s = clock.seconds()
        self._not_ready_reason: str | None = "starting"
        self.is_config_refused = False
        self.last_published: LastPublished | None = None
        """Set only on the worker that runs the learner."""
        self.troubles: list[Trouble] = []
        self.load = Load()
        self.batches = Durations()
        self.consumed: Mapping[str, int] = {}
        """Offsets of each input topic that this process has read."""

    @property
    def is_stuck(self) -> bool:
        """If so, its partitions may be another worker's by now."""
        return self.clock.seconds() - self._worked_s > UNREADY_AFTER_S

    def note_work(self) -> None:
        self._turned_s = self._worked_s = self.clock.seconds()
        self._not_ready_reason = None

    def note_batch(self, seconds: float) -> None:
        counts = list(self.batches.counts)
        counts[bisect_left(DURATION_EDGES_S, seconds)] += 1
        self.batches = Durations(tuple(counts), self.batches.sum_s + seconds)

    def note_consumed(self, offsets: Mapping[str, int]) -> None:
        consumed = Counter(self.consumed)
        consumed.update(offsets)  # unlike +, this keeps a count of 0
        self.consumed = consumed

    def note_release(self) -> None:
        """The worker no longer knows which partitions are its own."""
        self.last_published, self.load = None, Load()

    def note_not_ready(self, reason: str) -> None:
        self._turned_s, self._not_ready_reason = self.clock.seconds(), reason

    def why_not_live(self) -> str | None:
        still_s = self.clock.seconds() - self._turned_s
        return f"the loop has not turned for {still_s:.0f} s" if still_s > STALLED_AFTER_S else None

    def why_not_ready(self) -> str | None:
        still_s = self.clock.seconds() - self._worked_s
        stalls = (each.text for each in self.troubles if each.kind in ("stalled", "registry-unavailable"))
        reason = f"no work done for {still_s:.0f} s" if self.is_stuck else next(stalls, None)
        return self._not_ready_reason or reason
