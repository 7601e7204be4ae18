"""Counts what the heaviest units do on each arm, and finds those that are unlike all the others.

A unit is *outlying* on an arm when all of this holds:

- Its rate is surely beyond what people differ by: four times the others' odds, or a quarter. The margin
  narrows to 1.5 for a unit that alone would move the arm's rate by a tenth. "Surely" is Chernoff's bound,
  n KL(k / n, p) > 10, which holds for any values from 0 to 1 (Hoeffding, 1963).
- It matters: it moves the arm's sum by a quarter of a standard deviation.
- It is one of few: there are 20 others, and it is twice as heavy as they are, or 4 deviations from them.

In the others' rate a unit counts for four impressions at most, so bots cannot vouch for one another.
Where only clicks name the unit, its trials are its rewards in the whole experiment, and its rate is the share
of them on this arm.
"""

import math

import numpy as np

from bandit_worker.bandits.diagnostics.jumps import surprise
from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Bools, Floats, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.columns.numbering import Numbering
from bandit_worker.core.limits import MAX_UNIT_TALLIES
from bandit_worker.core.units import FOREVER, MINUTE, NEVER, SECOND
from bandit_worker.pipeline.formats.evidence import DELAY_EDGES, NO_DELAY, Traces
from bandit_worker.pipeline.formats.shuffle import METRIC_BITS
from bandit_worker.pipeline.formats.snapshot import POOL, TALLY, TallyState

_WIDEST_MARGIN, _NARROWEST_MARGIN, _TOLERATED_SHIFT = 4.0, 1.5, 0.1
_WIDEST_MARGIN_OF_SHARES = 2.0  # which do not depend on how keen a unit is
_SURE, _DEVIATIONS_THAT_MATTER = 10.0, 0.25
_FEWEST_OTHERS, _HEAVIER, _DEVIATIONS_APART = 20, 2.0, 4.0
_FULL_WEIGHT = 4.0  # trials
_MEAN_DELAYS = 3  # after which two thirds of the rewards have come, by Markov's inequality
# A count or an amount is scored from 0 to 1, which is 16 times the usual size of the first rewards.
_CLASSES_TO_TOP, _FIRST_REWARDS = 8, 100
_WAYS, _LOOK_AHEAD = 4, 8
_REVIEW_EVERY, _FAR_BACK = 10 * SECOND, 60 * MINUTE

# A pool's sums take every event for a unit of its own. Each kind of tally then has what to take off them.
_ALL, _BY_IMPRESSION, _BY_CLICK = range(3)
_TRIALS, _HITS, _GAINS, _LOSSES, _UNITS, _ROOTS, _SQUARES = range(7)
_SUMS = (3, 7)
EXEMPT = -1
"""As the experiment of a pool whose units are not judged."""


