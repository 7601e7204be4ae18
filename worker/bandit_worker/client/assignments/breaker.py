"""A circuit breaker (Nygard, Release It!), so that decisions do not each wait for a store that is down."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from bandit_worker.client.assignments.store import StoreError

logger = logging.getLogger(__name__)

_SLOW_S, _STRIKES = 0.1, 3
# A pause is a multiple of what the last try cost, so a store that refuses at once is soon tried again.
_PAUSE_RATIO, _SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 20, 0.1, 30.0
_WARN_EVERY_S = 60
_Result = TypeVar("_Result")


class Breaker:
    """Opens after a few calls in a row that fail or are slow. It has no lock, which a fork could copy held.

    The worst that a race does is to let one more call through.
    """

    def __init__(self, verb: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._verb, self._clock = verb, clock
        self._strikes, self._pause_s, self._has_warned = 0, 0.0, False
        self._struck_s = self._retry_s = self._warned_s = -float("inf")
        self.is_up = True
        """False from a failure, or from opening, until the next prompt answer."""

    def call(self, function: Callable[..., _Result], *arguments: str) -> _Result:
        start_s = self._clock()
        if self._strikes >= _STRIKES:
            if start_s < self._retry_s:
                raise StoreError
            self._retry_s = start_s + self._pause_s  # other threads go on while this one tries
        try:
            result = function(*arguments)
        except Exception as error:  # an application's mapping may raise anything, with any secret in it
            self._strike(start_s)
            self._note_down(str(error) if isinstance(error, StoreError) else type(error).__name__)
            raise StoreError from None
        if self._clock() - start_s > _SLOW_S:
            self._strike(start_s)
            if self._strikes >= _STRIKES:
                self._note_down(f"the store takes over {_SLOW_S} s to answer")
        else:
            if self._has_warned:
                logger.info("Assignments can be %s again.", self._verb)
            self._strikes, self.is_up, self._has_warned = 0, True, False
        return result

    def _strike(self, start_s: float) -> None:
        now_s = self._clock()
        if start_s >= self._struck_s:  # one stall is one strike, however many threads it held up
            self._strikes, self._struck_s = self._strikes + 1, now_s
        self._pause_s = min(max(_PAUSE_RATIO * (now_s - start_s), _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self._retry_s = now_s + self._pause_s

    def _note_down(self, cause: str) -> None:
        self.is_up = False
        if self._clock() - self._warned_s >= _WARN_EVERY_S:
            self._warned_s, self._has_warned = self._clock(), True
            logger.warning(
                "Assignments cannot be %s: %s. Decisions go on, and some units may change arms.",
                self._verb,
                cause.rstrip("."),
            )
