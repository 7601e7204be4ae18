"""Copies the topics to disk."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from bandit_worker.config import Config
from bandit_worker.config.durations import parse_time_or_age
from bandit_worker.core.errors import BanditError
from bandit_worker.core.units import MILLISECOND, from_datetime
from bandit_worker.log.kafka.reader import BatchReader
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.ports import Partition
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.metadata import METADATA_FILE, POLICIES, Metadata, TopicSpan
from bandit_worker.offline.recordings.readers.parts import as_frame, find_parts, write_part
from bandit_worker.offline.recordings.readers.topics import SpanReader, partitions_of, topic_spans
from bandit_worker.offline.recordings.schemas import SchemaRecorder
from bandit_worker.pipeline.ingest.records import Records

_OFFSETS = re.compile(r"(?:([\w.-]+)(?::(\d+))?=)?(\d*)\.\.(\d*)")
PART_BYTES = 16 << 20


@dataclass(frozen=True)
class Bounds:
    """Which offsets `record` is asked for."""

    since: str | None = None
    until: str | None = None
    offsets: Sequence[str] = ()


def record(
    config: Config, folder: Path, bounds: Bounds, on_progress: OnProgress = ignore_progress
) -> Metadata:
    """Start a recording, finish an interrupted one, or add what is new to a finished one."""
    is_new = not (folder / METADATA_FILE).exists()
    is_usable = folder.is_dir() and (not any(folder.iterdir()) or Metadata.read(folder).topics)
    if folder.exists() and not is_usable:
        raise BanditError(f"{folder} is not empty, and `record` did not make it. Choose another folder.")
    with KafkaStore(config.kafka) as store:
        held = topic_spans(config, store, with_policies=True)
        metadata = _plan(store, held, bounds)
    if not is_new:
        metadata = _resumed(Metadata.read(folder), metadata, folder)
    todo = _remaining(metadata, held, folder)
    folder.mkdir(parents=True, exist_ok=True)
    metadata.write(folder)
    schemas = SchemaRecorder(config, folder, metadata)
    total, done = max(sum(end - start for start, end in todo.values()), 1), 0
    with BatchReader(config.kafka) as batches:
        reader = SpanReader(batches, todo)
        for role, topic in metadata.topics.items():
            (folder / role).mkdir(exist_ok=True)
            for partition in partitions_of(topic):
                start, end = todo[partition]
                chunks = reader.read(partition)
                chunks = chunks if role == POLICIES else schemas.passing(chunks)
                for offset in _copy(chunks, folder / role, partition.partition, start, end):
                    on_progress("Recording", (done + offset - start) / total)
                done += end - start
    metadata = metadata.model_copy(update={"finished": True})
    metadata.write(folder)
    return metadata


def _copy(chunks: Iterator[Records], folder: Path, partition: int, start: int, end: int) -> Iterator[int]:
    frames: list[pl.DataFrame] = []
    size = 0.0
    for records in chunks:
        frames.append(as_frame(records))
        size, reached = size + frames[-1].estimated_size(), int(records.offsets[-1]) + 1
        if size >= PART_BYTES:
            write_part(folder, partition, start, reached, frames)
            frames, size, start = [], 0, reached
        yield reached
    if start < end:
        write_part(folder, partition, start, end, frames)


def _time_ms(flag: str, text: str) -> int:
    return from_datetime(parse_time_or_age(flag, text)) // MILLISECOND


def _plan(store: KafkaStore, held: dict[str, TopicSpan], bounds: Bounds) -> Metadata:
    spans = partitions_of(*held.values())
    # The policy that was in force at the start was published before it, so all earlier ones are kept.
    names = [topic.name for role, topic in held.items() if role != POLICIES]
    inputs = [at for at in spans if at.topic in names]

    def narrow(at: Partition, first: int = 0, after: int = 2**63) -> None:
        start, end = spans[at]
        start = min(max(start, first), end)
        spans[at] = (start, max(min(end, after), start))

    since = _time_ms("--since", bounds.since) if bounds.since else None
    until = _time_ms("--until", bounds.until) if bounds.until else None
    if since is not None and until is not None and since >= until:
        raise BanditError("--since must be before --until.")
    for at, offset in store.offsets_at(inputs, since).items() if since is not None else ():
        narrow(at, first=offset)
    for at, offset in store.offsets_at(list(spans), until).items() if until is not None else ():
        narrow(at, after=offset)
    ends_together = True
    for text in bounds.offsets:
        if not (match := _OFFSETS.fullmatch(text)) or int(match[3] or 0) > int(match[4] or 2**63):
            raise BanditError(f"--offsets is {text!r}. Write FIRST..END, as in 100..200 or clicks:0=100..")
        chosen = [
            at for at in inputs if match[1] in (None, at.topic) and match[2] in (None, str(at.partition))
        ]
        if not chosen:
            raise BanditError(f"--offsets {text} names no partition of {' or '.join(names)}.")
        for at in chosen:
            narrow(at, int(match[3] or 0), int(match[4] or 2**63))
        ends_together &= not match[4]
    topics = {
        role: topic.model_copy(update={"offsets": [spans[at] for at in partitions_of(topic)]})
        for role, topic in held.items()
    }
    return Metadata(source="Kafka", topics=topics, ends_together=ends_together, finished=False)


def _resumed(before: Metadata, wanted: Metadata, folder: Path) -> Metadata:
    if before.input_ids != wanted.input_ids:
        raise BanditError(f"{folder} is a recording of other topics. Choose another folder.")
    if not before.finished:
        return before
    topics = before.topics | wanted.topics
    for role in before.topics.keys() & wanted.topics.keys():
        old, new = before.topics[role].offsets, wanted.topics[role].offsets
        offsets = [(start, max(end, later)) for (start, end), (_, later) in zip(old, new, strict=False)]
        topics[role] = topics[role].model_copy(update={"offsets": offsets + new[len(old) :]})
    return wanted.model_copy(update={"topics": topics})


def _remaining(
    metadata: Metadata, held: dict[str, TopicSpan], folder: Path
) -> dict[Partition, tuple[int, int]]:
    todo = {}
    for role, topic in metadata.topics.items():
        kept = partitions_of(held[role]) if role in held else {}
        for at, (start, end) in partitions_of(topic).items():
            start = max([start, *(after for _, after, _ in find_parts(folder / role, at.partition))])
            first, after = kept.get(at, (end, end))
            if role == POLICIES:
                start, end = min(max(start, first), end, after), min(end, after)
            elif start < min(first, end):
                raise BanditError(
                    f"Offsets {start} to {first - 1} of {at.topic} (partition {at.partition}) have been "
                    f"deleted, so {folder} would have a gap. Record into another folder."
                )
            todo[at] = (start, end)
    return todo
