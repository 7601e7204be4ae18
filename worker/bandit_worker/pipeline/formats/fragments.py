"""Carries an internal message that is too large for Kafka as several records."""

from uuid import uuid4

import msgspec

from bandit_worker.core.limits import MAX_KAFKA_VALUE_BYTES
from bandit_worker.pipeline.formats.envelope import Format

_MARK = b"\0"  # no message begins so, since versions count from 1
# A writer that crashed leaves a message unfinished. A live one sends all its fragments at once.
_MOST_OFFSETS_APART = 100_000


class _Fragment(msgspec.Struct, array_like=True):
    message: bytes
    index: int
    count: int
    data: bytes


_FRAGMENT = Format[_Fragment]("fragment", _Fragment)


def as_records(message: bytes) -> list[bytes]:
    if len(message) <= MAX_KAFKA_VALUE_BYTES:
        return [message]
    name, starts = uuid4().bytes, range(0, len(message), MAX_KAFKA_VALUE_BYTES)
    parts = enumerate(message[start : start + MAX_KAFKA_VALUE_BYTES] for start in starts)
    return [_MARK + _FRAGMENT.encode(_Fragment(name, index, len(starts), part)) for index, part in parts]


class Reassembly(msgspec.Struct):
    """A place in an internal partition, where several writers' fragments may lie among each other."""

    offset: int = 0
    unfinished: dict[bytes, tuple[int, dict[int, bytes]]] = {}
    """For each message, the offset of its last fragment so far, and its fragments by index."""

    def take(self, record: bytes) -> bytes | None:
        """The message that the next record is or completes, if any."""
        self.offset += 1
        if self.unfinished:
            oldest = self.offset - _MOST_OFFSETS_APART
            self.unfinished = {name: each for name, each in self.unfinished.items() if each[0] > oldest}
        if record[:1] != _MARK:
            return record
        fragment = _FRAGMENT.decode(record[1:])
        _, parts = self.unfinished.pop(fragment.message, (0, {}))
        parts[fragment.index] = fragment.data
        if len(parts) == fragment.count:
            return b"".join(parts[index] for index in range(fragment.count))
        self.unfinished[fragment.message] = (self.offset, parts)
        return None
