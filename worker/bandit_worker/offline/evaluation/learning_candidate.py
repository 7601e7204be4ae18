"""A candidate that learns, in the worker's own engine, from the rows that it is given."""

from functools import partial

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.errors import NoPolicyError
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.offline.evaluation.log import BanditLog
from bandit_worker.offline.evaluation.offers import EVERY_ARM
from bandit_worker.offline.evaluation.propensities import PolicyPropensities, Propensities, table_propensities
from bandit_worker.pipeline.engine import Engine

_NAME = "candidate"
_ROWS_AT_ONCE = 1 << 17
_CLOCK_TICKS = 3
_TIME = pl.Datetime("us", "UTC")


def _arms_to_list(log: BanditLog, settings: ExperimentConfig) -> list[str]:
    """The logged ones. Or none, so that it meets a catalogue's arms as they are offered, as it would live."""
    is_logged = np.bincount(log.arm, minlength=len(log.arms)) > 0
    arms = sorted({*(log.arms[arm] for arm in np.flatnonzero(is_logged)), *settings.pinned})
    fit = len(arms) <= settings.most_arms
    if (log.offers.sets == EVERY_ARM).any():
        return arms if fit or not settings.discovers else []
    is_small = fit and log.is_dense and is_logged[log.offers.is_offered].all()
    return arms if is_small and not settings.discovers else []


class LearningCandidate:
    def __init__(self, log: BanditLog, settings: ExperimentConfig) -> None:
        self._log, self._features = log, list(settings.used_features)
        self._arm_features = [name for name in settings.used_arm_features if name in log.catalogue.versions]
        self._disabled = settings.disabled
        self._id = settings.id_field
        self._metric = {} if settings.goal == CLICK_METRIC else {"metric": settings.goal}
        table = settings.model_dump(exclude={"archive_after"})
        if arms := settings.arms or _arms_to_list(log, settings):
            table |= {
                "arms": arms,
                "control": settings.control if settings.control in arms else None,
                "disabled": [arm for arm in settings.disabled if arm in arms],
                "priors": {arm: prior for arm, prior in table["priors"].items() if arm in arms},
            }
        self._engine = Engine(Config.from_table({"experiments": {_NAME: table}}, origin="A candidate"))
        self._arms = pl.Series(log.arms)
        self._pending = np.empty(0, np.int64)
        self.learned_from = 0

    def propensities(self) -> Propensities:
        log = self._log
        try:
            return PolicyPropensities(log, self._engine.policy(_NAME)).at
        except NoPolicyError:  # a selector then chooses evenly
            is_served = ~np.isin(log.arms, self._disabled)
            return partial(table_propensities, log, np.tile(is_served / len(is_served), (log.positions, 1)))

    def learn(self, rows: Ints, next_row: int) -> None:
        """From these rows, and from the clicks on all its rows that came before `next_row` was shown."""
        for start in range(0, max(len(rows), 1), _ROWS_AT_ONCE):
            end = start + _ROWS_AT_ONCE
            now = int(self._log.time[rows[end] if end < len(rows) else next_row])
            self._engine.process(self._impressions(rows[start:end]), self._clicks(rows[start:end], now))
        self.learned_from += len(rows)

    def _impressions(self, rows: Ints) -> pl.DataFrame:
        log = self._log
        columns = {
            self._id: rows,
            "timestamp": pl.Series(log.time[rows]).cast(_TIME),
            "arm": self._arms.gather(log.arm[rows]),
            "position": log.position[rows] + 1,
        }
        if self._features:
            columns["context"] = log.contexts[rows][self._features].to_struct()
        if self._arm_features:
            versions = log.catalogue.versions[self._arm_features]
            columns["arm_features"] = versions[log.catalogue.shown(rows)].to_struct()
        return pl.DataFrame(columns)

    def _clicks(self, rows: Ints, now: int) -> pl.DataFrame:
        clicks = self._log.clicks
        near = np.arange(*clicks.rows.searchsorted([rows[0], rows[-1] + 1])) if len(rows) else rows
        pending = np.append(self._pending, near[np.isin(clicks.rows[near], rows)])
        is_due = clicks.times[pending] < now
        due, self._pending = pending[is_due], pending[~is_due]
        due = due[np.argsort(clicks.times[due], kind="stable")]
        # Unmatched clicks advance the click clock, or the engine would take a quiet spell for an outage.
        nothing = np.full(_CLOCK_TICKS, -1)
        return pl.DataFrame(
            {
                self._id: np.append(clicks.rows[due], nothing),
                "click_id": np.append(due, nothing),
                "timestamp": pl.Series(np.append(clicks.times[due], [now] * _CLOCK_TICKS)).cast(_TIME),
                "reward": np.append(clicks.rewards[due], np.zeros(_CLOCK_TICKS)),
                **self._metric,
            }
        )
