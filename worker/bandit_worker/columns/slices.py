"""Many byte strings that lie in one buffer, and are made into objects only when someone asks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, as_bytes, inlined, kernel
from bandit_worker.columns.memory import copy_bytes

_HEADER_BYTES = 5
_NEWLINE, _SPACE, _TAB, _RETURN = b"\n \t\r"
_as_list = msgspec.msgpack.Decoder(list[bytes]).decode


@dataclass(frozen=True, eq=False)
class Slices:
    data: Bytes
    starts: Ints
    sizes: Ints
    """-1 for a null, which reads as empty."""

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Self:
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        return cls(as_bytes(b"".join(items)), np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def of_nullable(cls, items: Sequence[bytes | None]) -> Self:
        slices = cls.of([each or b"" for each in items])
        slices.sizes[[each is None for each in items]] = -1
        return slices

    @classmethod
    def nulls(cls, count: int) -> Self:
        return cls(as_bytes(b""), np.zeros(count, np.int64), np.full(count, -1))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> bytes:
        start = self.starts.item(index)
        return self.data[start : start + max(self.sizes.item(index), 0)].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.tolist())

    def take(self, which: Ints | slice) -> "Slices":
        return Slices(self.data, self.starts[which], self.sizes[which])

    def tolist(self) -> list[bytes]:
        """They are written as a MessagePack array, from which msgspec makes the list."""
        sizes = np.maximum(self.sizes, 0)
        framed = np.empty(int(sizes.sum()) + _HEADER_BYTES * (len(sizes) + 1), np.uint8)
        _frame(as_bytes(self.data.data), self.starts, sizes, framed)
        return _as_list(framed.data)


def runs(sizes: Ints, most_bytes: int, most_items: int) -> Iterator[slice]:
    """Cuts items into runs within both limits. An item that is too large has a run to itself."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        fitting = int(ends.searchsorted(most_bytes + (ends[start - 1] if start else 0), "right"))
        end = min(max(fitting, start + 1), start + most_items)
        yield slice(start, end)
        start = end


def line_spans(text: bytes) -> tuple[Ints, Ints]:
    """Each line's start and size, without the white space around it."""
    data = as_bytes(text)
    ends = np.flatnonzero(data == _NEWLINE)
    if not text.endswith(b"\n"):
        ends = np.append(ends, len(text))
    starts = np.append(0, ends[:-1] + 1)
    _trim(data, starts, ends)
    return starts, ends - starts


@inlined
def _is_space(byte: int) -> bool:
    return byte <= _SPACE and byte in (_SPACE, _TAB, _NEWLINE, _RETURN)


@inlined
def trimmed(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """The span without what JSON counts as white space around it."""
    while start < end and _is_space(data[end - 1]):
        end -= 1
    while start < end and _is_space(data[start]):
        start += 1
    return start, end


@kernel
def _trim(data: Bytes, starts: Ints, ends: Ints) -> None:
    for line in range(len(starts)):
        starts[line], ends[line] = trimmed(data, starts[line], ends[line])


@inlined
def _write_header(framed: Bytes, at: int, marker: int, size: int) -> int:
    framed[at] = marker
    for byte in range(4):
        framed[at + 4 - byte] = (size >> (8 * byte)) & 0xFF
    return at + _HEADER_BYTES


@kernel
def _frame(data: Bytes, starts: Ints, sizes: Ints, framed: Bytes) -> None:
    at = _write_header(framed, 0, 0xDD, len(starts))
    for index in range(len(starts)):
        at = _write_header(framed, at, 0xC6, sizes[index])
        copy_bytes(framed, at, data, starts[index], sizes[index])
        at += sizes[index]
