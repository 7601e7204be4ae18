"""From ingest to the join: one round's rows for one shard."""

from typing import get_args

import msgspec

from bandit_worker.columns.kernel import Floats, Ints, Table, table_type
from bandit_worker.config.experiment import Reward
from bandit_worker.formats.envelope import Format

REWARD_CODES: dict[Reward, int] = {reward: code for code, reward in enumerate(get_args(Reward))}
BERNOULLI, GAUSSIAN = REWARD_CODES["bernoulli"], REWARD_CODES["gaussian"]

# An id is a 96-bit hash, whose high part picks the shard. An arm is a 64-bit hash of its experiment
# and name. A position or click id of 0, and a policy version of NO_VERSION, mean that the event had none.
NO_VERSION = -1
RESTRICTED = -2
"""In place of the version, if `eligible` was given: no version's weights describe that choice."""
_ORIGIN = ("id_low", "id_high", "source", "offset")
IMPRESSION_ROW = table_type(
    *_ORIGIN, "time", "arm", "window", "reward_code", "position", "holdout", "policy_version"
)
CLICK_ROW = table_type(*_ORIGIN, "time", "click_id", floats=("reward",))
INVALID_ROW = table_type("id_high", "source", "offset", "stream")

# The round covers offsets [start, end) of a source. `newest` is the greatest time among its last rows,
# and `heard` that among its last clicks.
PART = table_type("source", "start", "end", "progress", "newest", "heard", "caught_up")


def source_of(topic_index: int, partition: int) -> int:
    """Numbers the input partitions. The impressions topic, or a shared one, has index 0."""
    return 2 * partition + topic_index


def all_sources(partition_counts: tuple[int, ...]) -> list[int]:
    return [source_of(topic, each) for topic, count in enumerate(partition_counts) for each in range(count)]


class ArmNames(msgspec.Struct):
    """The names behind the arms' hashes. They stay encoded until the learner meets a new arm."""

    keys: Ints
    encoded: bytes

    def decode(self) -> dict[int, tuple[str, str]]:
        """Each key's experiment and arm."""
        names = msgspec.msgpack.decode(self.encoded, type=list[tuple[str, str]])
        return dict(zip(self.keys.tolist(), names, strict=True))


class HeldLetter(msgspec.Struct, array_like=True):
    """The dead letter of a click with a negative reward, sent only if its experiment allows none."""

    source: int
    offset: int
    letter: bytes


class Shuffle(msgspec.Struct):
    partition_counts: tuple[int, ...]
    lateness: int
    outage: int
    parts: Table
    impressions: Table
    contexts: Floats
    """For each impression, its experiment's `features_key` and then its features. May have no columns."""
    clicks: Table
    invalid: Table
    names: ArmNames
    held_letters: list[HeldLetter]


SHUFFLE = Format[Shuffle]("shuffle", 1, Shuffle)
