"""From ingest to the join: one round's rows for one shard."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self, get_args

import msgspec
import numpy as np

from bandit_worker.columns.hashing import hash_text, scramble
from bandit_worker.columns.kernel import Floats, Ints, Table, kernel, table_type
from bandit_worker.config.experiment import ExperimentConfig, Reward
from bandit_worker.core.units import NEVER, micros
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.envelope import Format, with_columns
from bandit_worker.pipeline.formats.inputs import InputTopic, inputs_from_version_1

REWARD_CODES: dict[Reward, int] = {reward: code for code, reward in enumerate(get_args(Reward))}
BERNOULLI = REWARD_CODES["bernoulli"]
KIND_BITS = 3
"""The part of a `reward_code` that is in REWARD_CODES. The key of the metric that is earned is above it."""
PER_UNIT = 1 << 62
"""Set in the `reward_code` of a goal that is attributed by unit."""
METRIC_BITS = (PER_UNIT - 1) & ~KIND_BITS


@lru_cache(1024)
def metric_key(name: str) -> int:
    """That of "click" is 0, so it takes no room in a message."""
    return (hash_text(name) ^ hash_text(CLICK_METRIC)) & METRIC_BITS


def reward_code(settings: ExperimentConfig) -> int:
    """Says what an impression earns. Evidence with another code is not learned from."""
    return metric_key(settings.goal) | REWARD_CODES[settings.reward] | PER_UNIT * settings.is_by_unit


def watched_codes(settings: ExperimentConfig) -> dict[str, int]:
    """The `reward_code` of each watched metric."""
    return {name: metric_key(name) | REWARD_CODES[each.reward] for name, each in settings.watch.items()}


class Rule(NamedTuple):
    """What the join must know of an experiment."""

    window: int
    reward_code: int
    watched_codes: tuple[int, ...]

    @classmethod
    def of(cls, settings: ExperimentConfig) -> Self:
        watched = tuple(sorted(watched_codes(settings).values()))
        return cls(micros(settings.attribution_window), reward_code(settings), watched)

    @property
    def watch(self) -> int:
        """Stands for the watched metrics in a row. 0 if there are none."""
        return hash_text(" ".join(map(str, self.watched_codes)))


def reward_mask(*kinds: Reward) -> int:
    return sum(1 << REWARD_CODES[kind] for kind in kinds)


NEVER_NEGATIVE = reward_mask("bernoulli", "poisson")

# An id is a 96-bit hash, whose high part picks the shard. An arm is a 64-bit hash of its experiment
# and name. A position or click id of 0, and a policy version of NO_VERSION, mean that the event had none.
NO_VERSION = -1
RESTRICTED = -2
"""In place of the version, if eligible arms were given or the arm was kept: no version's weights fit it."""
_ORIGIN = ("id_low", "id_high", "input_id", "offset")
HOLDOUT, KEPT = 1, 2
"""An impression's `flags`, as its event has them."""
AUDIENCE_SHIFT, AUDIENCES = 3, 1 << 10
"""Above its flags, an impression has a number for its set of eligible arms, where arms are compared."""
DISCOUNTED = 4
"""Among a cell's `flags` in the learner: it takes an outlying unit's events back, but not from the totals."""

# `unit` is the hash of a unit_id, or 0. An exposure is an impression whose experiment attributes by unit.
# It has the hash of that experiment's name as its `unit_experiment`, and its unit's id in place of its own.
IMPRESSION_ROW = table_type(
    *(*_ORIGIN, "time", "arm", "window", "reward_code", "position", "flags", "policy_version"),
    *("unit", "unit_experiment", "watch"),
)

BY_IMPRESSION, BY_UNIT, BY_BOTH, BY_NEITHER = range(4)
"""A click's `route`. By both, it travels as two rows with the same `pair`, since their shards may differ."""
CLICK_ROW = table_type(
    *_ORIGIN, "time", "metric", "click_id", "refused_by", "unit", "route", "pair", floats=("reward",)
)
"""`refused_by` masks the kinds of reward for which the click is invalid: its amount is negative or absent."""
INVALID_ROW = table_type("id_high", "input_id", "offset", "stream", "is_skipped")
"""An invalid event, an impression that was not seen, or a record that holds no event of ours."""

# The round covers offsets [start, end) of an input. The times are its `PartitionWatermark`'s, and it
# `is_complete` if it had been read to its end.
PART = table_type("input_id", "start", "end", "watermark", "max_event_time", "is_complete")
# The time of an input's last click of a metric, which is no later than `bound`.
LAST_CLICK = table_type("input_id", "metric", "time", "bound")


UNIT_BITS = ~0xFFFF
"""Of a unit's `id_low`. The join tells the unit's windows apart by the others."""


@kernel
def id_of_unit(unit: int) -> tuple[int, int]:
    return unit & UNIT_BITS, scramble(unit) & 0xFFFFFFFF


class ArmNames(msgspec.Struct):
    """The names behind the arms' hashes. They stay encoded until the learner meets a new arm."""

    keys: Ints
    encoded: bytes

    @classmethod
    def of(cls, names: dict[int, tuple[str, str]]) -> "ArmNames":
        return cls(np.array(list(names), np.int64), msgspec.msgpack.encode(list(names.values())))

    def decode(self) -> dict[int, tuple[str, str]]:
        """Each key's experiment and arm."""
        names = msgspec.msgpack.decode(self.encoded, type=list[tuple[str, str]])
        return dict(zip(self.keys.tolist(), names, strict=True))


