"""Converts a log of the Open Bandit Dataset (Saito et al., 2020) into a recording."""

import hashlib
import shutil
import time
from itertools import islice
from pathlib import Path

import polars as pl

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.arm_table import for_arms, read_arm_features
from bandit_worker.offline.recordings.importers.importing import Imported, new_recording, write_config
from bandit_worker.offline.recordings.readers.delimited import HEADER_WITHIN_LINES, find_header, plain_name
from bandit_worker.offline.recordings.readers.lines import read_lines
from bandit_worker.offline.recordings.readers.spelling import as_numbers
from bandit_worker.pipeline.ingest.decoder import Decoder

_REQUIRED = ("timestamp", "item_id", "position", "click", "propensity_score")
_ITEMS_FILE = "item_context.csv"


def import_obd(file: Path, folder: Path, on_progress: OnProgress = ignore_progress) -> Imported:
    with new_recording(folder, "Open Bandit Dataset") as draft:
        if (items := file.with_name(_ITEMS_FILE)).exists():
            shutil.copyfile(items, draft / _ITEMS_FILE)
        try:
            imported = _convert(file, _scan(file), draft, on_progress)
        except pl.exceptions.PolarsError as error:
            raise BanditError(f"{file} cannot be read as UTF-8 CSV: {str(error).splitlines()[0]}") from None
    return imported


def _scan(file: Path) -> pl.LazyFrame:
    """The needed columns as text, and each row's line number."""
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
        head = list(islice(iter(lambda: text.readline(1 << 16), ""), HEADER_WITHIN_LINES))
    if header := find_header(head, _REQUIRED):
        number, names = header.lines_above, list(map(plain_name, header.names))
        wanted = [name for name in names if name in _REQUIRED or name.startswith("user_feature_")]
        if len(set(wanted)) < len(wanted):
            raise BanditError(f"{file}: the header on line {number + 1} names a column twice. Remove one.")
        rows = pl.scan_csv(
            file,
            separator=header.separator,
            eol_char="\r" if head[number].endswith("\r") else "\n",
            skip_lines=number,
            infer_schema=False,
            glob=False,
        )
        columns = [
            pl.nth(names.index(name)).str.strip_chars().replace("", None).alias(name) for name in wanted
        ]
        numbered = rows.select(columns).with_row_index("line", number + 2)
        return numbered.filter(pl.any_horizontal(pl.col(wanted).is_not_null()))
    raise BanditError(
        f"{file} is not an Open Bandit Dataset log: "
        f"no line near its top names the columns {', '.join(_REQUIRED)}. "
        "Give a file such as random/all/all.csv, saved as UTF-8."
    )


def _check(file: Path, log: pl.DataFrame, numbers: pl.DataFrame) -> None:
    is_probability = numbers["propensity_score"].is_between(0, 1, "right")
    expectations = {
        "timestamp": (log["timestamp"].is_not_null(), "a time"),
        "item_id": (numbers["item_id"] % 1 == 0, "a whole number"),
        "position": (numbers["position"] % 1 == 0, "a whole number"),
        "click": (numbers["click"].is_in([0.0, 1.0]), "0 or 1"),
        "propensity_score": (is_probability, "a number above 0 and at most 1"),
    }
    if log.is_empty():
        raise BanditError(f"{file} has a header but no rows.")
    for name, (is_right, expected) in expectations.items():
        for line, value in log.filter(~is_right.fill_null(False)).select("line", name).head(1).rows():
            raise BanditError(f"{file}, line {line}: {name} is {value or ''!r:.80}, but must be {expected}.")


def _items(file: Path, arms: list[str]) -> pl.DataFrame:
    """Each arm's features, from the table beside the log."""
    table = read_arm_features(file.parent) if file.with_name(_ITEMS_FILE).exists() else None
    return pl.DataFrame() if table is None else for_arms(table, arms).select(pl.col("^item_feature_.*$"))


def _convert(file: Path, rows: pl.LazyFrame, folder: Path, on_progress: OnProgress) -> Imported:
    on_progress(f"Reading {file.name}", 0)
    log = rows.collect(engine="streaming")
    on_progress(f"Reading {file.name}", 1)
    numbers = pl.DataFrame([as_numbers(log[name]) for name in _REQUIRED if name != "timestamp"])
    _check(file, log, numbers)
    arm = numbers["item_id"].cast(pl.Int64)
    # The rows have no ids. A prefix keeps different logs apart on one topic.
    first_rows = log.head(100).select("timestamp", arm.head(100)).rows()
    prefix = hashlib.sha256(str(first_rows).encode()).hexdigest()[:8]
    log = log.with_columns(impression_id=pl.format(prefix + "-{}", pl.int_range(pl.len())))
    features = sorted(name for name in log.columns if name.startswith("user_feature_"))
    arms = [str(item) for item in arm.unique().sort()]
    items = _items(file, arms)
    log.select(
        "impression_id",
        "timestamp",
        arm.cast(pl.String).alias("arm"),
        numbers["position"].cast(pl.Int64),
        numbers["propensity_score"].alias("propensity"),
        *([pl.struct(features).alias("context")] if features else []),
        *([items.to_struct("arm_features").gather(arm.rank("dense") - 1)] if items.width else []),
    ).write_ndjson(folder / "impressions.jsonl")
    # The log does not say when a click came, so it takes its impression's time.
    clicks = log.filter(numbers["click"] == 1).select("impression_id", "timestamp")
    clicks.write_ndjson(folder / "clicks.jsonl")

    values = {name: log[name].drop_nulls().unique().to_list() for name in features}
    notes = write_config(folder, "obd", arms, values, {each.name: each.dtype.is_numeric() for each in items})
    decoder = Decoder(Config.from_table({"experiments": {"obd": {}}}))
    for records in read_lines(folder / "impressions.jsonl", on_progress):
        for letter in decoder.decode("impressions", 0, records, time.time_ns() // 1000)[1]:
            reason = letter.reason
            if "time_format" in reason:  # an import has no config to set it in
                reason = f"{reason.partition(';')[0]}; write the times in ISO 8601, as in 2019-11-24 09:00:00"
            raise BanditError(f"{file}, line {log['line'][letter.offset - 1]}: {reason}.")
    return Imported(len(log), len(clicks), notes)
