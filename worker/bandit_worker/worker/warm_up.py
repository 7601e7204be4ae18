"""Gets the process ready to work fast, before anyone is waiting on it."""

import ctypes
import gc
import platform

import numpy as np
from kafka.record import MemoryRecordsBuilder

from bandit_worker.columns.grouping import Splitter
from bandit_worker.columns.kernel import as_bytes
from bandit_worker.columns.packing import pack, unpack
from bandit_worker.columns.slices import Slices
from bandit_worker.config import Config
from bandit_worker.core.schemas import Schema
from bandit_worker.log.kafka.batches import find_batches
from bandit_worker.log.kafka.unbatch import unbatch
from bandit_worker.log.ports import Partition
from bandit_worker.pipeline.engine import Engine
from bandit_worker.pipeline.formats.inputs import input_id_of, topic_ids
from bandit_worker.pipeline.formats.shuffle import INVALID_ROW, id_of_unit
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.headers import encode_headers
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.join.memory import Memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_YOUNG_COLLECTIONS_PER_FULL = 1000  # with thousands of policies held, a full one stops the loop for a second
_SCHEMAS = {
    "id 2": Schema("AVRO", '{"type": "record", "name": "A", "fields": [{"name": "arm", "type": "int"}]}'),
    # `message A { int32 arm = 1; }` as a descriptor, so that starting needs no protoc.
    "id 3": Schema("PROTOBUF", "CgFhIhAKAUESCwoDYXJtGAEgASgFYgZwcm90bzM="),
}


def keep_freed_memory() -> None:
    """By default glibc hands each large buffer back to the system, and every fetch pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_ARENA_MAX, 1)  # or each of the Kafka client's threads keeps what it has freed to itself


def warm_up(config: Config) -> None:
    """Compile the kernels, or load them from the cache."""
    builder = MemoryRecordsBuilder(magic=2, compression_type=0, batch_size=1000)
    builder.append(0, None, b"{}")
    builder.close()
    data = as_bytes(bytes(builder.buffer()))
    list(unbatch(Partition("", 0), data, find_batches(data), 0))
    unpack(bytes(pack(np.zeros((2, 2), np.int64))), 2, 2)
    splitter = Splitter(INVALID_ROW, "id_high", 2)
    splitter.add(np.zeros(2, INVALID_ROW))
    splitter.parts()

    policies = {
        each.policy: {"policy": each.policy, "features": {"n": "category" if each.discovers else "number"}}
        for each in config.experiments.values()
    }
    policies["adaptive"] = {}  # every policy's estimate of regret may need it
    engine = Engine(Config.from_table({"experiments": policies}))
    for name in policies:
        events = [
            {"impression_id": f"{name}{n}", "experiment": name, "arm": n % 2, "timestamp": 10**9 + n}
            | {"context": {"n": str(n)}}
            for n in range(4)
        ]
        engine.process(clicks=events)
        engine.process(impressions=events[:2])
        engine.process(impressions=events[2:])
    engine.status()
    Slices.of([b"{}"]).tolist()
    warm_up_decoder(config)
    warm_up_units(config)
    memory = Memory(spare_entries=0)
    memory.restore(memory.export(np.arange(0)), 1)
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    gc.freeze()  # what was loaded stays for good, so the collector need never look at it again


def warm_up_units(config: Config) -> None:
    """If it has an experiment by unit: a window that earns a click with both ids, and is withdrawn."""
    if any(each.is_by_unit for each in config.experiments.values()):
        engine = Engine(Config.from_table({"experiments": {"x": {"attribution": "unit"}, "y": {}}}))
        for time in (10**9 + 1, 10**9):
            events = [
                {"impression_id": 1, "unit_id": n, "experiment": "x", "arm": 1, "timestamp": time}
                for n in (1, 2)
            ]
            engine.process(events, events)
        id_of_unit(1)


def warm_up_decoder(config: Config) -> None:
    """The kernels that this config's paths and formats need. Raises `ConfigError` for a bad schema_file."""
    values, headers = [b"{}", b"\0\0\0\0\1{}", b"\2"], [b"\0", b"\0", encode_headers([("", None)])]
    if config.registry:
        values += [b"\0\0\0\0\2\2", b"\0\0\0\0\3\0\10\1", b"\2"]
        headers += [b"\0", b"\0", encode_headers([("apicurio.value.globalId", bytes(8))])]
    numbers = np.arange(len(values))
    records = Records("", 0, Slices.of(values), numbers, numbers, *[Slices.of(headers)] * 2)
    decoder = Decoder(config, find_schemas=lambda _: _SCHEMAS)
    for topic_id in topic_ids(config).values():
        for chunk in (records, *records.chunks(1)):  # to numba, a column of one row is of another type
            decoder.decode_topic(input_id_of(topic_id), chunk, 0)
