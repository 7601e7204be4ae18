"""What the learner stores, so that old evidence can be deleted."""

from typing import Literal

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, table_type
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.formats import evidence
from bandit_worker.pipeline.formats.envelope import Format, with_columns

# Exact totals. `key` is 0 until the arm is seen. `served_until` is FOREVER while it may be served.
ARM = table_type(
    "key",
    "impressions",
    "clicks",
    "first_seen",
    "last_seen",
    "served_until",
    "crossovers",
    "discounted_impressions",
    floats=("reward", "discounted_reward"),
)

# The impressions from `start` to `start + 2**level`. The earliest was at `first` and the latest at `last`.
EPOCH = table_type("start", "level", "first", "last")
SHARD = table_type(
    "next_offset", "click_clock", "max_event_time", "reached_time", "watermark", "lost_offsets"
)
# The impressions whose whole reward is in one class of size. `position` is a class too, and a dropped arm -1.
AMOUNT = table_type(
    "epoch", "arm", "position", "is_holdout", "size", "impressions", floats=("reward", "square")
)
# In order, the clicks on an epoch's impressions in one bin of delay. The last three sum those that earned
# something, whatever its sign.
ARRIVAL = table_type("epoch", "bin", floats=("clicks", "count", "reward", "square"))
# In order of key, the clicks whose two rows are not both settled. Each route has its outcome so far.
PAIR = table_type("key", "by_impression", "by_unit")
# An arm's impressions in a slot of time at one position. With a `size`, those whose whole reward is in that
# class. Without, all of them, and `offset` sums their times since the start of the slot's block.
SLOT = table_type("slot", "arm", "size", "count", floats=("reward", "square", "offset"))
# For an epoch, the weighted sums of one side of an arm's comparison with the control.
FOLDED = table_type(
    "start",
    "level",
    "arm",
    "side",
    "size",
    floats=("weight", "weight_2", "reward", "reward_2", "magnitude_2", "square_2"),
)
REWARD_SIZE = table_type("size", "count", floats=("reward",))
# An arm's pool has its experiment's as its `whole`. That sums the rewards' delays, and the first sizes.
POOL = table_type("experiment", "goal", "whole", "sizes", "sized", floats=("delays",))
# One unit's part in a pool. Its trials are counted in the pool that is its `base`, from `first` to `last`.
TALLY = table_type(
    "unit", "pool", "base", "first", "last", floats=("priority", "trials", "hits", "gains", "losses")
)
# In order of key, a unit that an experiment leaves out. `seen_at` is an offset of the evidence.
OUTLIER = table_type("key", "seen_at")
# An impression and all that it has earned. It is in the sample with this `chance`. `arm` is an `arm_key`.
LABELLED = table_type(
    "time", "arm", "position", "clicks", floats=("reward", "chance", *evidence.SAMPLE_EXTRAS)
)
# An arm's impressions in an epoch. `examined` counts each by its position.
TOTAL = table_type("arm", "start", "level", "first", "last", "impressions", floats=("examined", "reward"))
KNOWN_ARM = table_type("arm", "last", floats=("impressions",))
FEATURE_USE = table_type("absent", "unknown", floats=("recent_unusable", "recent"))

IMPRESSION_SUMS, REWARD_SUMS, SQUARE_SUMS = range(3)

# The last position of each class. An impression without a position is in the first.
_CLASS_ENDS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 16, 32])
POSITION_CLASSES = len(_CLASS_ENDS) + 1


def position_class(positions: Ints) -> Ints:
    return np.searchsorted(_CLASS_ENDS, positions)


class HistoryState(msgspec.Struct):
    epochs: Table
    sums: Floats
    """[epoch, arm, kind of sum], without the rewards that are in `amounts`."""
    holdout: Floats
    """[epoch, kind of sum], for the holdout's part of the traffic."""
    positions: Floats
    """[epoch, arm, class from the second to the last one seen, impressions or reward]"""
    arrivals: Table = msgspec.field(default_factory=lambda: np.empty(0, ARRIVAL))
    dropped: Floats = msgspec.field(default_factory=lambda: np.zeros((0, 3)))
    """[epoch, kind of sum], for the arms that are no longer listed."""
    amounts: Table = msgspec.field(default_factory=lambda: np.empty(0, AMOUNT))
    """The rewards that a cap may cut."""
    delays: Floats | None = None
    """Only in version 1: [epoch, delay bin] clicks."""


