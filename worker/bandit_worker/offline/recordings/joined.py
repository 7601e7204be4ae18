"""The accepted impressions with their rewards, as the join decided them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.config import Config
from bandit_worker.core.units import micros
from bandit_worker.offline.recordings.details import DetailReader
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.pipeline.join.ledger import Ledger, impression_keys

_TIME = pl.Datetime("us", "UTC")


class JoinedRows(NamedTuple):
    impressions: pl.DataFrame
    """In order of time."""
    clicks: pl.DataFrame
    """The `timestamp` and `reward` of each credited click, and its impression's `row`."""


def wanted_features(config: Config) -> dict[str, bool]:
    """Every declared feature, and whether it is only ever a number."""
    features: dict[str, bool] = {}
    for settings in (*config.experiments.values(), *config.variants.values()):
        for name, kind in settings.features.items():
            features[name] = features.get(name, True) and kind == "number"
    return features


class RowCollector:
    def __init__(self, config: Config, features: Mapping[str, bool], in_full: bool) -> None:
        self._config, self.details = config, DetailReader(config, features, in_full)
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
        columns = {
            "key": impression_keys(shown, shown["arm"]),
            "timestamp": shown["time"].copy(),
            "arm": shown["arm"].copy(),
            "position": shown["position"].astype(np.int16),
        }
        self._frames.append(pl.DataFrame(columns).hstack(self.details.take()))

    def finish(self, clicks_until: int | None) -> JoinedRows:
        """Windows that reach past `clicks_until` are marked as open."""
        frame, self._frames = pl.concat(self._frames, rechunk=False), []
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
        clicks = _clicks(self.ledger.credits(), frame.drop_in_place("key"))
        rewards = np.bincount(clicks["row"].to_numpy(), clicks["reward"].to_numpy(), len(frame))

        keys = pl.Series(list(self._names), dtype=pl.Int64).sort()
        names = [self._names[key] for key in keys]
        which = keys.search_sorted(frame.drop_in_place("arm"))
        experiments, arms = (
            pl.Series([each[part] for each in names], dtype=pl.Categorical) for part in (0, 1)
        )
        windows = [micros(self._config.experiments[name].attribution_window) for name, _ in names]
        closes = pl.col("timestamp") + pl.lit(pl.Series(windows, dtype=pl.Int64)).gather(which)
        frame = frame.with_columns(
            pl.col("timestamp").cast(_TIME),
            pl.col("position").replace(0, None),
            experiment=experiments.gather(which),
            arm=arms.gather(which),
            reward=pl.Series(rewards, dtype=pl.Float64),
            window_open=pl.lit(False) if clicks_until is None else closes > clicks_until,
        )
        first = ["experiment", "timestamp", "arm", "position", "propensity", "reward", "window_open"]
        return JoinedRows(frame.select(*first, pl.exclude(first)), clicks)


def _clicks(credits: Table, keys: pl.Series) -> pl.DataFrame:
    credits = credits[credits["is_watched"] == 0]
    clicks = pl.DataFrame({name: credits[name].copy() for name in ("impression", "time", "reward")})
    rows = keys.is_in(clicks["impression"].implode()).arg_true()
    clicked = pl.DataFrame({"impression": keys.gather(rows), "row": rows.cast(pl.Int64)})
    found = clicks.join(clicked.unique("impression", keep="first"), on="impression", maintain_order="left")
    return found.select("row", pl.col("time").cast(_TIME).alias("timestamp"), "reward")
