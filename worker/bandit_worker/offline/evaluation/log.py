"""The rows that candidates are evaluated on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bandit_worker.columns.kernel import Bools, Floats, Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.errors import BanditError
from bandit_worker.core.limits import MAX_POSITION, MAX_REWARD
from bandit_worker.core.units import SECOND
from bandit_worker.offline.evaluation.catalogue import Catalogue, as_declared, is_blank, logged_arm_features
from bandit_worker.offline.evaluation.offers import EVERY_ARM, Offers, read_offers
from bandit_worker.offline.recordings.arm_table import arms_in, for_arms
from bandit_worker.offline.recordings.details import SAMPLE_WEIGHT, feature_column, watched_column
from bandit_worker.offline.recordings.readers.spelling import as_numbers
from bandit_worker.offline.recordings.series import as_text

_UNDATED_START = 946_684_800 * SECOND
_LEAST_PROPENSITY = 1e-30  # the squares of weights stay finite
_DENSE_CELLS, _SPARSE_CELLS, _FEWEST_ROWS = 1 << 22, 1 << 19, 64
_DENSE_SHARE = 1 / 8  # of all arms that a row offers, from which a full table is the faster
_NO_PROPENSITIES = (
    "The log has no propensities, so no other policy can be evaluated from it. Send `propensity` with each "
    "impression, as Selector does, or map it in [fields.impression]. If arms were chosen uniformly at "
    "random, add it to the rows as 1 / the number of arms."
)


class Clicks(NamedTuple):
    """In order of their rows."""

    rows: Ints
    times: Ints
    rewards: Floats


@dataclass(frozen=True)
class BanditLog:
    arm: Ints
    position: NDArray[Any]
    """From 0."""
    propensity: Floats
    reward: Floats
    sample_weight: Floats
    time: Ints
    is_dated: bool
    contexts: pl.DataFrame
    offers: Offers
    catalogue: Catalogue
    clicks: Clicks
    units: Ints | None
    """Numbered from 0 in order of appearance, if some have several rows."""
    watched: dict[str, Floats]
    """What each row earned of each watched metric."""

    def __len__(self) -> int:
        return len(self.arm)

    @property
    def arms(self) -> list[str]:
        return self.offers.arms

    @cached_property
    def is_dense(self) -> bool:
        """Whether a table of rows and arms has a cell for each arm. If not, only for the eligible ones."""
        return self.catalogue.is_static and self.offers.mean_size >= _DENSE_SHARE * len(self.arms)

    @cached_property
    def _cells_until(self) -> Ints:
        return np.append(0, self.offers.sizes[self.offers.sets].cumsum())

    def chunk(self, start: int, most_rows: int) -> Ints:
        """As many rows from `start` on as make a table of bounded size."""
        if self.is_dense:
            end = start + max(_DENSE_CELLS // len(self.arms), _FEWEST_ROWS)
        else:
            end = int(self._cells_until.searchsorted(self._cells_until[start] + _SPARSE_CELLS))
        return np.arange(start, min(end, start + most_rows, len(self)))

    @cached_property
    def positions(self) -> int:
        return int(self.position.max()) + 1

    @cached_property
    def columns(self) -> dict[str, int]:
        return {arm: column for column, arm in enumerate(self.arms)}

    @cached_property
    def _keys(self) -> Any:
        """Equal for rows that give a candidate the same to choose by."""
        columns = [pl.Series("\0set", self.offers.sets.copy()), *self.contexts.get_columns()]
        columns += [] if self.catalogue.is_settled else [pl.Series("\0request", self.catalogue.requests)]
        return pl.DataFrame(columns).hash_rows().to_numpy().view(np.int64)

    def distinct(self, rows: Ints, tags: Ints | int = 0) -> tuple[Ints, Ints]:
        """One row for each context, position, set of eligible arms and tag; and which stands for each row."""
        keys, which = np.unique(
            self._keys[rows] + self.position[rows] + MAX_POSITION * np.asarray(tags, np.int64),
            return_inverse=True,
        )
        chosen = np.empty(len(keys), np.int64)
        chosen[which] = rows  # `return_index` would need a stable sort, which is slower
        return chosen, which

    def undescribed_share(self) -> float:
        """Of the eligible arms in a sample of the rows, those of which no feature is known."""
        step = int(len(self) * self.offers.mean_size) // _SPARSE_CELLS + 1
        owners, arms = self.offers.pairs(rows := np.arange(0, len(self), step))
        return float(is_blank(self.catalogue.versions)[self.catalogue.at(rows[owners], arms)].mean())

    def contexts_at(self, rows: Ints) -> pl.DataFrame:
        return self.contexts[rows] if self.contexts.width else self.contexts

    def by_offer(self, rows: Ints) -> Iterator[tuple[int, Ints]]:
        """Each set of eligible arms, and which of the rows have it."""
        if self.offers.is_unrestricted:
            return iter([(EVERY_ARM, np.arange(len(rows)))])
        return _groups(self.offers.sets[rows])

    def by_request(self, rows: Ints) -> Iterator[Ints]:
        """Those of the rows that differ in nothing but their position."""
        return (some for _, some in _groups(self._keys[rows]))


def _groups(keys: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    order = keys.argsort(kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def feature_frame(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Each feature from its own column, from `context.NAME`, or from a struct called `context`."""
    nested = frame["context"].struct.unnest() if isinstance(frame.schema.get("context"), pl.Struct) else frame
    columns = []
    for name in names:
        places = ((frame, feature_column(name)), (nested, name), (frame, name))
        if (column := next((table[key] for table, key in places if key in table.columns), None)) is None:
            raise BanditError(f"The log has no column for the feature {name!r}. Add it, or drop the feature.")
        columns.append(column.alias(name))
    return pl.DataFrame(columns)