class Tallies:
    """A pool is an arm's traffic for one metric, or an experiment's. A tally is one unit's part in a pool."""

    def __init__(self, state: TallyState | None = None) -> None:
        self._numbering, self._tallies = Numbering(), np.zeros(MAX_UNIT_TALLIES, TALLY)
        self._pools, self._sums, self._reviewed_at = np.zeros(0, POOL), np.zeros((0, *_SUMS)), NEVER
        if state:
            self._numbering.number(state.keys)
            self._pools, self._sums, self._reviewed_at = state.pools, state.sums, state.reviewed_at
            self._tallies[state.places] = state.tallies

    def __len__(self) -> int:
        return len(self._numbering)

    def state(self) -> TallyState:
        places, used = np.flatnonzero(self._tallies["unit"]), len(self)
        pools = (self._numbering.keys, self._pools[:used], self._sums[:used])
        return TallyState(*pools, places, self._tallies.take(places), self._reviewed_at)

    def experiments(self, arms: Ints) -> Ints:
        """The key of each one's experiment, or 0 if it has not been given."""
        numbers = self._number(arms)
        return np.asarray(self._pools["experiment"][numbers])

    def set_experiments(self, arms: Ints, experiments: list[int]) -> None:
        numbers = self._number(arms)
        self._pools["experiment"][numbers] = experiments

    def forget(self, experiments: list[int]) -> None:
        is_own = np.isin(self._pools["experiment"], experiments)
        self._tallies[is_own[self._tallies["pool"]]], self._sums[is_own], self._pools[is_own] = 0, 0, 0

    def add(
        self, impressions: Table, clicks: Table, traces: Traces, now: int, clocks: Ints
    ) -> tuple[Ints, Ints]:
        """Returns the outlying units, and their experiments. The cells include what is traced.

        `clocks` is [metric, (key, click clock)], and its last is for any other metric.
        """
        shown, clicked = self._number(impressions["arm"]), self._pools_of(clicks)
        shown_by, clicked_by = self._number(traces.impressions["arm"]), self._pools_of(traces.clicks)
        state, places = (self._pools, self._sums), np.empty(len(shown_by) + len(clicked_by), np.int64)
        _pool_cells(*state, impressions, shown, clicks, clicked)
        count = _tally(*state, self._tallies, traces.impressions, shown_by, traces.clicks, clicked_by, places)
        places = places[:count]
        # A unit that has left may stand out later. The present may fall back, and shards differ on it.
        if not -_FAR_BACK < now - self._reviewed_at < _REVIEW_EVERY:
            places, self._reviewed_at = np.arange(len(self._tallies)), now
        is_judged = np.zeros(len(self._tallies), np.bool_)
        found = self._tallies.take(places[: _judge(*state, self._tallies, clocks, is_judged, places)])
        return np.abs(found["unit"]), self._pools["experiment"][found["pool"]]

    def _number(self, keys: Ints) -> Ints:
        numbers = self._numbering.number(keys)
        if len(self) > len(self._pools):
            self._pools, self._sums = (
                np.concatenate([each, np.zeros((len(self), *each.shape[1:]), each.dtype)])
                for each in (self._pools, self._sums)
            )
        return numbers

    def _pools_of(self, clicks: Table) -> Ints:
        """[click, (its arm's pool for the goal, that for its metric, its experiment's for its metric)]"""
        experiments, metrics = self.experiments(clicks["arm"]), clicks["reward_code"] * clicks["is_watched"]
        keys = np.column_stack([clicks["arm"], clicks["arm"] + metrics, ~experiments + metrics])
        numbers = self._number(keys.ravel()).reshape(-1, 3)
        self._pools["experiment"][numbers] = experiments[:, None]
        return numbers


@inlined
def _scores(size_before: int, size_after: int, moved: int, whole: Row) -> tuple[float, float, float]:
    """What a cell adds to the rewarded impressions, and to the scores of the gains and of the losses."""
    top = whole["sizes"] / max(whole["sized"], 1) + _CLASSES_TO_TOP
    hits = gains = losses = 0.0
    for size, count in ((size_before, -moved), (size_after, moved)):
        if size:
            score = count * 2.0 ** (min(abs(size) - top, 0.0) / 2)
            hits, gains, losses = hits + count, gains + score * (size > 0), losses + score * (size < 0)
    return hits, gains, losses


@kernel
def _pool_cells(
    pools: Table, sums: Floats, impressions: Table, shown: Ints, clicks: Table, clicked: Ints
) -> None:
    for index, cell in enumerate(impressions):
        sums[shown[index], _ALL, _TRIALS] += cell["impressions"]
        pools[shown[index]]["goal"] = cell["reward_code"] & METRIC_BITS
    for index, click in enumerate(clicks):
        whole = pools[clicked[index, 2]]
        if click["size"] and click["clicks"] > 0 and whole["sized"] < _FIRST_REWARDS:
            whole["sizes"] += abs(click["size"]) * click["clicks"]
            whole["sized"] += click["clicks"]
    for index, click in enumerate(clicks):
        own, whole = clicked[index, 1], clicked[index, 2]
        moved = click["clicks"] + click["corrections"]
        hits, gains, losses = _scores(click["size_before"], click["size"], moved, pools[whole])
        sums[whole, _ALL, _TRIALS] += hits
        sums[own, _ALL, _HITS] += hits
        sums[own, _ALL, _GAINS] += gains
        sums[own, _ALL, _LOSSES] += losses
        if click["delay_bin"] != NO_DELAY:
            pools[whole]["delays"] += hits * DELAY_EDGES[click["delay_bin"]]
        pools[own]["whole"] = whole


@inlined
def _first_way(tallies: Table, unit: int, pool: int) -> int:
    return scramble(unit + (pool << 32)) & len(tallies) - _WAYS


