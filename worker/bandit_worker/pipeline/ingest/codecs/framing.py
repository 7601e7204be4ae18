"""Finds out how each record names its schema. docs/formats.md lists the framings."""

import re
from typing import NamedTuple
from uuid import UUID

import numpy as np

from bandit_worker.columns.hashing import hash_bytes
from bandit_worker.columns.kernel import Bools, Bytes, Ints, inlined, kernel
from bandit_worker.columns.memory import load_big_endian
from bandit_worker.columns.numbering import distinct
from bandit_worker.columns.slices import Slices, trimmed
from bandit_worker.columns.varints import read_zigzag
from bandit_worker.core.limits import MAX_NESTING
from bandit_worker.core.schemas import SchemaId
from bandit_worker.pipeline.ingest.headers import header_values
from bandit_worker.pipeline.ingest.records import Records

Message = tuple[int, ...] | str
"""One of a Protobuf file's: the indexes that lead to it, or its name."""
FIRST_MESSAGE = (0,)

_OPEN, _CLOSE, _QUOTE, _NAME_TAG = b'{}"\n'
_PREFIX_BYTES, _LONG_PREFIX_BYTES, _GUID_HEADER_BYTES = 5, 9, 17
_CONFLUENT_HEADER, _TYPE_HEADER = "__value_schema_id", "apicurio.protobuf.type"
_ID_HEADERS = ("apicurio.value.contentId", "apicurio.value.globalId", _CONFLUENT_HEADER)  # the last wins


class Frame(NamedTuple):
    """What some records say of their schema."""

    rows: Ints
    schema_id: SchemaId | None
    """None if a header should hold it, and is damaged."""
    message: Message | None = None
    """None if it is at the start of each payload."""


def are_plain_json(values: Slices) -> bool:
    """A quick look, which only JSON as programs write it passes."""
    return _are_plain_json(values.data, values.starts, values.sizes)


class Frames:
    """The framing of each record of a chunk."""

    def __init__(self, records: Records) -> None:
        self._values = values = records.values
        self._keys, self.sizes = np.zeros((2, len(values)), np.int64)
        """`sizes` has the bytes of each value that come before its payload."""
        self.is_json = np.empty(len(values), np.bool_)
        """Whether each payload looks like a JSON object, or is empty."""
        _find_prefixes(values.data, values.starts, values.sizes, self._keys, self.sizes, self.is_json)
        self._headers = dict[str, Slices]()
        if records.headers and records.headers.sizes.max() > 1:
            self._find_headers(records.headers)

    @property
    def is_framed(self) -> Bools:
        return self._keys.astype(np.bool_)

    def unframe(self, rows: Ints) -> None:
        """These only happen to start as a prefix does."""
        self._keys[rows], self.sizes[rows], self.is_json[rows] = 0, 0, False

    def groups(self, rows: Ints) -> list[Frame]:
        """Of framed records, the likeliest first: invented ids seldom repeat, and real ones are small."""
        found = _groups(self._keys[self._index(rows)], rows)
        found.sort(key=lambda each: (-len(each), abs(self._keys[each[0]])))
        return list(map(self._frame, found))

    def messages(self, frame: Frame) -> list[tuple[Ints, Message | None]]:
        """Splits Protobuf records by their message, the commonest first. None is a damaged one."""
        if frame.message is not None:
            return [(frame.rows, frame.message)]
        payloads = self.payloads().take(index := self._index(frame.rows))
        keys, sizes = np.empty((2, len(payloads)), np.int64)
        _find_messages(payloads.data, payloads.starts, payloads.sizes, keys, sizes)
        self.sizes[index] += sizes
        groups = sorted(_groups(keys, np.arange(len(keys))), key=len, reverse=True)
        examples = ((keys[each[0]], payloads[each[0]][: sizes[each[0]]]) for each in groups)
        messages = (raw[3:].decode() if key & 1 else _path(raw) if raw else None for key, raw in examples)
        return [
            (frame.rows[each] if len(groups) > 1 else frame.rows, message)
            for each, message in zip(groups, messages, strict=True)
        ]

    def payloads(self) -> Slices:
        values = self._values
        return Slices(values.data, values.starts + self.sizes, values.sizes - self.sizes)

    def starts_as_json(self, row: int) -> bool:
        return self._values[row].startswith(b'{"', self.sizes.item(row))

    def _index(self, rows: Ints) -> Ints | slice:
        """Rows are in order and are mostly all of them, which then need not be gathered."""
        return slice(None) if len(rows) == len(self._values) else rows

    def _find_headers(self, headers: Slices) -> None:
        keys, is_unframed_json = np.zeros_like(self._keys), self.is_json & ~self.is_framed
        for name in (*_ID_HEADERS, _TYPE_HEADER):
            if name == _TYPE_HEADER and not keys.any():
                return
            found = header_values(headers, name)
            if found.sizes.max() >= 0:
                self._headers[name] = found
                if name == _TYPE_HEADER:
                    found.sizes[keys == 0] = -1
                _mix(found.data, found.starts, found.sizes, len(name), keys)
        rows = np.flatnonzero(keys.astype(np.bool_) & ~is_unframed_json)
        self.unframe(rows)
        self._keys[rows] = keys[rows]

    def _frame(self, rows: Ints) -> Frame:
        row = rows.item(0)
        if self.sizes[row]:
            return Frame(rows, f"{'id' if self._keys[row] & 1 else 'globalId'} {self._keys[row] >> 2}")
        found = {name: each[row] for name, each in self._headers.items() if each.sizes[row] >= 0}
        type_name = found.pop(_TYPE_HEADER, b"").decode(errors="replace")
        name, raw = found.popitem()
        if name != _CONFLUENT_HEADER:
            schema_id = f"{name.rpartition('.')[2]} {int.from_bytes(raw)}" if len(raw) in (4, 8) else None
            return Frame(rows, schema_id, type_name or FIRST_MESSAGE)
        if raw.startswith(b"\1") and len(raw) >= _GUID_HEADER_BYTES:
            return Frame(
                rows, f"guid {UUID(bytes=raw[1:_GUID_HEADER_BYTES])}", _path(raw[_GUID_HEADER_BYTES:])
            )
        if raw.startswith(b"\0") and len(raw) >= _PREFIX_BYTES:
            return Frame(rows, f"id {int.from_bytes(raw[1:_PREFIX_BYTES])}", _path(raw[_PREFIX_BYTES:]))
        return Frame(rows, None)