def _checked(
    frame: pl.DataFrame, name: str, least: float, most: float, default: float | None = None
) -> Floats:
    if default is not None and (name not in frame.columns or frame[name].null_count() == len(frame)):
        return np.broadcast_to(float(default), len(frame))
    column = frame[name]
    numbers = as_numbers(column).to_numpy()
    if default is not None and column.has_nulls():
        numbers = np.where(column.is_null().to_numpy(), default, numbers)
    for at in np.flatnonzero(~((least <= numbers) & (numbers <= most)))[:1].tolist():
        raise BanditError(f"Row {at}: {name} is {column[at]!r}, but must be from {least:g} to {most:g}.")
    return numbers


def _times(column: pl.Series) -> Ints:
    return column.dt.epoch("us").fill_null(0).to_numpy()


def _flags(frame: pl.DataFrame, name: str) -> Bools:
    """From booleans, or from how a CSV file spells them."""
    if (column := frame.get_column(name, default=None)) is None:
        return np.zeros(len(frame), np.bool_)
    if column.dtype == pl.String:
        column = column.str.to_lowercase().is_in(["true", "1"])
    return np.asarray(column.cast(pl.Boolean).fill_null(False))


def _first_rows(ids: pl.Series) -> Ints:
    """The first row that has each one's unit. A row with no unit is one of its own."""
    frame = ids.to_frame("unit").with_row_index()
    is_known = pl.col("unit") != "" if ids.dtype == pl.String else pl.col("unit").is_not_null()
    firsts = pl.when(is_known).then(pl.col("index").first().over("unit")).otherwise("index")
    return frame.select(firsts).to_series().to_numpy()


def _has_come_before(frame: pl.DataFrame, among: Bools) -> Bools:
    found, rows = np.zeros(len(frame), np.bool_), np.flatnonzero(among)
    if "unit_id" in frame.columns:
        if "timestamp" in frame.columns:
            rows = rows[np.argsort(_times(frame["timestamp"])[rows], kind="stable")]
        found[rows] = _first_rows(frame["unit_id"].gather(rows)) != np.arange(len(rows))
    return found


def _units(frame: pl.DataFrame) -> Ints | None:
    if "unit_id" not in frame.columns or frame["unit_id"].null_count() == len(frame):
        return None
    is_first = (firsts := _first_rows(frame["unit_id"])) == np.arange(len(frame))
    return None if is_first.all() else np.asarray((is_first.cumsum() - 1)[firsts])


def _watched(frame: pl.DataFrame) -> dict[str, Floats]:
    """The columns of another experiment's metrics are null."""
    prefix = watched_column("")
    return {
        name.removeprefix(prefix): _checked(frame, name, -MAX_REWARD, MAX_REWARD, default=0)
        for name in frame.columns
        if name.startswith(prefix) and frame[name].null_count() < len(frame)
    }