@inlined
def _find(tallies: Table, unit: int, pool: int) -> int:
    first = _first_way(tallies, unit, pool)
    for at in range(first, first + _WAYS):
        if tallies[at]["unit"] == unit and tallies[at]["pool"] == pool:
            return at
    return -1


@inlined
def _clear(tally: Row) -> None:
    tally["first"], tally["last"] = FOREVER, NEVER
    tally["trials"] = tally["hits"] = tally["gains"] = tally["losses"] = 0.0


@inlined
def _touch(tallies: Table, sums: Floats, unit: int, pool: int, base: int, time: int) -> int:
    """The tally's place. A new one pushes out the least used of its set, as in GreedyDual (Young, 1994).

    An event is worth more where there are few, so that busy experiments leave room for the others.
    """
    at = _find(tallies, unit, pool)
    if at < 0:
        at = first = _first_way(tallies, unit, pool)
        for way in range(first + 1, first + _WAYS):
            at = way if tallies[way]["priority"] < tallies[at]["priority"] else at
        least = tallies[at]["priority"]
        for way in range(first, first + _WAYS):
            tallies[way]["priority"] -= least
        tallies[at]["unit"], tallies[at]["pool"], tallies[at]["base"] = unit, pool, base
        _clear(tallies[at])
    tally = tallies[at]
    tally["priority"] += 1 / math.sqrt(max(sums[base, _ALL, _TRIALS], 1.0))
    tally["first"], tally["last"] = min(tally["first"], time), max(tally["last"], time)
    return at


@inlined
def _deduct(sums: Floats, tally: Row, sign: int) -> None:
    """Take off its pool, or put back, what the tally has beyond one unit's weight."""
    trials = tally["trials"]
    if trials <= 1:
        return
    weight = min(_FULL_WEIGHT / trials, 1.0)
    excess, target = (
        sign * (1 - weight),
        sums[tally["pool"], _BY_IMPRESSION if tally["unit"] > 0 else _BY_CLICK],
    )
    target[_TRIALS] += excess * trials
    target[_HITS] += excess * tally["hits"]
    target[_GAINS] += excess * tally["gains"]
    target[_LOSSES] += excess * tally["losses"]
    target[_UNITS] += sign * (trials - 1)
    target[_ROOTS] += sign * (trials - math.sqrt(trials))
    target[_SQUARES] += sign * tally["hits"] * (1 - weight * tally["hits"] / trials)


@inlined
def _add_trials(tallies: Table, sums: Floats, trace: Row, pool: int, trials: float) -> int:
    at = _touch(tallies, sums, trace["unit"], pool, pool, trace["bucket"] << trace["level"])
    _deduct(sums, tallies[at], -1)
    tallies[at]["trials"] += trials
    _deduct(sums, tallies[at], +1)
    return at


@kernel
def _tally(
    pools: Table,
    sums: Floats,
    tallies: Table,
    impressions: Table,
    shown: Ints,
    clicks: Table,
    clicked: Ints,
    places: Ints,
) -> int:
    """Lists the places of the tallies that are worth judging, and returns how many."""
    count = 0
    for index, trace in enumerate(impressions):
        ahead = min(index + _LOOK_AHEAD, len(shown) - 1)
        first = _first_way(tallies, impressions[ahead]["unit"], shown[ahead])
        for way in range(first, first + _WAYS):
            prefetch(tallies, way)
        if trace["unit"] > 0:
            places[count] = _add_trials(tallies, sums, trace, shown[index], 1.0)
            count += tallies[places[count]]["trials"] > _FULL_WEIGHT
    for index, click in enumerate(clicks):
        unit, time, own, whole = (
            click["unit"],
            click["bucket"] << click["level"],
            clicked[index, 1],
            clicked[index, 2],
        )
        moved = click["clicks"] + click["corrections"]
        hits, gains, losses = _scores(click["size_before"], click["size"], moved, pools[whole])
        base = clicked[index, 0] if unit > 0 else whole
        at = _find(tallies, unit, base) if unit > 0 else _add_trials(tallies, sums, click, base, hits)
        if at < 0 or time < tallies[at]["first"]:  # its impression was in a tally that has been pushed out
            continue
        trials, first = tallies[at]["trials"], tallies[at]["first"]
        places[count] = _touch(tallies, sums, unit, own, base, time)
        tally, count = tallies[places[count]], count + 1
        if tally["first"] < first:
            _clear(tally)
        _deduct(sums, tally, -1)
        tally["trials"] = trials
        tally["hits"] += hits
        tally["gains"] += gains
        tally["losses"] += losses
        _deduct(sums, tally, +1)
    return count


