"""What a sample says about the records that no mapping wants, and the impressions that were not seen."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from bandit_worker.config.paths import Path, quoted
from bandit_worker.worker.checkup.decoded import DecodedSample
from bandit_worker.worker.checkup.finding import Finding, format_share, keys_of
from bandit_worker.worker.checkup.leaves import Leaves

_MOST_RECORDS, _MOST_BYTES, _SHOWN_PATHS, _SHOWN_VALUES = 2000, 4 << 20, 4, 8


def skipped_findings(decoded: DecodedSample) -> Iterator[Finding]:
    for topic in decoded.config.consumed_topics:
        if skipped := decoded.skipped_count(topic):
            total = decoded.record_count(topic)
            yield Finding(
                "ok" if skipped < total else "note",
                f"{skipped:,} of the last {total:,} records of {topic} ({format_share(skipped, total)}) hold "
                "no event that the config reads, and are skipped.",
            )


def unseen_findings(decoded: DecodedSample) -> Iterator[Finding]:
    rows = decoded.rows
    if not len(rows.unseen):
        return
    never = np.setdiff1d(rows.unseen, rows.impressions["id_low"])
    yield Finding(
        "ok" if len(rows.impressions) else "problem",
        f"{len(rows.unseen):,} impressions have seen: false, and are skipped. {len(never):,} of them have "
        "not been sent again as seen.",
    )
    if lost := int(np.isin(rows.clicks["id_low"], never).sum()):
        yield Finding(
            "problem" if 2 * lost > len(rows.clicks) else "note",
            f"{lost:,} of {len(rows.clicks):,} clicks are on impressions that were never marked as seen, so "
            "they would be orphans. Mark each when it comes into view, whether or not it is clicked.",
        )


def seen_values(decoded: DecodedSample, topic: str, test: Path) -> Iterator[Finding]:
    """What the newest records have where a test looks."""
    starts = {".".join(map(quoted, chain)) for chain in test.chains()}
    insides = tuple(start + mark for start in starts for mark in ".[")
    counts, root = defaultdict[str, Counter[str]](Counter), {}
    for parsed, _ in decoded.roots(topic, _MOST_RECORDS, _MOST_BYTES):
        for path, value in Leaves(root := parsed.root).values.items():
            if path in starts or path.startswith(insides):
                counts[path][json.dumps(value, ensure_ascii=False)[:60]] += 1
    # Of a list of names and values, the test means the name that it has.
    paths = sorted(counts, key=lambda path: not all(name in test.text for name in path.split("'")[1::2]))
    for path in paths[:_SHOWN_PATHS]:
        values = ", ".join(f"{value} ({count:,})" for value, count in counts[path].most_common(_SHOWN_VALUES))
        more = len(counts[path]) - _SHOWN_VALUES
        yield Finding("", f"  {path:.200} is {values}{f' and {more:,} more' if more > 0 else ''}.")
    if not paths:
        yield Finding("", f"  The records have nothing there. One has {keys_of(root)}.")