def usable_rows(
    frame: pl.DataFrame, experiment: str, settings: ExperimentConfig
) -> tuple[Ints | None, list[str]]:
    """The rows to evaluate on, or None for all; and notes on the others."""
    if "propensity" not in frame.columns:
        raise BanditError(_NO_PROPENSITIES)
    keep, notes, noun = np.ones(len(frame), np.bool_), [], f"{settings.attribution}s"
    if "experiment" in frame.columns:
        keep = (frame["experiment"] == experiment).fill_null(True).to_numpy().copy()
    if "seen" in frame.columns:  # one that came into view later has a row of its own
        keep &= _flags(frame, "seen") | as_text(frame["seen"]).replace("", None).is_null().to_numpy()
    if not keep.any():
        raise BanditError(f"The log has no valid impression{f' of {experiment!r}' if len(frame) else ''}.")
    is_kept = _flags(frame, "kept")
    if settings.is_by_unit and settings.sticky:  # an application that keeps arms itself may not say so
        is_kept = is_kept | _has_come_before(frame, keep)
    if count := np.count_nonzero(keep & is_kept):
        notes.append(
            f"{count:,} rows are left out, since their unit was kept on an earlier arm and nothing was "
            "drawn. The result is for the others."
        )
        keep &= ~is_kept
        if not keep.any():
            raise BanditError(
                "Every row's unit was kept on an arm from before the log began, so the log has no draw to "
                "evaluate. Record from the start of the experiment."
            )
    if not (is_known := frame["propensity"].is_not_null().to_numpy())[keep].any():
        raise BanditError(_NO_PROPENSITIES)
    if count := np.count_nonzero(keep & ~is_known):
        notes.append(f"{count:,} {noun} have no propensity and are left out. The result is for the others.")
        keep &= is_known
    if count := np.count_nonzero(keep & (is_open := _flags(frame, "window_open"))):
        notes.append(f"{count:,} {noun} are left out, since their clicks could still have come.")
        keep &= ~is_open
        if not keep.any():
            raise BanditError(
                "Every attribution window is still open where the clicks end. Record for longer; or, if no "
                'click is missing, put {"complete": true} in the folder as recording.json.'
            )
    return None if keep.all() else np.flatnonzero(keep), notes


def make_log(
    frame: pl.DataFrame,
    kept: Ints | None,
    features: Iterable[str],
    more_arms: Sequence[str],
    clicks: pl.DataFrame | None,
    arm_table: pl.DataFrame | None = None,
    arm_features: Mapping[str, bool] | None = None,
) -> BanditLog:
    """Without `clicks`, each reward comes whole at `reward_time`, or else at once.

    `arm_features` are those that are declared, and says which are numbers.
    """
    for name in ("arm", "reward"):
        if name not in frame.columns:
            raise BanditError(f"The log has no column {name!r}. It needs arm, reward and propensity.")
    total, is_dated = len(frame), "timestamp" in frame.columns
    for name in ("arm", "timestamp")[: 1 + is_dated]:
        for at in frame[name].is_null().arg_true().head(1):
            raise BanditError(f"Row {at} has no {name}. Fill it in, or drop the row.")
    if is_dated and not frame["timestamp"].is_sorted():
        kept = np.arange(total) if kept is None else kept
        kept = kept[np.argsort(_times(frame["timestamp"])[kept], kind="stable")]
    if kept is not None:
        is_head = kept[-1] == len(kept) - 1 and bool((np.diff(kept) == 1).all())
        frame = frame.head(len(kept)) if is_head else frame[kept]
    time = _times(frame["timestamp"]) if is_dated else _UNDATED_START + SECOND * np.arange(len(frame))
    reward = _checked(frame, "reward", -MAX_REWARD, MAX_REWARD)
    shown = frame["arm"] if frame["arm"].dtype == pl.Categorical else as_text(frame["arm"])
    counts = shown.alias("arm").value_counts().cast({"arm": pl.String}).sort("count", "arm", descending=True)
    spare_arms = () if arm_table is None else arms_in(arm_table).drop_nulls()
    offers = read_offers(frame, [*counts["arm"], *more_arms], spare_arms)
    arm = shown.cast(pl.Enum(offers.arms)).to_physical().cast(pl.Int32).to_numpy()
    position = _checked(frame, "position", 1, MAX_POSITION, default=1).astype(np.int16) - 1
    table = pl.DataFrame() if arm_table is None else for_arms(arm_table, offers.arms)
    table, logged = (as_declared(each, arm_features or {}) for each in (table, logged_arm_features(frame)))
    if clicks is None:
        rows = np.flatnonzero(reward)
        times = np.maximum(_times(frame["reward_time"]), time) if "reward_time" in frame.columns else time
        arrivals = Clicks(rows, times[rows], reward[rows])
    else:
        arrivals = _renumbered(clicks, kept, total)
    return BanditLog(
        arm=arm,
        position=position,
        propensity=_checked(frame, "propensity", _LEAST_PROPENSITY, 1),
        reward=reward,
        sample_weight=_checked(frame, SAMPLE_WEIGHT, 1e-9, 1e9, default=1),
        time=time,
        is_dated=is_dated,
        contexts=feature_frame(frame, features).rechunk(),
        offers=offers,
        catalogue=Catalogue(table, logged, len(offers.arms), arm, time, position),
        clicks=arrivals,
        units=_units(frame),
        watched=_watched(frame),
    )


def _renumbered(clicks: pl.DataFrame, kept: Ints | None, total: int) -> Clicks:
    rows = clicks["row"].to_numpy()
    if kept is not None:
        numbers = np.full(total, -1)
        numbers[kept] = np.arange(len(kept))
        rows = numbers[rows]
    order = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]
    return Clicks(rows[order], _times(clicks["timestamp"])[order], clicks["reward"].to_numpy()[order])
