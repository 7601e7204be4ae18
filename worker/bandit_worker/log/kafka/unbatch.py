"""Splits record batches into records, without Python for each record."""

from collections.abc import Iterator

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Table, as_bytes, kernel
from bandit_worker.columns.slices import Slices
from bandit_worker.columns.varints import read_zigzag
from bandit_worker.core.units import FOREVER, MILLISECOND, NEVER
from bandit_worker.log.kafka.batches import CODEC_BITS, LOG_APPEND_TIME
from bandit_worker.log.kafka.codecs import decompress
from bandit_worker.log.ports import Partition
from bandit_worker.pipeline.ingest.records import CHUNK_BYTES, Records

_OFFSET, _TIME, _KEY_AT, _KEY_SIZE, _VALUE_AT, _VALUE_SIZE, _HEADERS_SIZE = range(7)
_SMALLEST_RECORD = 7
_DAMAGED = -1
# The client's threads empty the processor's cache between chunks, so each costs a worker about 0.5 ms.
_CHUNK_RECORDS = 1 << 14


def unbatch(partition: Partition, data: Bytes, batches: Table, first_offset: int) -> Iterator[Records]:
    """The records from `first_offset` on, a chunk at a time. Raises ValueError if a batch is damaged."""
    for plain, some in _decompressed(data, batches):
        if ((some["count"] < 0) | (some["count"] * _SMALLEST_RECORD > some["end"] - some["start"])).any():
            raise ValueError("its record count is impossible")
        spans = np.empty((7, some["count"].sum()), np.int64)
        count = _locate(plain, some, first_offset, spans)
        if count == _DAMAGED:
            raise ValueError("its records do not fit it")
        offsets, times, key_starts, key_sizes, starts, sizes, header_sizes = spans[:, :count]
        values, keys = Slices(plain, starts, sizes), Slices(plain, key_starts, key_sizes)
        headers = Slices(plain, starts + sizes, header_sizes)
        yield from Records(*partition, values, offsets, times, keys, headers).chunks(_CHUNK_RECORDS)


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


@kernel
def _locate(data: Bytes, batches: Table, first_offset: int, spans: Ints) -> int:
    count = 0
    for batch in batches:
        at = batch["start"]
        for _ in range(batch["count"]):
            size, at = read_zigzag(data, at, batch["end"])
            if not 0 < size <= batch["end"] - at:
                return _DAMAGED
            end = at + size
            time_delta, at = read_zigzag(data, at + 1, end)
            offset_delta, at = read_zigzag(data, at, end)
            key_size, key_at = read_zigzag(data, at, end)
            if not -1 <= key_size <= end - key_at:
                return _DAMAGED
            value_size, value_at = read_zigzag(data, key_at + max(key_size, 0), end)
            if value_size < -1 or max(value_size, 0) > end - value_at:
                return _DAMAGED
            at, span = end, spans[:, count]
            time_ms = (
                batch["max_time_ms"]
                if batch["attributes"] & LOG_APPEND_TIME
                else batch["base_time_ms"] + time_delta
            )
            span[_TIME] = min(time_ms, FOREVER // MILLISECOND) * MILLISECOND if time_ms >= 0 else NEVER
            span[_OFFSET] = batch["base_offset"] + offset_delta
            span[_KEY_AT], span[_KEY_SIZE] = key_at, key_size
            span[_VALUE_AT], span[_VALUE_SIZE] = value_at, max(value_size, 0)
            span[_HEADERS_SIZE] = end - value_at - max(value_size, 0)
            count += span[_OFFSET] >= first_offset
        if at != batch["end"]:
            return _DAMAGED
    return count
