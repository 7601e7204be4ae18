"""Builds record batches, without Python for each record."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bandit_worker.columns.kernel import Bytes, Table, kernel
from bandit_worker.columns.memory import copy_bytes
from bandit_worker.columns.slices import runs
from bandit_worker.columns.varints import write_zigzag, zigzag_size
from bandit_worker.log.kafka.private.producing import fill_batch
from bandit_worker.log.kafka.producer import BATCH_BYTES, empty_batch

# Where a record's parts are in a buffer. An empty key is sent as null, and a time of -1 is no time at all.
# Headers are in Kafka's own encoding, or empty.
OUTGOING_FIELDS = ("key_at", "key_size", "value_at", "value_size", "headers_at", "headers_size", "time_ms")
_MOST_FRAMING_BYTES = 32


def rebatch(data: Bytes, records: Table) -> Iterator[Any]:
    """Batches for `KafkaWriter.send_batch`, in order."""
    sizes = records["key_size"] + records["value_size"] + records["headers_size"] + _MOST_FRAMING_BYTES
    for run in runs(sizes, BATCH_BYTES, len(records)):
        body, some = np.empty(sizes[run].sum(), np.uint8), records[run]
        size, times_ms = _frame(data, some, body), some["time_ms"]
        fill_batch(batch := empty_batch(), body[:size].data, len(some), int(times_ms[0]), int(times_ms.max()))
        yield batch


@kernel
def _frame(data: Bytes, records: Table, body: Bytes) -> int:
    """Message format 2, with no attributes. Returns the size."""
    at = 0
    for index, record in enumerate(records):
        key_size, value_size = record["key_size"], record["value_size"]
        time_delta, stated_key_size = record["time_ms"] - records[0]["time_ms"], key_size or -1
        size = 1 + key_size + value_size + max(record["headers_size"], 1)
        for number in (time_delta, index, stated_key_size, value_size):
            size += zigzag_size(number)
        for number in (size, 0, time_delta, index, stated_key_size):
            at = write_zigzag(body, at, number)
        copy_bytes(body, at, data, record["key_at"], key_size)
        at = write_zigzag(body, at + key_size, value_size)
        copy_bytes(body, at, data, record["value_at"], value_size)
        at += value_size
        copy_bytes(body, at, data, record["headers_at"], record["headers_size"])
        at = at + record["headers_size"] if record["headers_size"] else write_zigzag(body, at, 0)
    return at
