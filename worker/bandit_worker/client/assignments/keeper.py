"""Settles each unit's arm through a store's `setdefault`, and goes on without it when it must."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Self

import msgspec

from bandit_worker.client.assignments.breaker import Breaker
from bandit_worker.client.assignments.store import Store, StoreError
from bandit_worker.config.assignments import AssignmentsConfig
from bandit_worker.core.errors import ConfigError
from bandit_worker.decision.distribution import Slate
from bandit_worker.decision.stickiness import Assignment, Standing
from bandit_worker.decision.units import unit_digest

if TYPE_CHECKING:
    from bandit_worker.client.assignments.redis import RedisStore
    from bandit_worker.client.assignments.sqlite import SqliteStore

_MOST_MOVES = 8  # in one decision
_DECODER = msgspec.json.Decoder(Assignment)


class Assignments:
    def __init__(self, store: Store, close: Callable[[], None] | None = None) -> None:
        """With `close`, the store is ours and not the application's."""
        self._store, self._close = store, close
        # A store that is locked or full can still say where returning units belong.
        self._reads, self._writes = Breaker("read"), Breaker("written")
        self.is_remote = close is not None
        """Whether a decision may wait for a file or the network."""
        self.counts = dict.fromkeys(("new", "kept", "diverted", "moved", "failed"), 0)
        """This process's decisions. Those that `failed` were made without the store."""

    @classmethod
    def open(cls, config: AssignmentsConfig) -> Self:
        """A store that is down is no error, but is logged at once."""
        store = open_store(config)
        opened = cls(store, store.close)
        with suppress(StoreError):
            opened._reads.call(store.get, "probe")
        store.close()  # a server may be about to fork
        return opened

    @property
    def is_up(self) -> bool:
        return self._reads.is_up and self._writes.is_up

    def close(self) -> None:
        if self._close:
            self._close()

    def settle(
        self,
        experiment: str,
        unit: str,
        policy_version: int,
        standing_of: Callable[[Assignment], Standing],
        draw: Callable[[str | None], Slate],
        may_write: bool,
    ) -> Assignment | Slate:
        """The assignment that holds, or else a fresh draw. `draw` takes the arm that the unit is leaving."""
        key, former = f"{experiment}:{unit_digest(unit)}", None
        with suppress(StoreError):
            stored = self._reads.call(self._store.get, key)
            for _ in range(_MOST_MOVES):
                if stored is not None:
                    former = _decode(stored)
                    if former.arm and (standing := standing_of(former)) != "moved":
                        outcome = former if standing == "kept" else draw(former.arm)
                        self.counts[standing] += may_write
                        return outcome
                drawn = draw(former.arm if former else None)
                if not may_write:
                    return drawn
                ours = Assignment(drawn.arms[0], drawn.is_holdout, policy_version, os.urandom(4).hex())
                value = msgspec.json.encode(ours).decode()
                if former:
                    stored = self._writes.call(self._replace, key, former.nonce, value)
                else:
                    stored = self._writes.call(self._add, key, value)
                if stored == value:
                    self.counts["moved" if former else "new"] += 1
                    return drawn
        drawn = draw(former.arm if former else None)
        self.counts["failed"] += 1
        return drawn

    def _add(self, key: str, value: str) -> str:
        stored = self._store.setdefault(key, value)
        if not isinstance(stored, str | bytes):
            raise StoreError("the mapping's setdefault must return the text that it holds")
        return stored if isinstance(stored, str) else stored.decode()

    def _replace(self, key: str, nonce: str, value: str) -> str:
        """A mapping has no compare-and-swap, so the successor is agreed under a key of its own."""
        self._store[key] = successor = self._add(f"{key}:{nonce}", value)
        return successor


def _decode(stored: str | bytes) -> Assignment:
    """What cannot be read is an assignment to no arm, which is then replaced."""
    try:
        return _DECODER.decode(stored)
    except (ValueError, TypeError):
        return Assignment("")


def open_store(config: AssignmentsConfig) -> "SqliteStore | RedisStore":
    lifetime_s = int(config.expire_after.total_seconds())
    if config.sqlite_file:
        from bandit_worker.client.assignments.sqlite import SqliteStore

        return SqliteStore(config.sqlite_file, lifetime_s)
    try:
        from bandit_worker.client.assignments.redis import RedisStore
    except ModuleNotFoundError:
        raise ConfigError(
            "[assignments] names Redis, whose library is not installed. Install the `redis` extra, or run "
            "`pip install redis`."
        ) from None
    return RedisStore(config, lifetime_s)