class SufficientStatistics(msgspec.Struct):
    """A regression's `Quadratic` for the impressions between two times."""

    first: int
    last: int
    precision: Floats = msgspec.field(name="curvature")
    gradient: Floats = msgspec.field(name="slope")


class ContextState(msgspec.Struct):
    model_key: int
    scales: Floats
    """[centre or scale, feature]"""
    waiting: evidence.Samples
    statistics: list[SufficientStatistics] = msgspec.field(name="cohorts")
    rewards: Floats
    coefficients: Floats
    """Where the last batch's fit ended, and the next one starts."""
    prior_variances: Floats = msgspec.field(name="spreads")
    position_rewards: Floats
    reservoir: evidence.Samples
    impressions: int
    decayed_at: int


class WarmStart(msgspec.Struct):
    """Where a fit of `contextual` ended."""

    terms: Ints
    """[term, factor] Its entries' codes."""
    term_identities: Ints
    families: Ints
    variances: Floats
    """[kind of group, term]"""
    group_identities: Ints
    wide: Floats
    narrow: Floats
    examination: Floats


class Progress(msgspec.Struct, array_like=True):
    impressions: int
    clicks: int
    clock: int


class EffectsFit(msgspec.Struct):
    model: str
    """As JSON."""
    unit: float
    start: WarmStart
    arms: evidence.Samples
    """Those that were listed, with their features as the model indexes them."""
    recent: Floats
    """Some contexts' values."""
    effects: list[list[str]]
    gaps: Floats
    """[time, the traffic's regret or an even split's, row] for one impression, evenly over all."""
    gap_variances: Floats
    fitted: Progress
    searched: Progress
    """When the terms and the regret were last revised."""
    last_time: int
    is_whole: bool
    """False if it was made in a backlog."""


class EffectsState(msgspec.Struct):
    model_key: int
    sample: evidence.Samples
    """LABELLED rows, in order of time."""
    totals: Table
    arms: evidence.Samples
    """KNOWN_ARM rows in order, with each one's last features."""
    cutoffs: Floats
    """[miss or hit] What multiplies a row's priority in its chance."""
    new_rows: list[evidence.Samples] = []
    new_totals: list[Table] = []
    new_arms: list[evidence.Samples] = []
    spellings: dict[int, str] = {}
    changes: list[tuple[int, float]] = []
    """Each time, and the share of their weight that the rows before it keep."""
    impressions: int = 0
    clicks: int = 0
    now: int = 0
    ageing: int = 0
    """The totals' epochs are as wide as they would be this much later."""
    fit: EffectsFit | None = None


class CatalogueState(msgspec.Struct):
    names: list[str]
    arms: Table
    pooled_until: Ints
    """[arm] The history has its impressions up to this time among the others'."""


Layout = dict[str, Literal["number", "category"] | tuple[str, ...]]
"""Features and their categories, in the order that a sample's values refer to."""


class SampleState(msgspec.Struct):
    """About the samples that a contextual model has been given since it started."""

    features: Table
    layouts: dict[int, Layout]
    """By `features_key`, the orders in which the model's features have been declared."""
    since: int
    """The time of its earliest impression. It must not learn from a click on an earlier one."""


class StrataState(msgspec.Struct):
    since: int
    """Earlier impressions are left out."""
    window: int
    level: int
    """A slot lasts 2**level microseconds."""
    open: Table
    """SLOT rows, in order of slot."""
    folded: Table
    sizes: Table
    """All arms' counts and amounts, without their signs, for the cap."""
    arrivals: Floats
    """[arm, delay bin] rewards, and in a last column the impressions."""


class MetricState(msgspec.Struct):
    reward_code: int
    totals: Floats
    """[arm, clicks or reward] of a watched metric. The goal's are the arms' own."""
    strata: StrataState | None = None


class Stop(msgspec.Struct):
    """The guardrail that an arm broke."""

    metric: str
    key: str
    bound: float
    reason: str


class Steering(msgspec.Struct):
    """What operators have done to an experiment."""

    actions: list[str] = []
    """Each as JSON."""
    excluded: list[tuple[int, int]] = []
    """In order and apart, each from a time until before another."""
    held: str | None = None
    """As JSON, the policy whose weights and state hold while it is frozen, shipped or archived."""
    is_archived: bool = False
    last_seen: int = NEVER
    """While it is archived, the time of its last impression."""


