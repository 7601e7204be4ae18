"""Reads the messages with a `version` on one compacted topic, and joins those that came in parts."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat
from typing import NamedTuple

import msgspec

from bandit_worker.kafka_common.records import ReadableTopic
from bandit_worker.kafka_common.replay_positions import UNREADABLE, latest_replay_position
from bandit_worker.messages import parts

RECORD_COST_BYTES = 1000  # reading any record takes as long as reading this much more of one


class Publication(NamedTuple):
    version: int
    group: str | None
    value: bytes
    template: str | None = None
    is_archived: bool = False


class _Head(msgspec.Struct):
    version: int | None = None
    template_name: str | None = None
    state: str | None = None
    part: int = 0
    parts: int = 0

    def publication(self, version: int, group: str | None, value: bytes) -> Publication:
        return Publication(version, group, value, self.template_name, self.state == "archived")


class _Stored(NamedTuple):
    """The records of one publication, or of one part."""

    identity: tuple[int, int, str | None]
    """The version, the number of parts, and the group."""
    records: list[tuple[bytes, bytes]]
    read_at_bytes: int
    """What had been read before the first of them."""


class PublicationReader:
    """It starts at the latest replay position, and has read to the end once it is made.

    A worker's tombstone ends a key. Anyone else's leaves it to readers, and the worker publishes it again.
    """

    def __init__(
        self,
        source: ReadableTopic,
        is_wanted: Callable[[bytes], bool] = lambda _: True,
        from_start: bool = False,
    ) -> None:
        self._source, self._is_wanted = source, is_wanted
        self.last: dict[bytes, Publication] = {}
        """For each key, what compaction will keep."""
        self.highest: dict[bytes, Publication] = {}
        """For each key, what readers keep."""
        self._stored: dict[bytes, _Stored] = {}
        self._arriving = defaultdict[tuple[bytes, int], dict[int, _Stored]](dict)
        self._most_parts: dict[bytes, int] = {}
        self._read_bytes = self._endings = 0
        self._known_ahead = 0  # records past the offsets that a writer has noted without reading them

        self._position = None if from_start else latest_replay_position(source, source.ends())
        self._offsets = self._position.offsets if self._position else []
        self.refresh()
        if self._position and len(self.highest) + self._endings < self._position.keys:
            self._position, self._offsets = None, []
            self.refresh()

    def refresh(self) -> set[bytes]:
        """Read what is new, and return its keys."""
        ends, keys = self._source.ends(), set()
        if sum(ends) - sum(self._offsets) != self._known_ahead:
            for partition, start in zip(range(len(ends)), chain(self._offsets, repeat(0)), strict=False):
                for record in self._source.read(partition, start) if ends[partition] > start else ():
                    ends[partition] = max(ends[partition], record.offset + 1)
                    if record.key is not None:
                        keys.add(self._note(record.key, record.value, record.group))
        self._offsets, self._known_ahead = ends, 0
        return keys

    def _note(self, key: bytes, value: bytes | None, group: str | None) -> bytes:
        """Returns the key of the message that the record belongs to."""
        read_at_bytes = self._read_bytes
        self._read_bytes += len(value or b"") + RECORD_COST_BYTES
        if not self._is_wanted(key):
            return key
        if value is None and group:
            self._forget(key)
        with suppress(*UNREADABLE):
            head = msgspec.json.decode(value or b"", type=_Head)
            if value and (version := head.version) is not None:
                stored = _Stored((version, head.parts, group), [(key, value)], read_at_bytes)
                if head.parts:
                    return self._note_part(stored, head.part)
                self._keep(key, head.publication(version, group, value), stored)
                return key
        self.last.pop(key, None)
        if value is None:  # deleted on purpose, so a writer does not copy it
            self._stored.pop(key, None)
        return key

    def _note_part(self, part: _Stored, number: int) -> bytes:
        part_key, (version, count, group) = part.records[0][0], part.identity
        key, _ = place = parts.place_of(part_key)
        self._most_parts[key] = max(self._most_parts.get(key, 0), min(count, parts.MOST_PARTS))
        best = self._stored.get(key)
        if best and best.identity != part.identity and part_key in dict(best.records):
            self.last.pop(key, None)  # compaction will break up the highest
        arriving = self._arriving[place]
        arriving[number] = part
        whole = [each for _, each in sorted(arriving.items()) if each.identity == part.identity]
        if len(whole) == count:
            del self._arriving[place]
            records = [each.records[0] for each in whole]
            stored = _Stored(part.identity, records, min(each.read_at_bytes for each in whole))
            joined = parts.join([value for _, value in records])
            head = msgspec.json.decode(joined, type=_Head)
            self._keep(key, head.publication(version, group, joined), stored)
        return key

    def _forget(self, key: bytes) -> None:
        self.highest.pop(key, None)
        self._endings += 1
        if self._most_parts.pop(key, None):
            for turn in (0, 1):
                self._arriving.pop((key, turn), None)

    def _keep(self, key: bytes, publication: Publication, stored: _Stored) -> None:
        self.last[key] = publication
        if publication.version >= self.highest.get(key, publication).version:
            self.highest[key], self._stored[key] = publication, stored
