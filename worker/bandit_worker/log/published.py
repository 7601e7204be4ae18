"""Publishes to a compacted topic, and follows what this worker or anyone else has published there."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product
from typing import Protocol

from bandit_worker.core.errors import BanditError
from bandit_worker.kafka_common.publications import RECORD_COST_BYTES, Publication, PublicationReader
from bandit_worker.kafka_common.records import Record
from bandit_worker.kafka_common.replay_positions import ReplayPosition
from bandit_worker.log.ports import KeyedValues, Offer, Store, Writer, partitions_in
from bandit_worker.messages import parts
from bandit_worker.pipeline.formats.manifest import RESULT_PREFIX

logger = logging.getLogger(__name__)

LEAST_GENERATION_BYTES = 1 << 20


class Message(Protocol):
    @property
    def version(self) -> int: ...

    def model_dump_json(self) -> str: ...


class GroupConflictError(BanditError):
    """Another group is publishing one of our experiments."""


class _StoredTopic:
    """Implements `ReadableTopic`."""

    def __init__(self, store: Store, topic: str) -> None:
        self._store, self._partitions = store, partitions_in(store.topics([topic]))

    def ends(self) -> list[int]:
        return list(map(self._store.ends(self._partitions).__getitem__, self._partitions))

    def read(self, partition: int, start: int) -> Iterator[Record]:
        return self._store.read(self._partitions[partition], start)


class Published(PublicationReader):
    """The writer keeps a new reader's work to two generations of the topic, as a copying collector would.

    A generation ends when the topic has grown by all that is current on it. The writer then copies whatever
    is current but older than the generation, and moves the replay position to the generation's start.
    """

    def __init__(self, store: Store, topic: str, is_wanted: Callable[[bytes], bool] = lambda _: True) -> None:
        self._unseen: set[bytes] = set()
        super().__init__(_StoredTopic(store, topic), is_wanted)
        self._store, self.topic = store, topic
        self._has_split: set[bytes] = set()
        self._current_bytes = 0  # when they were last summed, which is slow with many keys
        self._generation_offsets, self._generation_start_bytes = self._offsets, self._read_bytes
        # What was read counts towards the first one, or a writer that kept restarting would never end one.
        self._growth_from_bytes, self._earlier_endings = 0, self._endings

    def refresh(self) -> set[bytes]:
        keys, self._unseen = self._unseen, set()
        return keys | super().refresh()

    def write(self, writer: Writer, group: str, messages: Mapping[bytes, Message | None]) -> list[Offer]:
        """Returns once they are durable or refused. While nobody else writes, nothing need be read back.

        None ends a key.
        """
        if messages and self._is_generation_over():
            self._end_generation(writer)
        offers = []
        for key, message in messages.items():
            if message is None:
                offers.append(self._tombstones(key, group))
                continue
            value = self._with_position(message.model_dump_json().encode())
            offers.append(self._offer(key, Publication(message.version, group, value), [(key, value)]))
        self._send(writer, offers)
        return offers

    def check_group_conflicts(
        self, group: str, experiments: Collection[str], before_us: bool = False
    ) -> None:
        """Raises if another live group publishes one of the experiments.

        With `before_us`, only a group whose name sorts first counts, so that one of two goes on.
        """
        others = {each.group or group: name for name in experiments if (each := self.last.get(name.encode()))}
        for other, name in others.items():
            if (other < group if before_us else other != group) and self._store.group_is_live(other):
                raise GroupConflictError(
                    f"Group {other} is running and publishes the experiment {name!r} to {self.topic}. "
                    "Stop it, or give this worker another policies_topic."
                )

    def _with_position(self, value: bytes) -> bytes:
        return self._position.added_to(value) if self._position else value

    def _offer(self, key: bytes, publication: Publication, records: KeyedValues) -> Offer:
        def in_parts(_offer: Offer, refusals: int) -> KeyedValues:
            stored = self._stored.get(key)
            turn = 1 - parts.place_of(stored.records[0][0])[1] if stored else 0
            split = parts.split(key, publication.value, publication.version, turn, refusals - 1)
            return [(part_key, self._with_position(value)) for part_key, value in split]

        return Offer(key, records, publication.group, in_parts)

    def _tombstones(self, key: bytes, group: str) -> Offer:
        self._has_split.discard(key)
        places = product((0, 1), range(self._most_parts.get(key, 0)))
        keys = [*(parts.key_of(key, *place) for place in places), key]
        return Offer(key, [(each, None) for each in keys], group, lambda *_: [])

    def _send(self, writer: Writer, offers: list[Offer]) -> None:
        writer.offer(self.topic, offers)
        writer.flush()
        for offer in offers:
            for key, value in offer.written or ():
                self._known_ahead += 1
                self._note(key, value, offer.group)
            is_split = len(offer.written or ()) > len(offer.records)
            if is_split and offer.key in self.highest and offer.key not in self._has_split:
                self._has_split.add(offer.key)
                logger.warning(
                    "%r is too large for %s, and is published in parts. For a client that cannot join "
                    "them, raise the topic's max.message.bytes.",
                    *(offer.key.decode(errors="replace"), self.topic),
                )

    def _is_generation_over(self) -> bool:
        growth_bytes = self._read_bytes - self._growth_from_bytes
        if growth_bytes <= max(LEAST_GENERATION_BYTES, self._current_bytes):
            return False
        self._current_bytes = sum(len(each.value) + RECORD_COST_BYTES for each in self.highest.values())
        return growth_bytes > self._current_bytes

    def _end_generation(self, writer: Writer) -> None:
        """The copies keep their bytes and their group, so to every reader they are repeats."""
        self._unseen = self.refresh()  # so as not to copy over what another group has just replaced
        copies = [
            self._offer(key, self.highest[key], stored.records)
            for key, stored in self._stored.items()
            if stored.read_at_bytes < self._generation_start_bytes
        ]
        position = ReplayPosition(
            self._generation_offsets, len(self._stored) + self._endings - self._earlier_endings
        )
        self._earlier_endings = self._endings
        self._generation_offsets, self._generation_start_bytes = self._offsets, self._read_bytes
        self._send(writer, copies)
        self._growth_from_bytes = self._read_bytes
        if all(copy.written for copy in copies):
            self._position = position


def follow_status(store: Store, topic: str) -> Published:
    """Without the results of archived experiments, which only grow in number, and are never copied.

    Nor is the manifest, which has no version. It stays at the start, where it is found before any result.
    """
    return Published(store, topic, lambda key: not key.startswith(RESULT_PREFIX))


def read_results(store: Store, topic: str) -> list[Publication]:
    """From the status topic, in the order in which they ended."""
    source = _StoredTopic(store, topic)
    found = PublicationReader(source, is_wanted=lambda key: key.startswith(RESULT_PREFIX), from_start=True)
    return sorted(found.highest.values(), key=lambda each: each.version)
