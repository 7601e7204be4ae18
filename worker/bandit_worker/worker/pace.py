"""How fast the worker's loop turns: flat out in a backlog, gently on a trickle, and hardly when idle."""

from bandit_worker.log.ports import Clock

_POLL_S, _IDLE_POLL_S, _IDLE_AFTER_S = 0.1, 0.5, 2.0
_DRAIN_S = 0.5  # for a backlog's last rows to pass through the stages
_LONG_TURN_S = 0.2


class Pace:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._turned_s = self._backlog_s = -float("inf")
        self._worked_s = self._polled_s = clock.seconds()
        self.is_fetch_stale = False
        """Whether the last one was made before a long turn, and lacks what came then. Never twice running."""

    def poll_timeout_s(self, publish_interval_s: float, has_paused: bool) -> float:
        """How long to wait for records."""
        is_idle = not has_paused and self._clock.seconds() > self._worked_s + _IDLE_AFTER_S
        return _IDLE_POLL_S if is_idle else min(publish_interval_s / 4, _POLL_S)

    def begin_poll(self) -> None:
        is_long = self._clock.seconds() > self._polled_s + _LONG_TURN_S
        self.is_fetch_stale = is_long and not self.is_fetch_stale

    def end_poll(self) -> None:
        self._polled_s = self._clock.seconds()

    def end_turn(
        self, publish_interval_s: float, had_records: bool, has_more: bool, may_rest: bool = True
    ) -> None:
        now_s = self._clock.seconds()
        if had_records:
            self._worked_s = now_s
        if has_more:
            self._backlog_s = now_s
        elif may_rest and now_s > self._backlog_s + _DRAIN_S:
            # Fetching a trickle as fast as it comes would keep a core busy.
            self._clock.sleep(max(self._turned_s + min(publish_interval_s / 20, _POLL_S) - now_s, 0))
        self._turned_s = self._clock.seconds()
