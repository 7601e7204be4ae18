"""Runs a sample through the worker's own join."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.outcomes import ACCEPTED, INVALID, ORPHAN
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.formats.inputs import CLICKS_TOPIC, input_id_of
from bandit_worker.pipeline.formats.shuffle import BY_BOTH, BY_IMPRESSION, REWARD_CODES, metric_key
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.pipeline.join.attribution import EARLY, is_in_window
from bandit_worker.pipeline.join.ledger import DECISION, Ledger, impression_keys
from bandit_worker.pipeline.join.refusals import refusal


class Matches(NamedTuple):
    """Some of a sample's clicks, each with the impression or the unit's window that it found."""

    places: Ints
    """Among all the clicks."""
    times: Ints
    decisions: Table

    @property
    def found(self) -> Bools:
        return np.asarray(self.decisions["is_found"] == 1)

    @property
    def delays(self) -> Ints:
        return np.asarray(self.times - self.decisions["time"])

    def having(self, outcome: int) -> Bools:
        return np.asarray(self.found & (self.decisions["outcome"] == outcome))

    def outside_window(self, which: Bools) -> int:
        """How many of those clicks the join would not credit for their time, whatever their amounts."""
        return int((which & self.found & ~is_in_window(self.delays, self.decisions["window"])).sum())


def has_impression_id(clicks: Table) -> Bools:
    """Of a click that goes only to its unit, the row does not tell."""
    return np.isin(clicks["route"], (BY_IMPRESSION, BY_BOTH))


class JoinedSample:
    """The sample goes in as one batch, so no row is late or has expired."""

    def __init__(self, config: Config, rows: Rows, arm_keys: dict[str, dict[int, str]]) -> None:
        driver = Driver(config, learns=False)
        ledger = driver.shard.ledger = Ledger()
        driver.run_batch({input_id_of(CLICKS_TOPIC): rows})
        self.clicks, shown = rows.clicks, rows.impressions
        self._held = {each.origin: each for each in rows.held_letters}
        self.longest_window = int(shown["window"].max(where=shown["unit_experiment"] == 0, initial=0))
        """Of the impression experiments."""

        places, (decisions,) = np.flatnonzero(has_impression_id(self.clicks)), ledger.decisions
        # A click that only unit experiments want is no sign of how well impressions join.
        by_impression = (each.rewards for each in config.experiments.values() if not each.is_by_unit)
        others = config.reward_metrics.difference(*by_impression)
        is_own = ~np.isin(self.clicks["metric"][places], list(map(metric_key, others)))
        self.by_impression = Matches(places[is_own], self.clicks["time"][places[is_own]], decisions[is_own])

        openers = shown[ledger.accepted(lambda: impression_keys(shown, shown["arm"]))]
        self.by_unit = {
            name: _by_unit(
                self.clicks, openers[np.isin(openers["arm"], list(arms))], config.settings_for(name)
            )
            for name, arms in arm_keys.items()
            if config.settings_for(name).is_by_unit
        }
        """For each unit experiment that has exposures, the clicks that have a unit and one of its metrics."""

        self.is_invalid: Bools = np.zeros(len(self.clicks), np.bool_)
        for outcome in (INVALID, ACCEPTED):  # a click that counts anywhere is not rejected
            for each in (self.by_impression, *self.by_unit.values()):
                self.is_invalid[each.places[each.having(outcome)]] = outcome == INVALID

    def dead_letter(self, place: int) -> DeadLetter:
        """Of a click that some experiment finds invalid."""
        click = self.clicks[place]
        return refusal(self._held[click["input_id"], click["offset"]], click["reward"]).letter()


def _by_unit(clicks: Table, windows: Table, settings: ExperimentConfig) -> Matches:
    """Each with its unit's last window to open by then. The join would not say if that has closed."""
    kinds = np.full(len(clicks), -1)
    for metric, kind in settings.rewards.items():
        kinds[(clicks["metric"] == metric_key(metric)) & (clicks["unit"] != 0)] = REWARD_CODES[kind]
    clicks = clicks[places := np.flatnonzero(kinds >= 0)]
    decisions = np.zeros(len(clicks), DECISION)
    known = np.flatnonzero(np.isin(clicks["unit"], windows["unit"]))
    # In order of unit and time, a click's window is the last one before it, if that is its own unit's.
    units = np.append(windows["unit"], clicks["unit"][known])
    order = np.lexsort((np.append(windows["time"], clicks["time"][known] + EARLY), units))
    is_click = order >= len(windows)
    before = order[np.maximum.accumulate(np.where(is_click, 0, np.arange(len(order))))]
    is_found = is_click & (before < len(windows)) & (units[before] == units[order])
    found = known[order[is_found] - len(windows)]
    decisions["is_found"][found] = 1
    for name in ("time", "arm", "window"):
        decisions[name][found] = windows[name][before[is_found]]
    is_inside = is_in_window(clicks["time"] - decisions["time"], decisions["window"])
    is_refused = clicks["refused_by"] >> kinds[places] & 1 == 1
    decisions["outcome"] = np.select([~is_inside, is_refused], [ORPHAN, INVALID], ACCEPTED)
    return Matches(places, clicks["time"], decisions)
