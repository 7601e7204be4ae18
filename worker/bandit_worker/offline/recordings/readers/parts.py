"""The Parquet files of `record`: each holds a run of one partition's records, byte for byte."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from bandit_worker.columns.slices import Slices
from bandit_worker.core.errors import BanditError
from bandit_worker.core.units import NEVER
from bandit_worker.offline.recordings.series import as_slices
from bandit_worker.pipeline.ingest.records import Records


def find_parts(folder: Path, partition: int) -> list[tuple[int, int, Path]]:
    """Each file's first offset and the one after its last, in order."""
    paths = folder.glob(f"{partition}-{'[0-9]' * 19}-{'[0-9]' * 19}.parquet")
    return sorted((int(path.stem.split("-")[1]), int(path.stem.split("-")[2]), path) for path in paths)


def _text_and_rest(name: str, items: list[bytes]) -> list[pl.Series]:
    """Text, which other tools can search, and beside it the few items that are not UTF-8."""
    raw = pl.Series(f"{name}_bytes", items, pl.Binary)
    try:
        return [raw.cast(pl.String).alias(name), raw.clear(len(raw))]
    except pl.exceptions.PolarsError:
        text = pl.Series(name, [each.decode(errors="replace") for each in items])
        is_text = text.cast(pl.Binary) == raw
        return [text.set(~is_text, None), raw.zip_with(~is_text, raw.clear(len(raw)))]


def as_frame(records: Records) -> pl.DataFrame:
    keys, headers = (each or Slices.nulls(len(records)) for each in (records.keys, records.headers))
    encoded = pl.Series("headers", headers.tolist(), pl.Binary)
    times = pl.Series("timestamp", np.ascontiguousarray(records.times)).replace(NEVER, None)
    return pl.DataFrame(
        [
            pl.Series("partition", np.full(len(keys), records.partition, np.int32)),
            pl.Series("offset", np.ascontiguousarray(records.offsets)),
            times.cast(pl.Datetime("us", "UTC")),
            *_text_and_rest("key", keys.tolist()),
            *_text_and_rest("value", records.values.tolist()),
            pl.Series("has_key", keys.sizes >= 0),
            encoded.zip_with(pl.Series(headers.sizes > 1), encoded.clear(len(encoded))),
        ]
    )


def write_part(folder: Path, partition: int, start: int, end: int, frames: list[pl.DataFrame]) -> None:
    """The write is atomic, so the files' names say where to resume."""
    nothing = as_frame(Records.without_kafka("", [], np.empty(0, np.int64)))
    draft = folder.parent / ".part"
    with draft.open("wb") as file:
        pl.concat([nothing, *frames], rechunk=True).write_parquet(
            file, compression="zstd", compression_level=1
        )
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / f"{partition}-{start:019}-{end:019}.parquet")


def _bytes(frame: pl.DataFrame, name: str) -> Slices:
    if not frame[f"{name}_bytes"].count():
        return as_slices(frame[name])
    whole = pl.coalesce(pl.col(name).cast(pl.Binary), f"{name}_bytes", pl.lit(b""))
    return Slices.of(frame.select(whole).to_series().to_list())


def read_parts(folder: Path, topic: str, partition: int, start: int, end: int) -> Iterator[Records]:
    for first, after, path in find_parts(folder, partition):
        if first != start:
            break
        start = after
        try:
            frame = pl.read_parquet(path, glob=False)
            keys, values = _bytes(frame, "key"), _bytes(frame, "value")
            keys.sizes[~frame["has_key"].to_numpy() if "has_key" in frame.columns else keys.sizes == 0] = -1
            has_headers = "headers" in frame.columns and frame["headers"].count()
            headers = Slices.of(frame["headers"].fill_null(b"").to_list()) if has_headers else None
        except pl.exceptions.PolarsError as error:
            raise BanditError(f"{path} is damaged ({str(error).splitlines()[0]}). Record again.") from None
        offsets = frame["offset"].to_numpy()
        times = frame["timestamp"].to_physical().fill_null(NEVER).to_numpy()
        yield from Records(topic, partition, values, offsets, times, keys, headers).chunks()
    if start < end:
        raise BanditError(
            f"{folder} lacks the file for partition {partition} from offset {start}. Restore it."
        )
