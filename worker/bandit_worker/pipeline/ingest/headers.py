"""A record's headers, which stay in Kafka's own encoding until a path asks for one.

That is a count, and then each name and value after its length. All numbers are zigzag varints.
"""

from collections.abc import Iterable

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, as_bytes, kernel
from bandit_worker.columns.memory import same_bytes
from bandit_worker.columns.slices import Slices
from bandit_worker.columns.varints import encode_zigzag, read_zigzag

Header = tuple[str, bytes | None]


def encode_headers(headers: Iterable[Header]) -> bytes:
    parts = [part for name, value in headers for part in (name.encode(), value)]
    sized = (encode_zigzag(-1) if part is None else encode_zigzag(len(part)) + part for part in parts)
    return encode_zigzag(len(parts) // 2) + b"".join(sized)


def decode_headers(encoded: bytes) -> list[Header]:
    """As far as they are whole."""
    if len(encoded) <= 1:
        return []
    data, spans = as_bytes(encoded), np.empty(len(encoded) * 2, np.int64)
    found = spans[: _locate_all(data, spans)].reshape(-1, 2).tolist()
    parts = [None if size < 0 else encoded[at : at + size] for at, size in found]
    names = [(name or b"").decode(errors="replace") for name in parts[::2]]
    return list(zip(names, parts[1::2], strict=True))


def header_values(headers: Slices, name: str) -> Slices:
    """Each record's last header of that name, or null."""
    starts, sizes = np.empty((2, len(headers)), np.int64)
    _locate_one(headers.data, headers.starts, headers.sizes, as_bytes(name.encode()), starts, sizes)
    return Slices(headers.data, starts, sizes)


@kernel
def _next_header(data: Bytes, at: int, end: int) -> tuple[int, int, int, int]:
    """The start and size of its name and of its value. The first is -1 if there is no whole one."""
    name_size, name_at = read_zigzag(data, at, end)
    if 0 <= name_size <= end - name_at:
        value_size, value_at = read_zigzag(data, name_at + name_size, end)
        if value_size >= -1 and max(value_size, 0) <= end - value_at:
            return name_at, name_size, value_at, value_size
    return -1, 0, end, 0


@kernel
def _locate_all(data: Bytes, spans: Ints) -> int:
    at, count = read_zigzag(data, 0, len(data))[1], 0
    while at < len(data):
        name_at, name_size, value_at, value_size = _next_header(data, at, len(data))
        at = value_at + max(value_size, 0)
        if name_at >= 0:
            spans[count], spans[count + 1] = name_at, name_size
            spans[count + 2], spans[count + 3] = value_at, value_size
            count += 4
    return count


@kernel
def _locate_one(data: Bytes, starts: Ints, sizes: Ints, name: Bytes, found: Ints, found_sizes: Ints) -> None:
    for index in range(len(starts)):
        end, found[index], found_sizes[index] = starts[index] + sizes[index], 0, -1
        at = read_zigzag(data, starts[index], end)[1]
        while at < end:
            name_at, name_size, value_at, value_size = _next_header(data, at, end)
            at = value_at + max(value_size, 0)
            if name_at >= 0 and name_size == len(name) and same_bytes(data, name_at, name, 0, name_size):
                found[index], found_sizes[index] = value_at, value_size
