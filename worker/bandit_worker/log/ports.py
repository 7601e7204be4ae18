"""What the worker needs from Kafka. Any of these calls may raise `LogError`."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from bandit_worker.kafka_common.records import Record
from bandit_worker.messages.status import Trouble

if TYPE_CHECKING:  # it brings in numba, which a reader of policies does without
    from bandit_worker.columns.kernel import Ints
    from bandit_worker.pipeline.ingest.records import Records


class Partition(NamedTuple):
    topic: str
    partition: int


class TopicInfo(NamedTuple):
    id: str | None
    partitions: int


def partitions_in(topics: Mapping[str, TopicInfo]) -> list[Partition]:
    return [Partition(name, number) for name, info in topics.items() for number in range(info.partitions)]


class Commit(NamedTuple):
    offset: int
    metadata: str


class Fetch(NamedTuple):
    partition: Partition
    chunks: Iterator["Records"]
    end: int
    """The next offset, after any transaction markers."""
    lag: int
    """How many offsets the partition had after `end`. At 0 its input is complete, for now."""
    has_more: bool
    """Whether reading on at once would bring more. Behind an open transaction there is lag, but no more."""


KeyedValues = Sequence[tuple[bytes, bytes | None]]
"""None is a tombstone."""


@dataclass(eq=False, slots=True)
class Offer:
    """A message that its topic may refuse without stopping the worker."""

    key: bytes
    """Chooses the partition. An offer that is still waiting gives way to a later one with its key."""
    records: KeyedValues
    group: str | None
    """To sign it with."""
    smaller: Callable[["Offer", int], KeyedValues]
    """Its form after being too large that many times, or nothing if it has no smaller one."""
    written: KeyedValues | None = None
    """The form that is durable."""

    @property
    def size_bytes(self) -> int:
        """Roughly, since parts are of one size but for the last."""
        return len(self.records) * len(self.records[0][1] or b"")


class Store(Protocol):
    def topics(self, names: Collection[str]) -> dict[str, TopicInfo]:
        """Those that exist."""

    def starts(self, partitions: Collection[Partition]) -> dict[Partition, int]: ...

    def ends(self, partitions: Collection[Partition]) -> dict[Partition, int]: ...

    def commits(self) -> dict[Partition, Commit]: ...

    def read(self, partition: Partition, start: int) -> Iterator[Record]:
        """From `start`, or the first record that is left, to at least where the partition ends now."""

    def trim(self, partition: Partition, before: int) -> None: ...

    def group_is_live(self, group: str) -> bool: ...


class Writer(Protocol):
    def send(self, partition: Partition, value: bytes) -> None: ...

    def send_together(self, messages: Mapping[Partition, list[bytes]]) -> None:
        """As many calls of `send`, in fewer requests."""

    def send_letters(self, topic: str, letters: Sequence[bytes]) -> None:
        """Dead letters, to any partitions. They are offered, and shortened if need be."""

    def offer(self, topic: str, offers: Sequence[Offer]) -> None:
        """Compressed. One that is refused is tried again, and is a trouble meanwhile."""

    def publish(self, topic: str, value: bytes, key: bytes | None = None) -> None:
        """Send a message that people read: compressed, and signed with the group."""

    def flush(self) -> None:
        """Wait until all is durable, but for refused offers. If this fails, any of it may or may not be."""

    def troubles(self) -> list[Trouble]:
        """What is wrong with writing now."""


class Member(Protocol):
    def is_rebalancing(self) -> bool: ...

    def rejoin(self) -> set[Partition] | None:
        """The new assignment, or None if the group has not settled yet. Seek every partition in it."""

    def seek(self, partition: Partition, offset: int) -> None: ...

    def pause_only(self, partitions: Collection[Partition]) -> None: ...

    def poll(self, timeout_s: float) -> list[Fetch]: ...

    def read_again(self, partition: Partition, offsets: "Ints") -> Iterator["Records"]:
        """Those that any input partition still has at these rising offsets. None is before its start."""

    def commit(self, commits: Mapping[Partition, Commit], wait: bool) -> None:
        """Best effort: a lost commit only makes the next owner read some records again."""


@dataclass(frozen=True)
class Log:
    store: Store
    writer: Writer
    member: Member


@dataclass(frozen=True)
class Clock:
    seconds: Callable[[], float] = time.monotonic
    wall: Callable[[], int] = lambda: time.time_ns() // 1000
    sleep: Callable[[float], None] = time.sleep
