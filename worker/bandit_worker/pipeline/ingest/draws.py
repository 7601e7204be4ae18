"""The `SAMPLE_EXTRAS` of impressions. Their ids stand in for chance, so a record reads alike each time."""

import zlib

import numpy as np

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Bytes, Floats, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.tokens import NULL, TEXT, TOKEN, make_tokens
from bandit_worker.pipeline.formats.evidence import SAMPLE_EXTRAS
from bandit_worker.pipeline.ingest.mapper import Events
from bandit_worker.pipeline.ingest.names import write_token
from bandit_worker.pipeline.ingest.sketches import pick_from_sketch

_ONES, _DRAWS = 0xFFFFFFFF, 1 << 53
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), _ONES) ^ _ONES for byte in range(256)])


def draw_extras(events: Events, sketches: Table, rows: Table, which: Ints, scratch: Bytes) -> Floats:
    """For those of the rows, which must be valid. `sketches` has a token for each of `which`."""
    lists, arms = map(
        np.ascontiguousarray, events.eligible or (make_tokens(len(rows), NULL), np.empty(0, TOKEN))
    )
    extras = np.empty((len(which), len(SAMPLE_EXTRAS)))
    _draw(events.text, lists, arms, sketches, rows, which, scratch, extras)
    return extras


@inlined
def _arm_key(data: Bytes, token: Row, scratch: Bytes) -> int:
    crc = _ONES
    for byte in scratch[: write_token(data, token, scratch, 0)]:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ _ONES


@kernel
def _draw(
    data: Bytes,
    lists: Table,
    arms: Table,
    sketches: Table,
    rows: Table,
    which: Ints,
    scratch: Bytes,
    extras: Floats,
) -> None:
    for index, at in enumerate(which):
        row, listed = rows[at], lists[at]
        seed = scramble(row["id_low"] ^ scramble(row["time"] + scramble(row["id_high"])))
        luck, offered, rival = scramble(seed + 1) & _DRAWS - 1, np.nan, np.nan
        if listed["size"]:
            offered = listed["size"]
            rival = _arm_key(data, arms[listed["value"] + luck % listed["size"]], scratch)
        elif sketches[index]["kind"] == TEXT:
            offered, rival = pick_from_sketch(data, sketches[index], luck)
        extras[index, 0], extras[index, 1], extras[index, 2] = (seed & _DRAWS - 1) / _DRAWS, offered, rival
