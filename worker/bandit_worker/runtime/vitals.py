"""What the loop leaves for other threads to show. Each field is replaced whole, so it needs no lock."""

from collections.abc import Mapping
from dataclasses import dataclass

from bandit_worker.messages.policy import Policy
from bandit_worker.messages.status import Tally
from bandit_worker.runtime.log import Clock

# Longer than any one call to Kafka can take before it gives up.
STALLED_AFTER_S = 120
UNREADY_AFTER_S = 10


@dataclass(frozen=True)
class Outlook:
    policies: Mapping[str, Policy]
    tally: Tally


class Vitals:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._turned_s = self._worked_s = clock.seconds()
        self._obstacle: str | None = "starting"
        self.is_config_refused = False
        self.outlook: Outlook | None = None
        """Set only on the worker that runs the learner."""

    def note_work(self) -> None:
        self._turned_s = self._worked_s = self._clock.seconds()
        self._obstacle = None

    def note_obstacle(self, obstacle: str) -> None:
        self._turned_s, self._obstacle = self._clock.seconds(), obstacle

    def why_not_live(self) -> str | None:
        still_s = self._clock.seconds() - self._turned_s
        return f"the loop has not turned for {still_s:.0f} s" if still_s > STALLED_AFTER_S else None

    def why_not_ready(self) -> str | None:
        still_s = self._clock.seconds() - self._worked_s
        return self._obstacle or (f"no work done for {still_s:.0f} s" if still_s > UNREADY_AFTER_S else None)
