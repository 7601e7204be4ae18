"""Takes new samples into the state of `contextual`, at little cost for each."""

from collections.abc import Callable

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import micros
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.evidence import Samples, bucket_level
from bandit_worker.pipeline.formats.snapshot import (
    KNOWN_ARM,
    POSITION_CLASSES,
    TOTAL,
    EffectsState,
)
from bandit_worker.pipeline.learn.effects import sampling, totals
from bandit_worker.pipeline.learn.samples import capped_rewards

_MOST_PIECES, _MOST_SPELLINGS = 100, 10_000
_FEW_TOTALS = 50_000  # more are summed only once as many again have come


def new_state(settings: ExperimentConfig) -> EffectsState:
    no_arms = Samples(np.empty(0, KNOWN_ARM), np.empty((0, len(settings.arm_features))))
    sample = sampling.no_rows(len(settings.model_features))
    return EffectsState(settings.model_key, sample, np.empty(0, TOTAL), no_arms, np.full(2, np.inf))


def add(
    state: EffectsState,
    settings: ExperimentConfig,
    samples: Samples,
    keys: Ints,
    caps: Callable[[Ints], Floats],
    spellings: Spellings,
    now: int,
) -> None:
    """The samples' arms index `keys`. `now` is a time that the traffic has surely passed."""
    rows, features = samples.rows, len(settings.model_features)
    examination = state.fit.start.examination if state.fit else np.ones(POSITION_CLASSES)
    level = bucket_level(micros(settings.attribution_window))
    rewards = capped_rewards(rows, caps(keys))
    arms = totals.described_arms(samples, keys, np.s_[len(settings.features) : features])
    new = sampling.labelled(samples, keys, totals.impressions_of(state.arms.rows, keys), state.cutoffs)
    state.new_totals.append(totals.totals_of(rows, keys, rewards, level, examination))
    state.new_arms.append(arms)
    state.new_rows.append(new)
    if spellings:
        state.spellings = {
            key: spellings[key] for key in _categories_in(settings, new, arms) if key in spellings
        } | state.spellings
    clicks = int(np.count_nonzero(rows["is_click"]))
    state.impressions, state.clicks = state.impressions + len(rows) - clicks, state.clicks + clicks
    state.now = max(state.now, now)
    if (
        sum(map(len, state.new_totals)) > len(state.totals) + _FEW_TOTALS
        or len(state.new_totals) > _MOST_PIECES
    ):
        settle(state, settings)
    elif 2 * sum(len(each.rows) for each in state.new_rows) > sampling.room_for(features):
        (settle if len(state.totals) < _FEW_TOTALS else _thin)(state, settings)


def settle(state: EffectsState, settings: ExperimentConfig) -> None:
    """Merge what is new into the totals and the sample. Arrays are replaced, so a shallow copy is safe."""
    if state.new_totals:
        totals.settle(state)
        _thin(state, settings)
    if len(state.spellings) > _MOST_SPELLINGS:
        used = _categories_in(settings, state.sample, state.arms)
        state.spellings = {key: state.spellings[key] for key in used if key in state.spellings}


def _thin(state: EffectsState, settings: ExperimentConfig) -> None:
    sample, state.new_rows = sampling.latest_rows(state), []
    room = sampling.room_for(sample.values.shape[1])
    state.sample, cutoffs = sampling.thinned(sample, priorities_of(state, settings, sample.rows), room)
    # Once rows have been dropped, a cutoff that is not needed for now still says how they were weighed.
    state.cutoffs = np.where(np.isinf(cutoffs), 1.2 * state.cutoffs, cutoffs)


def forget(state: EffectsState, settings: ExperimentConfig, since: int, until: int) -> None:
    settle(state, settings)
    times, table = state.sample.rows["time"], state.totals
    state.sample = state.sample.where((times < since) | (times >= until))
    state.totals = table[(table["last"] < since) | (table["first"] >= until)]
    state.changes = [each for each in state.changes if each[0] < since]
    totals.settle(state)
    state.impressions, state.fit = int(state.totals["impressions"].sum()), None


def _categories_in(settings: ExperimentConfig, sample: Samples, arms: Samples) -> list[int]:
    tables = ((sample, settings.model_features), (arms, settings.arm_features))
    columns = [
        each.values[:, [kind == "category" for kind in kinds.values()]].ravel() for each, kinds in tables
    ]
    values = np.unique(np.concatenate(columns))
    found: list[int] = values[values >= 0].astype(np.int64).tolist()
    return found


def discounts_at(state: EffectsState, settings: ExperimentConfig, times: Ints) -> Floats:
    discounts = np.ones(len(times))
    for time, kept in state.changes:
        discounts[times < time] *= kept
    if settings.half_life:
        discounts *= 0.5 ** ((state.now - times).clip(0) / micros(settings.half_life))
    return discounts.clip(1e-12)


def priorities_of(state: EffectsState, settings: ExperimentConfig, rows: Table) -> Floats:
    found = sampling.priorities(
        sampling.newer_impressions(rows), totals.impressions_of(state.arms.rows, rows["arm"])
    )
    # Old rows teach little, but some must stay for the regret.
    return np.asarray(found * discounts_at(state, settings, rows["time"]).clip(0.05))
