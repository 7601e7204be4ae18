"""From the join to the learner: sums of what was accepted, and the records that steer learning."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from bandit_worker.columns.grouping import GREATEST, LEAST, SUM, SUM_FLOATS, combine
from bandit_worker.columns.kernel import (
    Bools,
    Floats,
    Ints,
    Table,
    concatenate,
    kernel,
    stack,
    table_type,
    take_rows,
)
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.outcomes import OUTCOMES
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.envelope import Format, with_columns
from bandit_worker.pipeline.formats.shuffle import ArmNames, reward_code

# A cell sums the impressions of one arm whose times agree above the lowest `level` bits, or the clicks
# on those impressions. When a unit's window is withdrawn, all that it added comes again with a minus sign.
_CELL = ("arm", "reward_code", "position", "flags", "level", "bucket")
IMPRESSION_CELL = table_type(*_CELL, "policy_version", "first", "last", "impressions", "crossovers")
# A click takes its impression's whole reward from `before` to `before + reward`, which are in the classes
# `size_before` and `size`. `square` is what that adds to the whole reward's square. A correction does so too,
# but is no click: one takes the old amount away, and another adds the new one.
CLICK_CELL = table_type(
    *_CELL,
    "is_watched",
    "delay_bin",
    "size_before",
    "size",
    "clicks",
    "corrections",
    floats=("reward", "square", "before", "square_before"),
)
_IMPRESSION_SUMS = np.array([LEAST, GREATEST, SUM, SUM])
_CLICK_SUMS = np.array([SUM, SUM, *[SUM_FLOATS] * 4])
ANY_REWARD = -1
"""As a `reward_code`: taken to be the experiment's. Such a cell does not tell its rewards' sizes."""


NO_DELAY = -1
"""As a `delay_bin`: a correction of a reward that has arrived already."""


def summed_impressions(cells: Table) -> Table:
    """Overwrites the cells."""
    return combine(cells, _IMPRESSION_SUMS)


def summed_clicks(cells: Table) -> Table:
    """Overwrites the cells."""
    return combine(cells, _CLICK_SUMS)


def is_earned_under(rows: Table, settings: ExperimentConfig) -> Bools:
    return np.asarray((rows["reward_code"] == reward_code(settings)) | (rows["reward_code"] == ANY_REWARD))


@kernel
def size_class(reward: float) -> int:
    """Half an octave wide, with the reward's sign. 0 for none."""
    return int(math.copysign(math.floor(2 * math.log2(abs(reward))) + 2200, reward)) if reward else 0


# The upper edges of the delay bins: half an octave apart, from 66 ms to past the longest window.
DELAY_EDGES = 2.0 ** (16 + np.arange(52) / 2)
_FINEST_LEVEL, _COARSEST_LEVEL = 16, 23


@kernel
def delay_bin(delay: int) -> int:
    return max(math.ceil(2 * math.log2(max(delay, 1))) - 32, 0)


@kernel
def bucket_level(window: int) -> int:
    """Cuts a window into 64 to 128 buckets, of 8 seconds at most: a long window has short delays too."""
    level = _FINEST_LEVEL
    while window >> level >= 128 and level < _COARSEST_LEVEL:
        level += 1
    return level


# An impression of a contextual experiment, or a reward on it. `time` is the impression's, and `before`
# what it had earned until then. A withdrawn impression is taken back like a reward, so it `is_click` too.
SAMPLE = table_type(
    "arm", "reward_code", "time", "position", "is_click", "is_withdrawn", "unit", floats=("reward", "before")
)


SAMPLE_EXTRAS = ("draw", "offered", "rival")
"""Under `contextual`, these follow a sample's features. `draw` is uniform in [0, 1), and the impression's id
fixes it. `offered` arms were eligible, and `rival` is a random one's `arm_key`. Both are NaN if all were.
"""


class Samples(msgspec.Struct):
    rows: Table
    values: Floats
    """Each row's context."""

    def take(self, which: Ints | slice) -> "Samples":
        return Samples(take_rows(self.rows, which), take_rows(self.values, which))

    def where(self, keep: Bools) -> "Samples":
        """May share memory with these."""
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def renumbered(self, arms: Ints) -> "Samples":
        """With each row's arm looked up in `arms`, and without the rows that become -1."""
        rows = self.rows.copy()
        rows["arm"] = arms[rows["arm"]]
        return Samples(rows, self.values).where(rows["arm"] >= 0)

    @staticmethod
    def none(width: int = 0) -> "Samples":
        return Samples(np.empty(0, SAMPLE), np.empty((0, width)))

    @staticmethod
    def merge(parts: list["Samples"]) -> "Samples":
        parts = [each for each in parts if len(each.rows)] or parts[:1]
        rows = concatenate([each.rows for each in parts], SAMPLE)
        return Samples(rows, stack([each.values for each in parts]))


