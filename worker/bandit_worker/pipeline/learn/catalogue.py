"""Under `contextual` the policy lists only the most shown arms. The others share one column, OTHERS.

Every arm's exact totals are kept here, so that an arm brings them along when it is listed.
"""

from itertools import compress, repeat
from operator import is_
from typing import Self

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints, Table, concatenate
from bandit_worker.columns.numbering import places_among
from bandit_worker.core.limits import MAX_CATALOGUE, MAX_LISTED_ARMS
from bandit_worker.core.units import HOUR, NEVER
from bandit_worker.messages.policy import OtherArms
from bandit_worker.pipeline.formats.snapshot import ARM, CatalogueState, ExperimentState
from bandit_worker.pipeline.learn import history
from bandit_worker.pipeline.learn.arm_totals import add_totals, set_keys
from bandit_worker.pipeline.learn.cells import Cells
from bandit_worker.pipeline.learn.lifecycle import OTHERS, OTHERS_KEY, UNSEEN_ARM

_TOTALS = ("impressions", "clicks", "reward", "crossovers", "discounted_impressions", "discounted_reward")
_KEPT_WHEN_FULL, _INCUMBENCY = 0.8, 1.5


def prominence(arms: Table, now: int) -> Floats:
    """Its impressions, which soon count for little once it is no longer shown."""
    return np.asarray(arms["impressions"] * 0.5 ** ((now - arms["last_seen"].clip(0)).clip(0) / HOUR))


def other_arms(experiment: ExperimentState) -> OtherArms | None:
    for row in experiment.arms[experiment.arms["key"] == OTHERS_KEY]:
        count = len(experiment.catalogue.names) + 1 - len(experiment.names) if experiment.catalogue else 0
        return OtherArms(arms=max(count, 0), **{name: row[name].item() for name in _TOTALS[:3]})
    return None


class Catalogue:
    def __init__(self, state: CatalogueState) -> None:
        self.state = state
        self._index()

    @classmethod
    def of(cls, experiment: ExperimentState) -> Self:
        is_arm = experiment.arms["key"] != OTHERS_KEY
        names = list(compress(experiment.names, is_arm))
        return cls(CatalogueState(names, experiment.arms[is_arm], np.full(len(names), NEVER)))

    def add(
        self, cells: Cells, listed: list[str], is_named: Bools, now: int
    ) -> tuple[Bools, list[str], Ints]:
        """Counts them. Returns which listed arms stay, those that join them, and the cells' places."""
        places = self._find([*cells.names, *filter(None, listed)], now)
        own, held = np.split(places, [len(cells.names)])
        arms, is_goal = self.state.arms, cells.clicks["is_watched"] == 0
        set_keys(arms, own, cells.keys)
        clicks = cells.clicks[is_goal], own[cells.click_arms[is_goal]]
        add_totals(arms, cells.impressions, own[cells.impression_arms], *clicks)

        others = listed.index(OTHERS)
        places = np.append(held, own[places_among(held, own) < 0])
        scores = prominence(arms.take(places), now)
        scores[: len(held)] = np.where(np.delete(is_named, others), np.inf, _INCUMBENCY * scores[: len(held)])
        is_chosen = np.isinf(scores)
        is_chosen[np.argsort(-scores, kind="stable")[: min(MAX_LISTED_ARMS, np.count_nonzero(scores))]] = True
        self.state.pooled_until[places[~is_chosen]] = arms["last_seen"][places[~is_chosen]]
        joining = places[len(held) :][is_chosen[len(held) :]].tolist()
        return np.insert(is_chosen[: len(held)], others, True), [self.state.names[at] for at in joining], own

    def columns(self, listed: list[str], cells: Cells, places: Ints) -> tuple[Ints, Ints, Ints]:
        """Of the cells' arms, impressions and clicks. A click goes to where its impression is."""
        others, until = listed.index(OTHERS), self.state.pooled_until[places]
        columns = places_among(np.array([self._places.get(name, -1) for name in listed]), places)
        columns[columns < 0] = others
        shown, clicked = (
            np.where(rows["bucket"] << rows["level"] <= until[arms], others, columns[arms])
            for rows, arms in ((cells.impressions, cells.impression_arms), (cells.clicks, cells.click_arms))
        )
        return columns, shown, clicked

    def copy_totals(self, experiment: ExperimentState) -> None:
        """To the listed arms. The others' column keeps the rest."""
        arms, others = experiment.arms, experiment.names.index(OTHERS)
        columns = np.delete(np.arange(len(arms)), others)
        own = self.state.arms.take(self._find([experiment.names[at] for at in columns], NEVER))
        for total in _TOTALS:
            arms[total][others] += (arms[total][columns] - own[total]).sum()
        for field in (*_TOTALS, "key", "first_seen", "last_seen"):
            arms[field][columns] = own[field]

    def pool(self, experiment: ExperimentState, leaving: Bools) -> None:
        """Adds what is known of these arms to the others' column."""
        arms, others = experiment.arms, experiment.names.index(OTHERS)
        for total in _TOTALS:
            arms[total][others] += arms[total][leaving].sum()
        arms["first_seen"][others] = min(arms["first_seen"][others], arms["first_seen"][leaving].min())
        history.pool_arms(experiment.history, leaving, others)
        for metric in experiment.metrics.values():
            metric.totals[others] += metric.totals[leaving].sum(axis=0)

    def _find(self, names: list[str], now: int) -> Ints:
        """Adds those that are new. If that makes too many, the least prominent are forgotten first."""
        state = self.state
        if None in (found := list(map(self._places.get, names))):
            if len(state.names) + found.count(None) > MAX_CATALOGUE:
                scores = prominence(state.arms, now)
                scores[[place for place in found if place is not None]] = np.inf
                keep = np.zeros(len(scores), np.bool_)
                keep[np.argsort(-scores, kind="stable")[: int(_KEPT_WHEN_FULL * MAX_CATALOGUE)]] = True
                self._keep(keep | np.isinf(scores))
            new = list(dict.fromkeys(compress(names, map(is_, found, repeat(None)))))
            self._places.update(zip(new, range(len(state.names), len(state.names) + len(new)), strict=True))
            state.names += new
            state.arms = concatenate([state.arms, UNSEEN_ARM.repeat(len(new))], ARM)
            state.pooled_until = np.append(state.pooled_until, np.full(len(new), NEVER))
            found = list(map(self._places.get, names))
        return np.array(found, np.int64)

    def _keep(self, keep: Bools) -> None:
        state = self.state
        state.names, state.arms = list(compress(state.names, keep)), state.arms[keep]
        state.pooled_until = state.pooled_until[keep]
        self._index()

    def _index(self) -> None:
        self._places = {name: place for place, name in enumerate(self.state.names)}
