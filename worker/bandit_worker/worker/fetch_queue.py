"""Fetched input that is not decoded yet. A partition in trouble waits here while the others go on."""

from collections import deque
from collections.abc import Iterable

from bandit_worker.log.ports import Clock, Fetch, Partition
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.worker.lookups import Lookup
from bandit_worker.worker.stalls import Stalls

_RETRY_S = 10


class FetchQueue:
    def __init__(self, clock: Clock, stalls: Stalls) -> None:
        self._clock, self._stalls = clock, stalls
        self._fetches: deque[Fetch] = deque()
        self._retry_s: dict[Partition, float] = {}
        self.held: dict[Partition, tuple[Records, Lookup | None]] = {}
        """Taken from the partition's first fetch, with the lookup of schemas that they wait for."""

    def extend(self, fetches: Iterable[Fetch]) -> None:
        self._fetches.extend(fetches)

    def first_ready(self) -> Fetch | None:
        waiting = {at for at, (_, lookup) in self.held.items() if lookup and not lookup.is_over}
        return next((each for each in self._fetches if each.partition not in waiting), None)

    def take(self, fetch: Fetch) -> Records | None:
        """Its next chunk. When there is none, it leaves the queue. Raises `LogError` if it is damaged."""
        records, lookup = self.held.pop(fetch.partition, None) or (next(fetch.chunks, None), None)
        if lookup:
            self._stalls.note_registry_failure(fetch.partition, lookup.failure)
        if not records:
            self._fetches.remove(fetch)
            self._stalls.damaged.pop(fetch.partition, None)
        return records

    def hold(self, partition: Partition, records: Records, lookup: Lookup) -> None:
        self.held[partition] = (records, lookup)
        self._stalls.begin_registry_wait(partition, self._clock.seconds())

    def forget_lookups(self) -> None:
        """The registry may have changed, so what is held is tried again at once."""
        self.held = {at: (records, None) for at, (records, _) in self.held.items()}

    def set_aside(self, partition: Partition, reason: str) -> None:
        """Its damaged batch is fetched again now and then."""
        self._fetches = deque(each for each in self._fetches if each.partition != partition)
        self._stalls.damaged[partition], self._retry_s[partition] = reason, self._clock.seconds() + _RETRY_S

    def unwanted(self) -> set[Partition]:
        """Those whose last fetch is not used up, or was damaged a moment ago."""
        resting = (at for at in self._stalls.damaged if self._clock.seconds() < self._retry_s[at])
        return {*(fetch.partition for fetch in self._fetches), *resting}