class PastWeights(msgspec.Struct, array_like=True, gc=False):
    """A policy that was published, for a rollback."""

    time: int
    published_at: int
    encoded: bytes


class ExperimentState(msgspec.Struct):
    names: list[str]
    arms: Table
    history: HistoryState
    context: ContextState | None = None
    samples: SampleState | None = None
    settings: str | None = None
    """As JSON, those that it was last learning under."""
    started: int = NEVER
    """When its traffic began, once there is enough to tell."""
    discarded: int = 0
    """Accepted events that no model learned from, since they were read under other settings."""
    metrics: dict[str, MetricState] = {}
    stops: dict[str, Stop] = {}
    """By arm."""
    steering: Steering | None = None
    template: str | None = None
    past: list[PastWeights] = []
    """Oldest first. Unlike the rest, these follow from what was published, and not from the log."""
    effects: EffectsState | None = None
    catalogue: CatalogueState | None = None


class TallyState(msgspec.Struct):
    keys: Ints
    pools: Table
    sums: Floats
    places: Ints
    tallies: Table
    reviewed_at: int


class DiscountState(msgspec.Struct):
    tallies: TallyState
    recent: list[evidence.Traces]
    outliers: Table


class LifeTable(msgspec.Struct):
    """[stage of traffic]"""

    left: Ints
    """How many experiments have passed it, or ended in it."""
    ended: Floats
    """Those that ended, each discounted for all that have left since."""


class Life(msgspec.Struct, array_like=True, gc=False):
    stage: int
    ends_at: int
    """Unless it reaches another stage first. FOREVER once it has ended."""
    place: int = 0
    """Once it has ended, its stage's `left` at that time."""


class TemplateState(msgspec.Struct):
    subject: tuple[str, str, str]
    """The reward, goal and attribution that it was learned under."""
    life_table: LifeTable
    lives: dict[str, Life] = {}
    findings: dict[str, tuple[Floats, Floats, Floats]] = {}
    """By experiment, the oldest first."""


class Snapshot(msgspec.Struct):
    offset: int
    """Every evidence record before this offset is included."""
    version_base: int
    configured: evidence.Configure
    shards: Table
    counts: Ints
    untracked_events: int
    click_clock: int
    max_event_time: int = msgspec.field(name="frontier")
    experiments: dict[str, ExperimentState]
    metric_clocks: dict[str, Ints] = {}
    """[shard] The click clock of each metric, where there have been several."""
    has_inherited: bool = False
    archived_experiments: int = 0
    pairs: Table = msgspec.field(default_factory=lambda: np.empty(0, PAIR))
    discounts: DiscountState | None = None
    templates: dict[str, TemplateState] = {}


def _arrivals_from_version_1(delays: Floats, sums: Floats) -> Table:
    """Only clicks were kept by delay, so each is taken to have earned its epoch's average."""
    (epochs, bins), (_, rewards, squares) = delays.nonzero(), sums.sum(axis=1).T
    rows, shares = np.empty(len(epochs), ARRIVAL), delays[epochs, bins] / delays.sum(axis=1)[epochs]
    rows["epoch"], rows["bin"] = epochs, bins
    rows["clicks"] = rows["count"] = delays[epochs, bins]
    rows["reward"], rows["square"] = shares * np.abs(rewards[epochs]), shares * squares[epochs]
    return rows


def _from_version_1(snapshot: Snapshot) -> None:
    snapshot.counts = evidence.counts_from_version_1(snapshot.counts)
    snapshot.shards = with_columns(snapshot.shards, SHARD, max_event_time=snapshot.max_event_time)
    for experiment in snapshot.experiments.values():
        history, experiment.arms = experiment.history, with_columns(experiment.arms, ARM)
        assert history.delays is not None
        history.arrivals, history.delays = _arrivals_from_version_1(history.delays, history.sums), None
        history.dropped = np.zeros_like(history.holdout)
        if context := experiment.context:
            evidence.samples_from_version_1(context.waiting)
            evidence.samples_from_version_1(context.reservoir)


SNAPSHOT = Format[Snapshot]("snapshot", Snapshot, _from_version_1)
