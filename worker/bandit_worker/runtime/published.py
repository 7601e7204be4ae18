"""Follows what has been published, by this worker or by anyone else."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from bandit_worker.errors import BanditError
from bandit_worker.runtime.log import Partition, Store


class Publication(NamedTuple):
    version: int
    group: str | None
    value: bytes


class RivalError(BanditError):
    """Another group is publishing one of our experiments."""


class _Versioned(msgspec.Struct):
    version: int


class Published:
    """The messages with a `version` on one compacted topic."""

    def __init__(self, store: Store, topic: str) -> None:
        self._store, self.topic = store, topic
        info = store.topics([topic]).get(topic)
        self._offsets = {Partition(topic, number): 0 for number in range(info.partitions if info else 0)}
        self.last: dict[bytes, Publication] = {}
        """For each key, what compaction will keep."""
        self.highest: dict[bytes, Publication] = {}
        """For each key, what readers keep."""
        self.refresh()

    def refresh(self) -> set[bytes]:
        """Read what is new, and return its keys."""
        keys = set()
        for partition, end in self._store.ends(self._offsets).items():
            if end <= self._offsets[partition]:
                continue
            for record in self._store.read(partition, self._offsets[partition]):
                end = max(end, record.offset + 1)
                if record.key is None:
                    continue
                keys.add(record.key)
                try:
                    version = msgspec.json.decode(record.value or b"", type=_Versioned).version
                except (ValueError, msgspec.DecodeError, RecursionError):
                    self.last.pop(record.key, None)
                    continue
                self.last[record.key] = publication = Publication(version, record.group, record.value or b"")
                if version >= self.highest.get(record.key, publication).version:
                    self.highest[record.key] = publication
            self._offsets[partition] = end
        return keys

    def refuse_rivals(self, group: str, experiments: Collection[str], before_us: bool = False) -> None:
        """With `before_us`, yield only to a group whose name sorts first, so that one of two goes on."""
        others = {each.group: name for name in experiments if (each := self.last.get(name.encode()))}
        for other, name in others.items():
            if (
                other
                and (other < group if before_us else other != group)
                and self._store.group_is_live(other)
            ):
                raise RivalError(
                    f"Group {other} is running and publishes the experiment {name!r} to {self.topic}. "
                    "Stop it, or give this worker another policies_topic."
                )