@inlined
def _times_odds(rate: float, factor: float) -> float:
    return factor * rate / (1 + (factor - 1) * rate)


@inlined
def _is_outlying(pools: Table, sums: Floats, tally: Row, trials: float, clocks: Ints) -> bool:
    kind = _BY_IMPRESSION if tally["unit"] > 0 else _BY_CLICK
    own, base, pool = sums[tally["pool"]], sums[tally["base"]], pools[tally["pool"]]
    total, weight = base[_ALL, _TRIALS], min(_FULL_WEIGHT / tally["trials"], 1.0)
    units, rest = total - base[kind, _UNITS] - 1, total - trials
    others = total - base[kind, _TRIALS] - min(trials, _FULL_WEIGHT)
    if min(units, others) < _FEWEST_OTHERS:
        return False

    # The square of the mean root, which one giant does not raise much.
    usual = ((total - base[kind, _ROOTS] - math.sqrt(trials)) / units) ** 2
    mean = (own[_ALL, _HITS] - own[kind, _HITS]) / (others + min(trials, _FULL_WEIGHT))
    square = (own[_ALL, _HITS] - own[kind, _SQUARES]) / (others + min(trials, _FULL_WEIGHT))
    is_apart = (tally["hits"] / trials - mean) ** 2 > _DEVIATIONS_APART**2 * (square - mean**2)
    if trials <= _HEAVIER * (usual + 1) and not is_apart:
        return False

    due = 0.0  # the impressions that are old enough to have been rewarded. Only the goal's tally knows.
    if kind == _BY_IMPRESSION and tally["pool"] == tally["base"] and own[_ALL, _HITS] > 0:
        delay = pools[pool["whole"]]["delays"] / max(sums[pool["whole"], _ALL, _TRIALS], 1.0)
        at = 0
        while at < len(clocks) - 1 and clocks[at, 0] != pool["goal"]:
            at += 1
        age = clocks[at, 1] - tally["first"] - _MEAN_DELAYS * delay
        due = trials * min(max(age / (tally["last"] - tally["first"] + 1), 0.0), 1.0)
    widest = _WIDEST_MARGIN if kind == _BY_IMPRESSION else _WIDEST_MARGIN_OF_SHARES
    margin = min(max(1 + _TOLERATED_SHIFT * rest / trials, _NARROWEST_MARGIN), widest)
    for column, score in ((_HITS, tally["hits"]), (_GAINS, tally["gains"]), (_LOSSES, tally["losses"])):
        theirs = max(own[_ALL, column] - own[kind, column] - weight * score, 0.0)
        rate, error = theirs / others, 2 * math.sqrt(theirs + 1) / others
        high = _times_odds(min(rate + error + 1 / others, 1 - 1 / others), margin)
        low = _times_odds(min(max(rate - error, 0.0), 1 - 1 / others), 1 / margin)
        matters = _DEVIATIONS_THAT_MATTER * math.sqrt(rate * rest)
        if score > max(high * trials, rate * trials + matters) and surprise(score, trials, high) > _SURE:
            return True
        if 0 <= score < min(low * due, rate * due - matters) and surprise(score, due, low) > _SURE:
            return True
    return False


@kernel
def _judge(pools: Table, sums: Floats, tallies: Table, clocks: Ints, is_judged: Bools, places: Ints) -> int:
    """Moves the places of the outlying ones to the front, and returns how many there are."""
    count = 0
    for place in places:
        tally = tallies[place]
        if tally["trials"] <= 1 or is_judged[place] or pools[tally["pool"]]["experiment"] in (0, EXEMPT):
            continue
        is_judged[place], base = True, _find(tallies, tally["unit"], tally["base"])
        trials = max(tally["trials"], tallies[base]["trials"])
        if base >= 0 and _is_outlying(pools, sums, tally, trials, clocks):
            places[count], count = place, count + 1
    return count
