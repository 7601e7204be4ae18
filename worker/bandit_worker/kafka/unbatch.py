"""Splits record batches into records, without Python for each record."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bandit_worker.columns.kernel import Bytes, Table, as_bytes, inlined, kernel, table_type
from bandit_worker.columns.slices import slices
from bandit_worker.ingest.records import CHUNK_BYTES, CHUNK_RECORDS, Records
from bandit_worker.kafka.batches import CODEC_BITS, LOG_APPEND_TIME
from bandit_worker.kafka.codecs import decompress
from bandit_worker.runtime.log import Partition
from bandit_worker.units import FOREVER, MILLISECOND, NEVER

_SPAN = table_type("offset", "time", "key_at", "key_size", "value_at", "value_size")
_SMALLEST_RECORD = 7
_DAMAGED = -1


def unbatch(partition: Partition, data: Bytes, batches: Table, first_offset: int) -> Iterator[Records]:
    """The records from `first_offset` on, a chunk at a time. Raises ValueError if a batch is damaged."""
    for plain, some in _decompressed(data, batches):
        if ((some["count"] < 0) | (some["count"] * _SMALLEST_RECORD > some["end"] - some["start"])).any():
            raise ValueError("its record count is impossible")
        spans = np.empty(some["count"].sum(), _SPAN)
        count = _locate(plain, some, first_offset, spans)
        if count == _DAMAGED:
            raise ValueError("its records do not fit it")
        ends, start = np.cumsum(spans["value_size"][:count]), 0
        while start < count:
            before = ends[start - 1] if start else 0
            end = min(max(int(ends.searchsorted(before + CHUNK_BYTES)), start + 1), start + CHUNK_RECORDS)
            chunk = spans[start:end]
            longest, key_at = int(chunk["value_size"].max()), partial(_key, plain, chunk)
            values, keys = slices(plain, chunk["value_at"], chunk["value_size"]), partial(_keys, plain, chunk)
            yield Records(*partition, values, chunk["offset"], chunk["time"], longest, key_at, keys)
            start = end


def _key(data: Bytes, spans: Table, index: int) -> bytes | None:
    at, size = spans[index]["key_at"], spans[index]["key_size"]
    return None if size < 0 else data[at : at + size].tobytes()


def _keys(data: Bytes, spans: Table) -> list[bytes]:
    """A null key is empty."""
    return slices(data, spans["key_at"], spans["key_size"].clip(0))


def _decompressed(data: Bytes, batches: Table) -> Iterator[tuple[Bytes, Table]]:
    """A few batches at a time, so that a highly compressed fetch is never all in memory."""
    codecs = batches["attributes"] & CODEC_BITS
    if not codecs.any():
        yield data, batches
        return
    view, bodies, size = data.data, [], 0
    places = zip(codecs.tolist(), batches["start"].tolist(), batches["end"].tolist(), strict=True)
    for done, (codec, start, end) in enumerate(places, start=1):
        bodies.append(decompress(codec, view[start:end]))
        size += len(bodies[-1])
        if size >= CHUNK_BYTES or done == len(batches):
            some, sizes = batches[done - len(bodies) : done].copy(), list(map(len, bodies))
            some["end"] = np.cumsum(sizes)
            some["start"] = some["end"] - sizes
            yield as_bytes(b"".join(bodies)), some
            bodies, size = [], 0


@inlined
def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """A zigzag integer and the next position, which is past `end` if it does not fit."""
    value = shift = 0
    while at < end and shift < 64:
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return ((value >> 1) & 0x7FFFFFFFFFFFFFFF) ^ -(value & 1), at
    return 0, end + 1


@kernel
def _locate(data: Bytes, batches: Table, first_offset: int, spans: Table) -> int:
    count = 0
    for batch in batches:
        at = batch["start"]
        for _ in range(batch["count"]):
            size, at = _varint(data, at, batch["end"])
            if not 0 < size <= batch["end"] - at:
                return _DAMAGED
            end = at + size
            time_delta, at = _varint(data, at + 1, end)
            offset_delta, at = _varint(data, at, end)
            key_size, key_at = _varint(data, at, end)
            if not -1 <= key_size <= end - key_at:
                return _DAMAGED
            value_size, value_at = _varint(data, key_at + max(key_size, 0), end)
            if value_size < -1 or max(value_size, 0) > end - value_at:
                return _DAMAGED
            at, span = end, spans[count]
            time_ms = (
                batch["max_time_ms"]
                if batch["attributes"] & LOG_APPEND_TIME
                else batch["base_time_ms"] + time_delta
            )
            span["time"] = min(time_ms, FOREVER // MILLISECOND) * MILLISECOND if time_ms >= 0 else NEVER
            span["offset"], span["key_at"], span["key_size"] = (
                batch["base_offset"] + offset_delta,
                key_at,
                key_size,
            )
            span["value_at"], span["value_size"] = value_at, max(value_size, 0)
            count += span["offset"] >= first_offset
        if at != batch["end"]:
            return _DAMAGED
    return count
