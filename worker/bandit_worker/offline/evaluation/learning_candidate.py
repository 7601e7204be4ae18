"""A candidate that learns, in the worker's own engine, from the rows that it is given."""

import numpy as np
import polars as pl

from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.events import CLICK_METRIC
from bandit_worker.offline.evaluation.log import BanditLog
from bandit_worker.offline.evaluation.propensities import PolicyPropensities, Propensities
from bandit_worker.pipeline.engine import Engine

_NAME = "candidate"
_ROWS_AT_ONCE = 1 << 17
_CLOCK_TICKS = 3
_TIME = pl.Datetime("us", "UTC")


class LearningCandidate:
    def __init__(self, log: BanditLog, settings: ExperimentConfig) -> None:
        self._log, self._features = log, list(settings.used_features)
        logged = (log.arms[arm] for arm in np.flatnonzero(np.bincount(log.arm)))
        arms = settings.arms or sorted({*logged, *settings.pinned})
        self._id = settings.id_field
        self._metric = {} if settings.goal == CLICK_METRIC else {"metric": settings.goal}
        table = settings.model_dump(exclude={"archive_after"})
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
        return PolicyPropensities(self._log, self._engine.policy(_NAME)).at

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
        context = {"context": log.contexts[rows][self._features].to_struct()} if self._features else {}
        return pl.DataFrame(columns | context)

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
