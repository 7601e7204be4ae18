"""What a shard stores, so that the shuffle topic behind it can be deleted."""

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, table_type
from bandit_worker.core.units import MILLISECOND
from bandit_worker.pipeline.formats import shuffle
from bandit_worker.pipeline.formats.envelope import Format, with_columns
from bandit_worker.pipeline.formats.inputs import inputs_from_version_1
from bandit_worker.pipeline.formats.shuffle import CLICK_ROW, IMPRESSION_ROW

# In order of id. Rows below `next_offset` have been applied; it is -1 until the input's first round.
# `listed_at` is the event time at which a worker's config was last known to have its topic.
INPUT = table_type("input_id", "listed_at", "next_offset", "watermark", "max_event_time", "is_complete")
PLACEMENT = table_type("arm", "window", "reward_code", "position", "flags", "unit_experiment", "watch")
# Each metric that a placement's `watch` stands for.
WATCHED = table_type("watch", "reward_code")
# An impression's `reference` is the number of its placement. A dedup entry's is the low bits of its
# impression's id, and its `time` may be the bits of an amount.
STORED_ENTRY = table_type("id_low", "time", "id_high", "expiry_s", "reference", "is_clicked", "is_dedup")
REFERENCE_BITS = (1 << 29) - 1

# The rows of two journals. A later one with the same `serial` replaces an earlier.
_JOURNALED = ("serial", "is_unsaved")
# An exposure that opened no window. `crossed` is its window's arm if that is another, and else 0.
# If it has opened one since, its `unit_experiment` is 0.
REPEAT = table_type("id_low", "id_high", "time", "arm", "flags", "unit_experiment", "crossed", *_JOURNALED)
# A click by unit, with the number of windows in which it had each of these outcomes.
UNIT_CLICK = np.dtype(CLICK_ROW.descr + table_type("accepted", "duplicate", "invalid", *_JOURNALED).descr)


def _no_rows() -> Table:
    return np.empty(0, CLICK_ROW)


class ShardPosition(msgspec.Struct):
    offset: int
    """How many messages have been applied."""
    watermark: int
    inputs: Table = msgspec.field(name="sources")
    last_clicks: dict[int, dict[int, int]] = {}
    """By metric and input, the time of the last click."""


class Entries(msgspec.Struct):
    """Some of a shard's memory. It stays encoded until it is needed, since it is then a third the size."""

    table: Table
    placements: Table
    contexts: Floats
    units: Ints = msgspec.field(default_factory=lambda: np.empty(0, np.int64))
    """Empty unless an event has had one."""


ENTRIES = Format[Entries]("entries", Entries)


class JournalRows(msgspec.Struct):
    rows: Table
    next_serial: int = 0


class UnitState(msgspec.Struct):
    """What attribution by unit keeps besides the windows."""

    repeats: JournalRows = msgspec.field(default_factory=lambda: JournalRows(np.empty(0, REPEAT)))
    clicks: JournalRows = msgspec.field(default_factory=lambda: JournalRows(np.empty(0, UNIT_CLICK)))
    debt: int = 0
    heavy_units: list[int] = []
    postponed: Table = msgspec.field(default_factory=lambda: np.empty(0, IMPRESSION_ROW))

    def __len__(self) -> int:
        return len(self.repeats.rows) + len(self.clicks.rows) + len(self.postponed)


class Checkpoint(msgspec.Struct):
    """A shard's state at `start`. It may leave out entries and journal rows that are as in the one before."""

    start: ShardPosition
    entries: list[bytes] = []
    live_entries: int = 0
    """Including those left out."""
    waiting: Table = msgspec.field(default_factory=_no_rows)
    letters: list[shuffle.HeldLetter] = []
    early: list[shuffle.EarlyImpression] = []
    given_up: dict[str, int] = {}
    rules: shuffle.Rules = {}
    watched: Table = msgspec.field(default_factory=lambda: np.empty(0, WATCHED))
    units: UnitState = msgspec.field(default_factory=UnitState)

    # Version 1 stored no entries. It is rebuilt by a silent replay from `start` to `emitted`, after which
    # the state of the future-dated ids, which that replay cannot rebuild, is put in place.
    needs_replay: bool = False
    emitted: int = 0
    future_ids: Table = msgspec.field(name="strays", default_factory=_no_rows)
    future_entries: Table = msgspec.field(name="stray_entries", default_factory=_no_rows)
    future_contexts: Floats = msgspec.field(name="stray_contexts", default_factory=_no_rows)
    future_clicks: Table = msgspec.field(name="stray_clicks", default_factory=_no_rows)
    future_letters: list[shuffle.HeldLetter] = msgspec.field(name="stray_letters", default_factory=list)


def _from_version_1(stored: Checkpoint) -> None:
    stored.needs_replay, numbers = True, np.flatnonzero(stored.start.inputs["announced"])
    known = stored.start.inputs[numbers][list(INPUT.names or ())[2:]]
    inputs = with_columns(known, INPUT, input_id=inputs_from_version_1(numbers))
    times = stored.start.inputs["last_click_time"][numbers].tolist()
    stored.start.last_clicks = {0: dict(zip(inputs["input_id"].tolist(), times, strict=True))}
    stored.start.inputs = np.sort(inputs, order="input_id")
    stored.future_clicks, stored.future_letters = shuffle.clicks_from_version_1(
        stored.future_clicks, stored.future_letters
    )


def entries_from_version_1(table: Table, contexts: Floats) -> Entries:
    """Each row spelled out its placement. A dedup entry had its impression's id as its `arm`."""
    entries, placements = np.zeros(len(table), STORED_ENTRY), np.zeros(len(table), PLACEMENT)
    flags = table["flags"]
    for name in ("id_low", "time", "id_high", "expiry_s"):
        entries[name] = table[name]
    entries["is_clicked"], entries["is_dedup"] = flags >> 3 & 1, flags >> 4 & 1
    entries["reference"] = np.where(entries["is_dedup"], table["arm"] & REFERENCE_BITS, np.arange(len(table)))
    placements["arm"], placements["position"] = table["arm"], table["position"]
    placements["window"] = table["window_ms"] * MILLISECOND
    placements["reward_code"], placements["flags"] = flags & 3, flags >> 2 & 1
    return Entries(entries, placements, contexts)


CHECKPOINT = Format[Checkpoint]("checkpoint", Checkpoint, _from_version_1)
