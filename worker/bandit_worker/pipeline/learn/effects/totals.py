"""Each arm's impressions and reward by epoch, since a sample has too few rows of any one product."""

import numpy as np

from bandit_worker.columns.grouping import GREATEST, LEAST, SUM, SUM_FLOATS, combine
from bandit_worker.columns.kernel import Floats, Ints, Table, concatenate
from bandit_worker.columns.numbering import places_among
from bandit_worker.core.limits import MAX_CATALOGUE
from bandit_worker.core.units import MINUTE
from bandit_worker.pipeline.formats.evidence import Samples
from bandit_worker.pipeline.formats.snapshot import KNOWN_ARM, TOTAL, EffectsState, position_class
from bandit_worker.pipeline.learn.epochs import widened

_MOST_TOTALS = 300_000
_SUMS = np.array([LEAST, GREATEST, SUM, SUM_FLOATS, SUM_FLOATS])


def totals_of(rows: Table, keys: Ints, rewards: Floats, level: int, examination: Floats) -> Table:
    """Of new samples, whose arms index `keys`."""
    totals = np.empty(len(rows), TOTAL)
    totals["arm"], totals["start"], totals["level"] = keys[rows["arm"]], rows["time"] >> level << level, level
    totals["first"] = totals["last"] = rows["time"]
    totals["impressions"] = counts = 1 - rows["is_click"] - rows["is_withdrawn"]
    totals["examined"], totals["reward"] = counts * examination[position_class(rows["position"])], rewards
    return combine(totals, _SUMS).copy()


def described_arms(samples: Samples, keys: Ints, columns: slice) -> Samples:
    """The last features of each arm in new samples."""
    places = np.full(len(keys), -1)
    shown = np.flatnonzero(samples.rows["is_click"] == 0)
    places[samples.rows["arm"][shown]] = shown
    rows = np.zeros(np.count_nonzero(places >= 0), KNOWN_ARM)
    rows["arm"] = keys[places >= 0]
    return Samples(rows, samples.values[places[places >= 0], columns])


def impressions_of(arms: Table, keys: Ints) -> Floats:
    return np.append(arms["impressions"], 0.0)[places_among(arms["arm"], keys)]


def settle(state: EffectsState) -> None:
    """Sum the new totals into epochs, which are wider where there are many arms, and list the arms."""
    totals = concatenate([state.totals, *state.new_totals], TOTAL).copy()
    while True:
        totals["start"], totals["level"] = widened(totals["start"], totals["level"], state.now + state.ageing)
        totals = combine(totals, _SUMS)
        if len(totals) <= _MOST_TOTALS or len(np.unique(totals["start"])) <= 2:
            break
        state.ageing = 2 * state.ageing + MINUTE
    described = [state.arms, *state.new_arms][::-1]
    keys, latest = np.unique(np.concatenate([each.rows["arm"] for each in described]), return_index=True)
    values = np.concatenate([each.values for each in described])[latest]
    arms = np.zeros(len(keys), KNOWN_ARM)
    arms["arm"] = keys
    places = places_among(arms["arm"], totals["arm"])
    totals, places = totals[places >= 0], places[places >= 0]
    arms["impressions"] = np.bincount(places, totals["impressions"], len(arms))
    np.maximum.at(arms["last"], places, totals["last"])
    is_kept = arms["impressions"] > 0
    is_kept[np.argsort(-arms["last"], kind="stable")[MAX_CATALOGUE:]] = False
    state.arms = Samples(arms, values).where(is_kept)
    order = np.lexsort((totals["start"], places))
    state.totals, state.new_totals, state.new_arms = totals.take(order[is_kept[places[order]]]), [], []