def negate_clicks(cells: Table, samples: Samples) -> None:
    """So that they take back what they added."""
    samples.rows["before"] += samples.rows["reward"]
    samples.rows["reward"] *= -1
    for name in (CLICK_CELL.names or ())[-len(_CLICK_SUMS) :]:
        cells[name] *= -1


# One event's cell, with 31 bits of its unit's hash. That is negative if only a click named the unit.
IMPRESSION_TRACE = table_type(*_CELL, "unit")
CLICK_TRACE = np.dtype(CLICK_CELL.descr + table_type("unit").descr)


class Traces(msgspec.Struct):
    """The events of impression experiments that have a unit. They are in the cells too."""

    impressions: Table
    clicks: Table
    samples: Samples
    """In a message, only of impressions that have just been given their click's unit."""

    @property
    def nbytes(self) -> int:
        tables = (self.impressions, self.clicks, self.samples.rows, self.samples.values)
        return sum(each.nbytes for each in tables)

    def split(self, is_wanted: Callable[[Table], Bools]) -> tuple["Traces", "Traces"]:
        """The wanted ones, and the rest."""
        shown, clicked, sampled = map(is_wanted, (self.impressions, self.clicks, self.samples.rows))
        return self._where(shown, clicked, sampled), self._where(~shown, ~clicked, ~sampled)

    def _where(self, shown: Bools, clicked: Bools, sampled: Bools) -> "Traces":
        return Traces(
            self.impressions.compress(shown), self.clicks.compress(clicked), self.samples.where(sampled)
        )

    @staticmethod
    def merge(parts: list["Traces"]) -> "Traces":
        return Traces(
            concatenate([each.impressions for each in parts if len(each.impressions)], IMPRESSION_TRACE),
            concatenate([each.clicks for each in parts if len(each.clicks)], CLICK_TRACE),
            Samples.merge([each.samples for each in parts]),
        )


# What has become of one of a click's two rows. Such a click is in no shard's counts, but the learner's.
PAIRED_OUTCOME = table_type("pair", "route", "outcome", "is_final")


class Evidence(msgspec.Struct, tag="evidence"):
    """All that one shuffle message changed."""

    shard: int
    offset: int
    counts: Ints
    """[stream, outcome]. A click that stops waiting takes one off WAITING."""
    lost_offsets: int
    click_clock: int
    """Clicks up to this time have arrived, as far as can be told: of every metric."""
    max_event_time: int = msgspec.field(name="frontier")
    """The present, in event time."""
    impressions: Table
    clicks: Table
    names: ArmNames
    samples: Samples = msgspec.field(default_factory=Samples.none)
    is_input_complete: bool = msgspec.field(default=True, name="is_caught_up")
    """Whether every input partition had been read to its end."""
    metric_clocks: dict[str, int] = {}
    """The same for each metric, if there are several."""
    reached_time: int = NEVER
    """The event time up to which all input has surely been read."""
    watermark: int = FOREVER
    """The join accepts no earlier event. Where there is no join, the click clock alone closes windows."""
    paired: Table = msgspec.field(default_factory=lambda: np.empty(0, PAIRED_OUTCOME))
    traces: Traces | None = None
    categories: Spellings = {}
    """Of those discovered in the message's impressions. A sample may be of an earlier message's."""


class Tick(msgspec.Struct, tag="tick"):
    """Its offset is a policy version, under which only its author publishes."""

    author: str
    least_version: int


class Configure(msgspec.Struct, tag="configure"):
    """The experiments' settings as JSON. The highest revision holds."""

    revision: int
    experiments: dict[str, str]


class TroubleReport(msgspec.Struct, tag="complaint"):
    """A worker's troubles, each as its kind, subject and text. It repeats them while they last."""

    author: str
    troubles: list[tuple[str, str, str]]


class Control(msgspec.Struct, tag="control"):
    """An operator's `Action`, as JSON."""

    experiment: str
    action: str


class Inherit(msgspec.Struct, tag="inherit"):
    """As JSON, the policies with actions that an earlier group left. Only a group's first holds."""

    policies: list[str]


LearnerInput = Evidence | Tick | Configure | TroubleReport | Control | Inherit


def counts_from_version_1(counts: Ints) -> Ints:
    return np.pad(counts, ((0, 0), (0, len(OUTCOMES) - counts.shape[1])))


def samples_from_version_1(samples: Samples) -> None:
    samples.rows = with_columns(samples.rows, SAMPLE, reward_code=ANY_REWARD)


def _from_version_1(record: LearnerInput) -> None:
    if isinstance(record, Evidence):
        clicks, record.counts = record.clicks, counts_from_version_1(record.counts)
        record.impressions = with_columns(record.impressions, IMPRESSION_CELL, reward_code=ANY_REWARD)
        record.clicks = with_columns(clicks, CLICK_CELL, reward_code=ANY_REWARD, size=clicks["reward"] != 0)
        samples_from_version_1(record.samples)


EVIDENCE = Format[LearnerInput]("evidence", LearnerInput, _from_version_1)
