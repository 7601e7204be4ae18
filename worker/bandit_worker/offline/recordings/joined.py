"""The accepted impressions and units' windows with their rewards, as the join decided them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import micros
from bandit_worker.offline.recordings.details import DetailReader, watched_column
from bandit_worker.pipeline.formats.shuffle import HOLDOUT, KEPT, watched_codes
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.pipeline.join.ledger import Ledger, impression_keys

_TIME = pl.Datetime("us", "UTC")


class JoinedRows(NamedTuple):
    impressions: pl.DataFrame
    """In order of time."""
    clicks: pl.DataFrame
    """The `timestamp` and `reward` of each credited click of a goal, and its impression's `row`."""


def wanted_features(config: Config) -> dict[str, bool]:
    """Every declared feature, and whether it is only ever a number."""
    features: dict[str, bool] = {}
    for settings in (*config.experiments.values(), *config.variants.values()):
        for name, kind in settings.declared_features.items():
            features[name] = features.get(name, True) and kind == "number"
    return features


class RowCollector:
    def __init__(self, config: Config, features: Mapping[str, bool], in_full: bool) -> None:
        """Unless `in_full`, a `unit_id` is a hash, and that column is left out if no row has one."""
        self._config, self._in_full, self.details = config, in_full, DetailReader(config, features, in_full)
        self.clear()

    def clear(self) -> None:
        self.ledger = Ledger()
        self._frames: list[pl.DataFrame] = []
        self._names: dict[int, tuple[str, str]] = {}
        self.order: Ints | None = None
        """In which the impressions were joined, if not as they were read."""
        self.add(Rows())

    def add(self, rows: Rows) -> None:
        """They come from a decoder that `details` watches."""
        shown = rows.impressions
        if self._frames and not len(shown):
            return
        self._names |= rows.names
        columns: dict[str, Any] = {
            "key": impression_keys(shown, shown["arm"]),
            "timestamp": shown["time"].copy(),
            "arm": shown["arm"].copy(),
            "position": shown["position"].astype(np.int16),
            "kept": shown["flags"] & KEPT != 0,
            "holdout": shown["flags"] & HOLDOUT != 0,
        }
        columns, units = columns | self.details.take().to_dict(), shown["unit"]
        if self._in_full or units.any():
            ids = columns["unit_id"] if self._in_full else pl.Series(units.copy())
            is_marked = ids.null_count() == np.count_nonzero(units == 0)  # or some are "", or a hash of 0
            columns["unit_id"] = ids if is_marked else ids.scatter(np.flatnonzero(units == 0), None)
        self._frames.append(pl.DataFrame(columns))

    def finish(self, clicks_until: int | None) -> JoinedRows:
        """Windows that reach past `clicks_until` are marked as open."""
        frame, self._frames = pl.concat(self._frames, how="diagonal", rechunk=False), []
        accepted = self.ledger.accepted(
            lambda: frame["key"].to_numpy()[np.s_[:] if self.order is None else self.order]
        )
        if not (self.order is None and accepted.all() and frame["timestamp"].is_sorted()):
            kept = np.flatnonzero(accepted) if self.order is None else self.order[accepted]
            self.order = None
            kept = kept[np.argsort(frame["timestamp"].to_numpy()[kept], kind="stable")]
            # A column at a time, so that the table is never held twice.
            frame = pl.DataFrame([frame.drop_in_place(name).rechunk().gather(kept) for name in frame.columns])
            del kept
        row_keys = frame.drop_in_place("key")
        credits = _with_rows(self.ledger.credits(), row_keys)
        clicks = credits.filter(is_watched=0).select(
            "row", pl.col("time").cast(_TIME).alias("timestamp"), "reward"
        )
        crossovers = None
        if self._in_full:
            crossovers = _sums(_with_rows(self.ledger.windows(), row_keys), "crossovers", len(frame))
        del row_keys

        keys = pl.Series(list(self._names), dtype=pl.Int64).sort()
        names = [self._names[key] for key in keys]
        which = keys.search_sorted(frame.drop_in_place("arm"))
        experiments, arms = (
            pl.Series([each[part] for each in names], dtype=pl.Categorical) for part in (0, 1)
        )
        settings = {name: self._config.settings_for(name) for name in {name for name, _ in names}}
        windows = [micros(settings[name].attribution_window) for name, _ in names]
        closes = pl.col("timestamp") + pl.lit(pl.Series(windows, dtype=pl.Int64)).gather(which)
        frame = frame.with_columns(
            pl.col("timestamp").cast(_TIME),
            pl.col("position").replace(0, None),
            experiment=experiments.gather(which),
            arm=arms.gather(which),
            reward=_sums(clicks, "reward", len(frame)),
            window_open=pl.lit(False) if clicks_until is None else closes > clicks_until,
        )
        frame = frame.with_columns(self._watched(settings, credits.filter(is_watched=1), len(frame)))
        if crossovers is not None:
            by_unit = [name for name, each in settings.items() if each.is_by_unit]
            frame = frame.with_columns(crossovers=_only_in(by_unit, crossovers.cast(pl.Int64)))
        first = ["experiment", "timestamp", "arm", "position", "propensity", "reward", "window_open"]
        return JoinedRows(frame.select(*first, pl.exclude(first)), clicks)

    def _watched(
        self, settings: dict[str, ExperimentConfig], credits: pl.DataFrame, rows: int
    ) -> Iterator[pl.Expr]:
        """A column for each metric, which is null where the row's experiment does not watch it."""
        codes = {name: watched_codes(each) for name, each in settings.items()}
        watched = (name for each in self._config.experiments.values() for name in each.watch)
        for metric in dict.fromkeys(watched):
            watchers = {name: each[metric] for name, each in codes.items() if metric in each}
            own = credits.filter(pl.col("reward_code").is_in(set(watchers.values())))
            yield _only_in(list(watchers), _sums(own, "reward", rows)).alias(watched_column(metric))


def _with_rows(table: Table, keys: pl.Series) -> pl.DataFrame:
    """A table of the ledger's, with the `row` that has each `impression` for its key."""
    frame = pl.DataFrame({name: table[name].copy() for name in table.dtype.names or ()})
    rows = keys.is_in(frame["impression"].implode()).arg_true()
    found = pl.DataFrame({"impression": keys.gather(rows), "row": rows.cast(pl.Int64)})
    return frame.join(found.unique("impression", keep="first"), on="impression", maintain_order="left")


def _sums(frame: pl.DataFrame, column: str, rows: int) -> pl.Series:
    return pl.Series(np.bincount(frame["row"].to_numpy(), frame[column].to_numpy(), rows), dtype=pl.Float64)


def _only_in(experiments: list[str], values: pl.Series) -> pl.Expr:
    return pl.when(pl.col("experiment").is_in(experiments)).then(values)