def _groups(keys: Ints, rows: Ints) -> list[Ints]:
    if (keys == keys[:1]).all():
        return [rows] if len(rows) else []
    found, places = distinct(keys)
    order = places.astype(np.min_scalar_type(len(found))).argsort(kind="stable")  # a radix sort
    return np.split(rows[order], np.bincount(places).cumsum()[:-1])


def _path(raw: bytes) -> tuple[int, ...]:
    """From a count and that many indexes, as zigzag varints."""
    varints = re.findall(rb"[\x80-\xff]{0,4}[\0-\x7f]", raw[: 5 * MAX_NESTING])[1:]
    indexes = (sum((byte & 0x7F) << 7 * at for at, byte in enumerate(each)) >> 1 for each in varints)
    return tuple(indexes) or FIRST_MESSAGE


@inlined
def _looks_like_json(data: Bytes, start: int, end: int) -> bool:
    start, end = trimmed(data, start, end)
    if end - start < 2 or data[start] != _OPEN or data[end - 1] != _CLOSE:
        return False
    start, end = trimmed(data, start + 1, end)
    return bool(data[start] == _QUOTE or end - start == 1)


@kernel
def _are_plain_json(data: Bytes, starts: Ints, sizes: Ints) -> bool:
    for index in range(len(starts)):
        start, size = starts[index], sizes[index]
        if size < 2 or data[start] ^ _OPEN | data[start + 1] ^ _QUOTE | data[start + size - 1] ^ _CLOSE:
            return False
    return True


@kernel
def _find_prefixes(
    data: Bytes, starts: Ints, sizes: Ints, keys: Ints, prefixes: Ints, is_json: Bools
) -> None:
    """A key is four times the id, plus 1, or 2 for a long one."""
    for index in range(len(starts)):
        start, size = starts[index], sizes[index]
        if size >= _PREFIX_BYTES and data[start] == 0:
            number = load_big_endian(data, start + 1, 4)
            keys[index], prefixes[index] = 4 * number + 1, _PREFIX_BYTES
            if not number and size >= _LONG_PREFIX_BYTES:  # ids start at 1, so this is half of eight bytes
                keys[index], prefixes[index] = 4 * load_big_endian(data, start + 5, 4) + 2, _LONG_PREFIX_BYTES
        is_json[index] = size <= 0 or _looks_like_json(data, start + prefixes[index], start + size)


@kernel
def _mix(data: Bytes, starts: Ints, sizes: Ints, seed: int, keys: Ints) -> None:
    """Mixes each value that is there into its key, which is then a multiple of 4 and not 0."""
    for index in range(len(starts)):
        if sizes[index] >= 0:
            keys[index] = hash_bytes(data, starts[index], sizes[index], keys[index] + seed)[0] >> 4 << 3 | 4


@inlined
def _name_size(data: Bytes, start: int, size: int) -> int:
    """Of Apicurio's message with one string, after its length. 0 if there is none."""
    if size < 4 or not 3 <= data[start] < min(size, 0x80):
        return 0
    if data[start + 1] != _NAME_TAG or data[start + 2] != data[start] - 2:
        return 0
    for at in range(start + 3, start + 1 + data[start]):
        if not (0x61 <= data[at] | 0x20 <= 0x7A or 0x30 <= data[at] <= 0x39 or data[at] in (0x2E, 0x5F)):
            return 0  # not a letter, digit, dot or underscore
    return int(data[start]) + 1


@inlined
def _path_size(data: Bytes, start: int, size: int) -> int:
    count, at = read_zigzag(data, start, start + size)
    if not 0 <= count <= MAX_NESTING:
        return 0
    for _ in range(count):
        index, at = read_zigzag(data, at, start + size)
        if not 0 <= index < 1 << 31:
            return 0
    return at - start if at <= start + size else 0


@kernel
def _find_messages(data: Bytes, starts: Ints, sizes: Ints, keys: Ints, found: Ints) -> None:
    """The bytes that name each payload's message, and a key of them that is odd for a name."""
    for index in range(len(starts)):
        start, size = starts[index], sizes[index]
        if size > 0 and data[start] == 0:
            keys[index], found[index] = 2, 1
            continue
        name_size = _name_size(data, start, size)
        found[index] = name_size or _path_size(data, start, size)
        keys[index] = hash_bytes(data, start, found[index], 0)[0] << 1 | (name_size > 0)
