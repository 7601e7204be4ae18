"""Writes a recording to the input topics, as live producers would have."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Table, as_bytes, concatenate, table_type
from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.core.units import MILLISECOND, SECOND, micros
from bandit_worker.log.kafka.rebatch import OUTGOING_FIELDS, rebatch
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.folder import RecordedInput, open_recording
from bandit_worker.offline.recordings.order import sort_keys
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.ingest.records import Records, Rows

# Events that have no time of their own keep their old record time, which retention would soon delete.
_NEW_TOPIC = TopicPlan(4, {"retention.ms": "-1"})
_LINE = table_type("topic", "time", "id", *OUTGOING_FIELDS)
_NO_TIME, _NOW = -1, -2
_STEP_ROWS, _STEP_S, _STEP_BYTES = 50_000, 0.02, 16 << 20


def play(
    config: Config,
    folder: Path,
    append: bool = False,
    speed: float | None = None,
    on_invalid: Callable[[DeadLetter], None] = lambda _: None,
    on_progress: OnProgress = ignore_progress,
) -> dict[str, int]:
    """Returns how many records each topic got. Invalid ones are written too.

    With a `speed`, it keeps that multiple of the recorded pace.
    """
    kafka, recording = config.kafka, open_recording(config, folder, on_progress)
    driver = Driver(config, learns=False, find_schemas=recording.find_schemas)
    names, data = config.consumed_topics, bytearray()
    with KafkaStore(kafka) as store, KafkaWriter(kafka) as writer:
        if not append:
            _refuse_data(store, names)
        lines = concatenate([_read(driver, each, data, on_invalid) for each in recording.inputs], _LINE)
        create_topics(store, dict.fromkeys(names, _NEW_TOPIC))
        topics, written = store.topics(names), 0
        widths = [(name, topics[name].partitions) for name in names]
        for step in _steps(lines, micros(config.max_outage), speed):
            _send(writer, widths, as_bytes(memoryview(data)), lines.take(step))
            written += len(step)
            on_progress("Playing", written / len(lines))
    counts = np.bincount(lines["topic"], minlength=len(names)).tolist()
    return dict(zip(names, counts, strict=True))


def _send(writer: KafkaWriter, widths: list[tuple[str, int]], data: Bytes, lines: Table) -> None:
    """`widths` has each topic's name and its number of partitions."""
    lines["time_ms"][lines["time_ms"] == _NOW] = time.time_ns() // 1_000_000
    for index, (topic, width) in enumerate(widths):
        # By id, so that the copies of an event stay in order.
        numbers = np.where(lines["topic"] == index, lines["id"] % width, -1)
        for number in np.flatnonzero(np.bincount(numbers + 1)[1:]).tolist():
            for batch in rebatch(data, lines.take(np.flatnonzero(numbers == number))):
                writer.send_batch(topic, number, batch)
    writer.flush()


def _steps(lines: Table, outage: int, speed: float | None) -> Iterator[Ints]:
    """Runs of lines that may be written in any order, each when it is due."""
    order = np.argsort(lines["time"], kind="stable")
    sizes = lines["key_size"] + lines["value_size"] + lines["headers_size"]
    times, bytes_until = lines["time"][order], sizes[order].cumsum()
    # A longer silence is cut short, or one wild timestamp would hold everything up for years.
    due_s = np.diff(times, prepend=times[:1]).clip(max=outage).cumsum() / (SECOND * (speed or np.inf))
    start, began_s = 0, time.monotonic()
    while start < len(order):
        time.sleep(max(began_s + due_s[start] - time.monotonic(), 0))
        end = min(
            start + _STEP_ROWS,
            int(bytes_until.searchsorted(bytes_until[start] + _STEP_BYTES, "right")),
            # No partition may get more than max_outage ahead of another, or a running worker stops waiting.
            int(times.searchsorted(times[start] + outage // 2, "right")),
            int(due_s.searchsorted(time.monotonic() - began_s + _STEP_S, "right")),
        )
        yield order[start:end]
        start = end


def _refuse_data(store: KafkaStore, names: tuple[str, ...]) -> None:
    for partition, (start, end) in store.spans(names).items():
        if end > start:
            raise BanditError(f"The topic {partition.topic} already holds data. Use --append to add to it.")


def _place(lines: Table, records: Records, rows: Rows) -> None:
    """A record goes by the first of its events. It keeps its record time if any of them needs that."""
    offsets, times, ids = (
        np.append(rows.impressions[name], rows.clicks[name]) for name in ("offset", "time", "id_high")
    )
    at = records.offsets.searchsorted(offsets)
    lines["time"][at[::-1]], lines["id"][at[::-1]] = times[::-1], ids[::-1]  # the last one assigned holds
    has_own_times = lines["time"] != _NO_TIME
    has_own_times[at[times == records.times[at]]] = False
    lines["time_ms"][has_own_times] = _NOW


def _read(
    driver: Driver, recorded: RecordedInput, data: bytearray, on_invalid: Callable[[DeadLetter], None]
) -> Table:
    """Adds the keys, values and headers to `data`, and returns a line for each record."""
    config, now, chunks = driver.config, time.time_ns() // 1000, []
    name, *others = dict.fromkeys(config.mappings[each].topic for each in recorded.mappings)
    if others:
        raise BanditError(
            f"The recording has the events of {name} and {others[0]} in the same records, which can go to "
            "only one topic. Give both the same name in the config."
        )
    topic = config.consumed_topics.index(name)
    for records in recorded.read():
        rows, letters = driver.decode(recorded.mappings, recorded.input_id, records, now)
        chunk = np.zeros(len(records.values), _LINE)
        # Today's record time would make a line without a timestamp valid, and wildly so.
        chunk["topic"], chunk["time"] = topic, _NO_TIME
        chunk["time_ms"] = np.maximum(records.times // MILLISECOND, _NO_TIME)
        _place(chunk, records, rows)
        chunks.append(chunk)
        for part, items in (("key", records.keys), ("value", records.values), ("headers", records.headers)):
            if items:
                first, sizes = items.starts.min(), items.sizes.clip(0)
                chunk[f"{part}_at"], chunk[f"{part}_size"] = len(data) + items.starts - first, sizes
                data += items.data[first : (items.starts + sizes).max()].data
        for letter in letters:
            on_invalid(letter)
    lines = concatenate(chunks, _LINE)
    is_valid = lines["time"] != _NO_TIME
    times = sort_keys(lines["time"][is_valid], micros(config.allowed_lateness))
    # An invalid line follows the valid one before it.
    lines["time"] = np.append(times[0] if len(times) else 0, times)[np.cumsum(is_valid)]
    return lines
