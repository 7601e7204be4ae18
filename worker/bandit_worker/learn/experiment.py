"""All that the learner knows of one experiment."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table, concatenate, kernel
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.formats.evidence import Samples
from bandit_worker.formats.snapshot import ARM, ExperimentState
from bandit_worker.learn import context_model, roster
from bandit_worker.learn.conditions import Conditions
from bandit_worker.learn.context_model import ContextLearner
from bandit_worker.learn.history import empty_history, with_cells
from bandit_worker.units import FOREVER, NEVER, micros

_UNSEEN_ARM = np.array([(0, 0, 0, FOREVER, NEVER, NEVER, 0.0)], ARM)


class Cells(NamedTuple):
    """Evidence for one experiment. The cells' arms index `keys` and `names`."""

    keys: Ints
    names: list[str]
    impressions: Table
    impression_arms: Ints
    clicks: Table
    click_arms: Ints
    samples: Samples


class Experiment:
    def __init__(self, state: ExperimentState | None = None) -> None:
        self.state = state or ExperimentState([], np.empty(0, ARM), empty_history())
        self.settings: ExperimentConfig | None = None
        """None while the config lacks this experiment. Its counts are kept, in case it returns."""

    def __len__(self) -> int:
        return len(self.state.names)

    @property
    def served(self) -> Bools:
        return np.asarray(self.state.arms["served_until"] == FOREVER)

    def depends_on_clocks(self, click_clock: int, now: int) -> bool:
        """Whether the policy can change when the clocks move on from these times, without new evidence."""
        settings, arms = self.settings, self.state.arms
        if settings is None or not arms["impressions"].any():
            return False
        has_open_windows = arms["last_seen"].max() + micros(settings.attribution_window) > click_clock
        return bool(has_open_windows or settings.half_life or self.is_warming_up(now))

    def is_warming_up(self, now: int) -> bool:
        warm_up = micros(self.settings.warm_up) if self.settings else 0
        return warm_up > 0 and bool(now < self.state.arms["first_seen"].min(initial=FOREVER) + warm_up)

    def configure(self, settings: ExperimentConfig | None, now: int) -> None:
        self.settings = settings
        if settings:
            if settings.model_key != (self.state.context.model_key if self.state.context else 0):
                self.state.context = (
                    context_model.new_state(settings, len(self)) if settings.is_contextual else None
                )
            self._add_arms(list(roster.named_arms(settings)))
            self._review(now)

    def add(self, cells: Cells, now: int, click_clock: int, spare_arms: int) -> int:
        """Learn from the cells, and return how many events were left out of the totals for lack of room."""
        columns, untracked = self._make_room(cells, spare_arms)
        arms = self.state.arms
        arms["key"][columns[columns >= 0]] = cells.keys[columns >= 0]
        impressions, shown = cells.impressions, columns[cells.impression_arms]
        clicks, clicked = cells.clicks, columns[cells.click_arms]
        if (columns < 0).any():
            untracked += int(
                impressions["impressions"][shown < 0].sum() + clicks["clicks"][clicked < 0].sum()
            )
            impressions, shown = impressions[shown >= 0], shown[shown >= 0]
            clicks, clicked = clicks[clicked >= 0], clicked[clicked >= 0]
        _add_totals(arms, impressions, shown, clicks, clicked)
        if len(impressions) or len(clicks):
            self.state.history = with_cells(self.state.history, now, impressions, shown, clicks, clicked)
        if len(cells.samples.rows) and (learner := self.context_learner(now, click_clock)) and self.settings:
            # Contexts that were read under another config mean other things.
            own = cells.samples.where(cells.samples.values[:, 0] == self.settings.features_key)
            if len(own.rows):
                features = own.values[:, 1 : 1 + len(self.settings.features)]
                learner.add(Samples(own.rows, features).renumbered(columns))
        self._review(now)
        return untracked

    def context_learner(self, now: int, click_clock: int) -> ContextLearner | None:
        state, settings = self.state, self.settings
        if state.context is None or settings is None:
            return None
        return ContextLearner(state.context, settings, Conditions(state.history, settings, now, click_clock))

    def _make_room(self, cells: Cells, spare_arms: int) -> tuple[Ints, int]:
        """Each named arm's column, or -1 if it is not tracked; and the events of the arms that made way."""
        state, known, untracked = self.state, set(self.state.names), 0
        is_new = [name not in known for name in cells.names]
        newcomers = list(compress(cells.names, is_new))
        room = min(roster.room_for_arms(self.settings), len(self) + spare_arms)
        if newcomers and len(self) + len(newcomers) > room:
            shown = np.bincount(cells.impression_arms, cells.impressions["impressions"], len(cells.names))
            counts = np.concatenate([state.arms["impressions"], shown[is_new]])
            keep = roster.survivors(state.names + newcomers, counts, self.settings, max(room, len(self)))
            evicted = state.arms[~keep[: len(self)]]
            untracked = int(evicted["impressions"].sum() + evicted["clicks"].sum())
            newcomers = list(compress(newcomers, keep[len(self) :]))
            self._keep_arms(keep[: len(self)])
        self._add_arms(newcomers)
        columns = {name: column for column, name in enumerate(state.names)}
        return np.array([columns.get(name, -1) for name in cells.names], np.int64), untracked

    def _add_arms(self, names: list[str]) -> None:
        state, known = self.state, set(self.state.names) if names else set()
        if new := [name for name in names if name not in known]:
            state.names += new
            state.arms = concatenate([state.arms, _UNSEEN_ARM.repeat(len(new))], ARM)
            state.history.sums, state.history.positions = (
                np.concatenate([each, np.zeros((len(each), len(new), *each.shape[2:]))], axis=1)
                for each in (state.history.sums, state.history.positions)
            )
            if state.context:
                context_model.add_arms(state.context, len(new))

    def _keep_arms(self, keep: Bools) -> None:
        state = self.state
        if not keep.all():
            state.names, state.arms = list(compress(state.names, keep)), state.arms[keep]
            state.history.sums = np.ascontiguousarray(state.history.sums[:, keep])
            state.history.positions = np.ascontiguousarray(state.history.positions[:, keep])
            if state.context:
                context_model.keep_arms(state.context, keep)

    def _review(self, now: int) -> None:
        """Work out which arms may be served now."""
        if self.settings is None:
            return
        names, arms = self.state.names, self.state.arms
        absent = roster.absences(arms, self.state.history.epochs, now, self.settings)
        served = roster.served_arms(names, arms, absent, self.settings)
        _mark_served(arms, served, now)
        self._keep_arms(roster.listed_arms(names, arms, absent, self.settings))


@kernel
def _add_totals(arms: Table, impressions: Table, shown: Ints, clicks: Table, clicked: Ints) -> None:
    for index, cell in enumerate(impressions):
        arm = arms[shown[index]]
        arm["impressions"] += cell["impressions"]
        arm["first_seen"] = min(arm["first_seen"], cell["first"])
        arm["last_seen"] = max(arm["last_seen"], cell["last"])
    for index, click in enumerate(clicks):
        arm = arms[clicked[index]]
        arm["clicks"] += click["clicks"]
        arm["reward"] += click["reward"]


@kernel
def _mark_served(arms: Table, served: Bools, now: int) -> None:
    for index, arm in enumerate(arms):
        if served[index]:
            arm["served_until"] = FOREVER
        elif arm["served_until"] == FOREVER:
            arm["served_until"] = min(arm["last_seen"], now)
