"""Where a new reader of a compacted topic may start. Kafka itself may leave a week of it uncompacted."""

from contextlib import suppress

import msgspec

from bandit_worker.kafka_common.records import ReadableTopic

UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
# In records, since tombstones and other writers leave no replay position.
_LOOKS_BACK = (1, 16, 256, 4096, 65_536)


class ReplayPosition(msgspec.Struct):
    """Says that the highest version of every key is at or after these offsets. That stays true."""

    offsets: list[int]
    """For each partition."""
    keys: int
    """With the tombstones. Finding fewer shows that the offsets are another topic's, as in a mirror."""

    def added_to(self, value: bytes) -> bytes:
        """`value` is a JSON object with at least one field."""
        return b"%b,%b" % (value[:-1], msgspec.json.encode(_WithPosition(self))[1:])


class _WithPosition(msgspec.Struct):
    position: ReplayPosition = msgspec.field(name="bookmark")


def latest_replay_position(topic: ReadableTopic, ends: list[int]) -> ReplayPosition | None:
    possible = [
        each
        for partition, end in enumerate(ends)
        for each in _near_end(topic, partition, end)
        if len(each.offsets) <= len(ends)
        and all(0 <= offset <= limit for offset, limit in zip(each.offsets, ends, strict=False))
    ]
    return max(possible, key=lambda each: sum(each.offsets), default=None)


def _near_end(topic: ReadableTopic, partition: int, end: int) -> list[ReplayPosition]:
    found = []
    for count in _LOOKS_BACK:
        for record in topic.read(partition, end - count) if count < end else ():
            with suppress(*UNREADABLE):
                found.append(msgspec.json.decode(record.value or b"", type=_WithPosition).position)
        if found:
            break
    return found