Origin = tuple[int, int]
"""A record's input and offset."""


class HeldLetter(msgspec.Struct, array_like=True, gc=False):
    """A record that only the join can find invalid, since that depends on its experiment."""

    input_id: int
    offset: int
    value: bytes | None
    """None if the record must be read again from its topic."""
    key: bytes | None = None
    topic: str = ""
    partition: int = 0
    reward_path: str = "reward"
    headers: bytes = b""
    has_unit: bool = False
    """Then its bytes may not be stored in our topics."""

    @property
    def origin(self) -> Origin:
        return self.input_id, self.offset

    def drop_bytes(self) -> None:
        self.value, self.key, self.headers = None, None, b""


class EarlyImpression(msgspec.Struct, array_like=True):
    """One whose experiment its reader's config lacked. If no config brings that in time, it is invalid."""

    experiment: str
    arm: str
    row: list[int]
    """An IMPRESSION_ROW, without what its `Rule` gives."""
    letter: HeldLetter | None
    """A record's goes with its first impression in each experiment."""
    is_copy: bool = False
    """For its unit's shard, in case the experiment attributes by unit. It is in no count until then."""

    def get(self, column: str) -> int:
        return self.row[(IMPRESSION_ROW.names or ()).index(column)]

    @property
    def origin(self) -> Origin:
        return self.get("input_id"), self.get("offset")

    @property
    def has_id_of_unit(self) -> bool:
        unit = self.get("unit")
        return unit != 0 and (self.get("id_low"), self.get("id_high")) == id_of_unit(unit)

    @property
    def has_copy(self) -> bool:
        """Whether it has both ids, and so waits in its unit's shard too."""
        return self.get("unit") != 0 and not self.has_id_of_unit


Rules = dict[str, Rule]


def held_origins(clicks: Table) -> list[Origin]:
    """Of each click that some experiments refuse. Several may have the same."""
    held = np.flatnonzero(clicks["refused_by"])
    return list(zip(clicks["input_id"][held].tolist(), clicks["offset"][held].tolist(), strict=True))


def letters_of(clicks: Table, letters: Mapping[Origin, HeldLetter]) -> list[HeldLetter]:
    """Those that belong to these clicks, once each."""
    return [letters[at] for at in dict.fromkeys(held_origins(clicks)) if at in letters] if letters else []


class Shuffle(msgspec.Struct):
    lateness: int
    outage: int
    parts: Table
    impressions: Table
    contexts: Floats
    """For each impression, its experiment's `features_key`, features and extras. May have no columns."""
    clicks: Table
    invalid: Table
    names: ArmNames
    held_letters: list[HeldLetter]
    topics: tuple[InputTopic, ...] = ()
    """All that its sender's config reads."""
    last_clicks: Table = msgspec.field(default_factory=lambda: np.empty(0, LAST_CLICK))
    """For the metrics that had any in this round."""
    early: list[EarlyImpression] = []
    rules: Rules | None = None
    """In a sender's first round under each config."""
    is_version_1: bool = False
    """That credited no late click and no correction, and a message must be judged again as at first."""
    partition_counts: tuple[int, ...] = ()
    """What version 1 had for `topics`."""
    categories: Spellings = {}
    """Of the discovered ones in `contexts`."""


def clicks_from_version_1(clicks: Table, held: list[HeldLetter]) -> tuple[Table, list[HeldLetter]]:
    """Only negative rewards were refused, and their letters were held ready-made."""
    records = []
    input_ids = inputs_from_version_1(np.array([each.input_id for each in held], np.int64))
    for input_id, each in zip(input_ids.tolist(), held, strict=True):
        letter = DeadLetter.model_validate_json(each.value or b"")
        value, key = letter.value.to_bytes(), letter.key.to_bytes() if letter.key else None
        records.append(HeldLetter(input_id, each.offset, value, key, letter.topic, letter.partition))
    refused_by = NEVER_NEGATIVE * (clicks["reward"] < 0)
    return _rows_from_version_1(clicks, CLICK_ROW, refused_by=refused_by), records


def last_clicks_from_version_1(input_ids: Ints, times: Ints) -> Table:
    """There was one metric."""
    rows = np.zeros(len(times), LAST_CLICK)
    rows["input_id"], rows["time"], rows["bound"] = input_ids, times, times
    return rows[times > NEVER]


def _rows_from_version_1(rows: Table, dtype: np.dtype[Any], **new: object) -> Table:
    return with_columns(rows, dtype, input_id=inputs_from_version_1(rows["input_id"]), **new)


def _from_version_1(message: Shuffle) -> None:
    message.clicks, message.held_letters = clicks_from_version_1(message.clicks, message.held_letters)
    message.invalid, message.is_version_1 = _rows_from_version_1(message.invalid, INVALID_ROW), True
    message.impressions = _rows_from_version_1(message.impressions, IMPRESSION_ROW)
    parts, (*others, clicks) = message.parts, message.partition_counts
    message.parts = _rows_from_version_1(parts[list(PART.names or ())], PART)
    message.last_clicks = last_clicks_from_version_1(message.parts["input_id"], parts["last_click_time"])
    topics = (InputTopic(at, count) for at, count in enumerate(others))
    message.topics = (*topics, InputTopic(len(others), clicks, (CLICK_METRIC,)))


SHUFFLE = Format[Shuffle]("shuffle", Shuffle, _from_version_1)
