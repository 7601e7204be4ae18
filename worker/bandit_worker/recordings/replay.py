"""Runs the worker's logic over a recording."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bandit_worker.config import Config
from bandit_worker.engine import Engine
from bandit_worker.ingest.decoder import Decoder
from bandit_worker.ingest.records import Rows
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import STREAMS, Stream
from bandit_worker.messages.status import Status
from bandit_worker.recordings.folder import read_lines, stream_file
from bandit_worker.recordings.order import play_times
from bandit_worker.units import micros

_BATCH_ROWS = 1 << 16


def replay(config: Config, folder: Path, on_invalid: Callable[[DeadLetter], None]) -> Status:
    files = {stream: stream_file(folder, stream) for stream in STREAMS}
    decoder, now, chunks = Decoder(config), time.time_ns() // 1000, []
    for source, stream in enumerate(STREAMS):
        for records in read_lines(files[stream]):
            rows, letters = decoder.decode(stream, source, records, now)
            chunks.append(rows)
            for letter in letters:
                on_invalid(letter)
    everything = Rows.merge(chunks)
    chunks.clear()
    engine = Engine(config)
    for batch in _in_time_order(everything, micros(config.allowed_lateness)):
        for letter in engine.process_rows(batch):
            on_invalid(letter)
    return engine.status()


def _in_time_order(rows: Rows, lateness: int) -> Iterator[dict[Stream, Rows]]:
    times = np.concatenate([play_times(table["time"], lateness) for table in (rows.impressions, rows.clicks)])
    order = np.argsort(times, kind="stable")
    held = {each.offset: each for each in rows.held_letters}
    for start in range(0, max(len(order), 1), _BATCH_ROWS):
        batch = order[start : start + _BATCH_ROWS]
        is_click = batch >= len(rows.impressions)
        shown, clicks = (
            rows.impressions.take(batch[~is_click]),
            rows.clicks.take(batch[is_click] - len(rows.impressions)),
        )
        names = {key: rows.names[key] for key in np.unique(shown["arm"]).tolist()}
        letters = [held[offset] for offset in clicks["offset"][clicks["reward"] < 0].tolist()]
        yield {
            "impressions": Rows(
                impressions=shown,
                contexts=rows.contexts[batch[~is_click]],
                names=names,
                invalid=rows.invalid[: 0 if start else None],
            ),
            "clicks": Rows(clicks=clicks, held_letters=letters),
        }
