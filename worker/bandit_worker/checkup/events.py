"""What a sample says about the events: how they map, and what would be rejected."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bandit_worker.checkup.finding import Finding
from bandit_worker.checkup.rejections import Rejections
from bandit_worker.checkup.timing import disorder_findings, join_findings
from bandit_worker.config import Config
from bandit_worker.ingest.decoder import Decoder
from bandit_worker.ingest.records import Records, Rows
from bandit_worker.ingest.validate import InvalidRecordError, parse_object, validate
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import ID_PART_SEPARATOR, STREAMS, Stream
from bandit_worker.units import NEVER

_SHOWN_NAMES = 12


class Sample(NamedTuple):
    chunks: list[tuple[int, Records]]
    """Each with its source."""
    cut_sources: set[int]
    """Those that hold earlier records too."""


def sample_findings(config: Config, sample: Sample, now: int) -> Iterator[Finding]:
    decoder, pieces = Decoder(config), []
    rejections = {stream: Rejections() for stream in STREAMS}
    examples: dict[Stream, bytes] = {}
    for source, records in sample.chunks:
        rows, letters = decoder.decode_topic(source, records, now)
        pieces.append(rows)
        for letter in letters:
            rejections[letter.stream].add(letter)
        for stream, table in zip(STREAMS, (rows.impressions, rows.clicks), strict=True):
            if len(table):
                examples[stream] = records.values[records.offsets.searchsorted(table["offset"][-1])]
    rows = Rows.merge(pieces)
    invalid = np.bincount(rows.invalid["stream"], minlength=len(STREAMS)).tolist()
    for stream, table, bad in zip(STREAMS, (rows.impressions, rows.clicks), invalid, strict=True):
        yield _verdict(stream, len(table), bad)
        for count, letter in rejections[stream].commonest():
            yield from _rejection(count, letter)
        if stream in examples:
            yield from _mapping(config, stream, examples[stream])
    yield from _arms(config, rows)
    if len(rows.impressions) and len(rows.clicks):
        starts = [
            rows.impressions["time"][rows.impressions["source"] == source][:100]
            for source in sample.cut_sources
        ]
        yield from join_findings(
            rows, max((int(np.median(each)) for each in starts if len(each)), default=NEVER)
        )
    if len(rows.impressions) or len(rows.clicks):
        yield from disorder_findings(rows, config)


def _verdict(stream: Stream, valid: int, invalid: int) -> Finding:
    if not valid + invalid:
        return Finding("note", f"There are no {stream} to sample yet.")
    text = f"Of the last {valid + invalid:,} {stream}, {valid:,} are valid and {invalid:,} would be rejected."
    return Finding("problem" if invalid > valid else "note" if invalid else "ok", text)


def _key_paths(event: object, prefix: str = "") -> Iterator[str]:
    if isinstance(event, dict):
        for key, value in event.items():
            yield from _key_paths(value, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix(".")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(name[:60] for name in names[:_SHOWN_NAMES]) + more


def _rejection(count: int, letter: DeadLetter) -> Iterator[Finding]:
    yield Finding("", f"{count:,} like partition {letter.partition}, offset {letter.offset}: {letter.reason}")
    if "Field required" in letter.reason:
        try:
            paths = list(_key_paths(parse_object(letter.value.to_bytes())))
        except InvalidRecordError:
            return
        yield Finding(
            "",
            f"  It has {_some(paths) or 'no fields'}. Map them in "
            f"[fields.{letter.stream.removesuffix('s')}].",
        )


def _mapping(config: Config, stream: Stream, value: bytes) -> Iterator[Finding]:
    paths = config.fields.paths(stream)
    for field, found in validate(value, stream, paths, config.feature_names).model_dump(mode="json").items():
        place = " + ".join(map(".".join, paths[field]))
        if isinstance(found, str):
            found = found.replace(ID_PART_SEPARATOR, " + ")
        if found is not None:
            yield Finding("", f"{field:<15} from {place:<24} {json.dumps(found, ensure_ascii=False):.80}")
        elif field == "timestamp":
            yield Finding("", f"{field:<15} from the Kafka record, since the event has no {place or 'time'}")
        elif place and place != field:
            yield Finding("", f"{field:<15} from {place:<24} absent in this event")


def _arms(config: Config, rows: Rows) -> Iterator[Finding]:
    seen = defaultdict(list)
    for experiment, arm in sorted(rows.names.values()):
        seen[experiment].append(arm)
    for experiment, arms in seen.items():
        yield Finding("ok", f"{experiment} has impressions of {len(arms):,} arms: {_some(arms)}.")
        listed = set(config.experiments[experiment].arms or arms)
        if unlisted := [arm for arm in arms if arm not in listed]:
            yield Finding("note", f"These are not in its `arms`, and would get weight 0: {_some(unlisted)}.")
