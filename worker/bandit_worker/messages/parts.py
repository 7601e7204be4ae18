"""A published message that is too large for its topic, in parts.

The parts have keys of their own, in two sets that take turns. So compaction leaves the last whole message
alone while the next is being written.
"""

import msgspec

_INFIX = b"/parts/"
# In characters. Compressed, the first fits Kafka's default message size unless the text is very unusual.
_LENGTHS = (800_000, 160_000, 32_000)
MOST_PARTS = 10_000


class Part(msgspec.Struct):
    version: int
    """Of the message."""
    part: int
    parts: int
    text: str
    schema: int = 1


def split(key: bytes, value: bytes, version: int, turn: int, attempt: int) -> list[tuple[bytes, bytes]]:
    """Into smaller parts for each attempt from 0, and at last into none."""
    text = value.decode()
    lengths = [length for length in _LENGTHS if length < len(text)][attempt:]
    starts = range(0, len(text), lengths[0]) if lengths else range(0)
    parts = (Part(version, n, len(starts), text[at : at + starts.step]) for n, at in enumerate(starts))
    return [(key_of(key, turn, number), msgspec.json.encode(each)) for number, each in enumerate(parts)]


def key_of(key: bytes, turn: int, number: int) -> bytes:
    return b"%b%b%d/%d" % (key, _INFIX, turn, number)


def place_of(part_key: bytes) -> tuple[bytes, int]:
    """The message's key, and the turn."""
    key, _, place = part_key.rpartition(_INFIX)
    return key, int(place.startswith(b"1/"))


def join(values: list[bytes]) -> bytes:
    return "".join(msgspec.json.decode(value, type=Part).text for value in values).encode()
