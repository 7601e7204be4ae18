"""Writes a recording to the input topics, as live producers would have."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints
from bandit_worker.config import Config
from bandit_worker.errors import BanditError
from bandit_worker.ingest.decoder import Decoder
from bandit_worker.kafka.store import KafkaStore
from bandit_worker.kafka.topics import TopicPlan, create_topics
from bandit_worker.kafka.writer import KafkaWriter
from bandit_worker.messages.events import STREAMS, Stream
from bandit_worker.recordings.folder import read_lines, stream_file
from bandit_worker.recordings.order import play_times
from bandit_worker.runtime.log import Partition
from bandit_worker.units import micros

_PARTITIONS = 4


class _Lines(NamedTuple):
    values: list[bytes]
    times: Ints
    ids: Ints
    is_valid: Bools


def play(config: Config, folder: Path, append: bool) -> dict[Stream, int]:
    """Returns how many records of each stream were written. Invalid lines are written too."""
    kafka, decoder = config.kafka, Decoder(config)
    files = {stream: stream_file(folder, stream) for stream in STREAMS}
    with KafkaStore(kafka) as store, KafkaWriter(kafka) as writer:
        if not append:
            _refuse_data(store)
        lines = [_read(decoder, stream, files[stream], micros(config.allowed_lateness)) for stream in STREAMS]
        create_topics(store, dict.fromkeys(kafka.input_topics, TopicPlan(_PARTITIONS, {})))
        topics, names = store.topics(kafka.input_topics), (kafka.impressions_topic, kafka.clicks_topic)
        # By id, so that the copies of an event stay in order.
        places = [
            Partition(name, number)
            for name, each in zip(names, lines, strict=True)
            for number in (each.ids % topics[name].partitions).tolist()
        ]
        values = lines[0].values + lines[1].values
        times, is_valid = (
            np.concatenate([each.times for each in lines]),
            np.concatenate([each.is_valid for each in lines]),
        )
        order = np.argsort(times, kind="stable")
        # No partition may get more than max_outage ahead of another, or a running worker stops waiting.
        slices = times[order] // max(micros(config.max_outage) // 2, 1)
        for indexes in np.split(order, np.flatnonzero(np.diff(slices)) + 1):
            for index in indexes.tolist():
                # Today's record time would make a line without a timestamp valid, and wildly so.
                writer.send(places[index], values[index], has_time=bool(is_valid[index]))
            writer.flush()
    return {stream: len(each.values) for stream, each in zip(STREAMS, lines, strict=True)}


def _refuse_data(store: KafkaStore) -> None:
    topics = store.topics(store.kafka.input_topics)
    partitions = [
        Partition(name, number) for name, info in topics.items() for number in range(info.partitions)
    ]
    starts, ends = store.starts(partitions), store.ends(partitions)
    for partition in partitions:
        if ends[partition] > starts[partition]:
            raise BanditError(f"The topic {partition.topic} already holds data. Use --append to add to it.")


def _read(decoder: Decoder, stream: Stream, path: Path, lateness: int) -> _Lines:
    values: list[bytes] = []
    found, now = [np.empty((3, 0), np.int64)], time.time_ns() // 1000
    for records in read_lines(path):
        rows, _ = decoder.decode(stream, 0, records, now)
        valid = rows.impressions if stream == "impressions" else rows.clicks
        found.append(
            np.array(
                [len(values) + records.offsets.searchsorted(valid["offset"]), valid["time"], valid["id_high"]]
            )
        )
        values += records.values
    indexes, valid_times, valid_ids = np.concatenate(found, axis=1)
    ids, is_valid = np.zeros(len(values), np.int64), np.zeros(len(values), np.bool_)
    ids[indexes], is_valid[indexes] = valid_ids, True
    # An invalid line follows the valid one before it.
    return _Lines(values, np.append(0, play_times(valid_times, lateness))[np.cumsum(is_valid)], ids, is_valid)
