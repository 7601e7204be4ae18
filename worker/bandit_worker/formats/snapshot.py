"""What the learner stores, so that old evidence can be deleted."""

import msgspec

from bandit_worker.columns.kernel import Floats, Ints, Table, table_type
from bandit_worker.formats.envelope import Format
from bandit_worker.formats.evidence import Configure

# Exact totals. `key` is 0 until the arm is seen. `served_until` is FOREVER while it may be served.
ARM = table_type(
    "key", "impressions", "clicks", "first_seen", "last_seen", "served_until", floats=("reward",)
)

# The impressions from `start` to `start + 2**level`. The earliest was at `first` and the latest at `last`.
EPOCH = table_type("start", "level", "first", "last")
SHARD = table_type("next_offset", "click_clock", "lost_offsets")

IMPRESSION_SUMS, REWARD_SUMS, SQUARE_SUMS = range(3)


class HistoryState(msgspec.Struct):
    epochs: Table
    sums: Floats
    """[epoch, arm, kind of sum]"""
    holdout: Floats
    """[epoch, kind of sum], for the holdout's part of the traffic."""
    delays: Floats
    """[epoch, delay bin] clicks."""


class ExperimentState(msgspec.Struct):
    names: list[str]
    arms: Table
    history: HistoryState


class Snapshot(msgspec.Struct):
    offset: int
    """Every evidence record before this offset is included."""
    version_base: int
    configured: Configure
    shards: Table
    counts: Ints
    untracked_events: int
    click_clock: int
    frontier: int
    experiments: dict[str, ExperimentState]


SNAPSHOT = Format[Snapshot]("snapshot", 1, Snapshot)
