"""A recording is a folder with one JSON Lines file for each stream."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from bandit_worker.errors import BanditError
from bandit_worker.ingest.records import CHUNK_BYTES, Records
from bandit_worker.messages.events import Stream
from bandit_worker.messages.versioned import Versioned

ABOUT_FILE = "recording.json"
_SUFFIXES = (".jsonl", ".ndjson", ".json")


class About(Versioned):
    """Written beside the events of a recording that the worker made."""

    complete: bool
    """Whether every click on these impressions is here, so that no window is still open."""
    source: str


def stream_file(folder: Path, stream: Stream) -> Path:
    if not folder.is_dir():
        raise BanditError(
            f"{folder} is not a folder. A recording is a folder with impressions.jsonl and clicks.jsonl."
        )
    named = sorted(path for path in folder.iterdir() if path.name.lower().startswith(f"{stream}."))
    readable = [path for path in named if path.suffix.lower() in _SUFFIXES]
    if len(readable) > 1:
        raise BanditError(f"{folder} has both {readable[0].name} and {readable[1].name}. Keep one.")
    if named and not readable:
        raise BanditError(
            f"{named[0]} is in a format that is not supported yet. Save it as {stream}.jsonl (JSON Lines)."
        )
    if not readable:
        raise BanditError(f"{folder} has no {stream}.jsonl. It may be empty, but it must be there.")
    return readable[0]


def read_lines(path: Path) -> Iterator[Records]:
    """The lines that are not blank, with their numbers as offsets."""
    with path.open("rb") as file:
        start = file.peek()
        if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in start[:2]:
            raise BanditError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        first_line = start.removeprefix(BOM_UTF8).lstrip().split(b"\n")[0].strip()
        if first_line.startswith(b"[") or first_line == b"{" or b"}\r{" in first_line:
            raise BanditError(
                f"{path} does not have one JSON object on each line. Convert it, for example with "
                "`jq -c '.[]'` if it is an array, or else with `jq -c .`."
            )
        file.seek(len(BOM_UTF8) if start.startswith(BOM_UTF8) else 0)
        number = 1
        while lines := list(map(bytes.strip, file.readlines(CHUNK_BYTES))):
            numbers = number + np.flatnonzero(np.fromiter(map(bool, lines), np.bool_, len(lines)))
            number += len(lines)
            if len(numbers):
                yield Records.without_kafka(path.name, list(compress(lines, lines)), numbers)
