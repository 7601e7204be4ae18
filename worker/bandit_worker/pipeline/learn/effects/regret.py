"""Regret under the model of `contextual`, on rows that are spread evenly over all impressions."""

from functools import partial

import numpy as np

from bandit_worker.bandits.diagnostics.context_regret import (
    Comparators,
    draws_of_scores,
    expected_gaps,
    regrets_by_epoch,
)
from bandit_worker.bandits.diagnostics.regret import Regrets
from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.columns.numbering import places_among
from bandit_worker.decision.effects import Effects
from bandit_worker.decision.encoding import Encoder
from bandit_worker.messages.model import ContextModel
from bandit_worker.pipeline.formats.evidence import Samples
from bandit_worker.pipeline.formats.snapshot import (
    EffectsFit,
    position_class,
)
from bandit_worker.pipeline.learn.effects import sampling
from bandit_worker.pipeline.learn.effects.training import Training
from bandit_worker.pipeline.learn.lifecycle import were_live

_MOST_ROWS, _FEWEST_ROWS, _MOST_PAIRS = 4096, 1024, 300_000
_PARTS, _POOL_ROWS, _MOST_RIVALS = 16, 1024, 400


def regrets_of(fit: EffectsFit, shown: Floats) -> Regrets:
    """`shown` is [epoch] impressions. Those since the last estimate are taken to be like its last rows."""
    gaps, total = fit.gaps[1:], float(shown.sum())
    if not gaps.size:
        return Regrets(np.zeros(len(shown)), np.zeros(len(shown)), (0.0, 0.0))
    more = round(gaps.shape[1] * min(fit.fitted.impressions / max(fit.searched.impressions, 1) - 1, 10))
    last = gaps[:, -(gaps.shape[1] // 10 + 1) :].mean(axis=1, keepdims=True)
    gaps = np.hstack([gaps, last.repeat(max(more, 0), axis=1)])
    return regrets_by_epoch(gaps * total / gaps.shape[1], fit.gap_variances * total**2, shown)


def estimate(
    model: ContextModel, training: Training, listed: Table, examination: Floats
) -> tuple[Floats, Floats]:
    """[time, the traffic's or an even split's, row] for one impression, and the variances of their means."""
    state, rows = training.state, training.rows
    if not len(rows) or not len(training.known.rows):
        return np.empty((3, 0)), np.zeros(2)
    chosen = _rows_for(rows, len(listed))
    comparators, moments = _alternatives(model, training, chosen, listed)
    weights = examination[position_class(comparators.positions)] * training.unit
    draws = partial(draws_of_scores, *moments)
    gaps, variances = expected_gaps(comparators, weights, draws, training.settings.is_logistic)
    times = rows["time"][chosen].astype(np.float64)
    if state.changes and state.fit and (past := state.fit.gaps).size:  # this model does not hold before them
        count, old = (int(each.searchsorted(state.changes[-1][0])) for each in (times, past[0]))
        gaps[:, :count] = past[1:, np.arange(count) * old // max(count, 1)]
    unsampled = max(1 - len(chosen) / max(state.impressions, 1), (~np.isnan(rows["offered"])).mean())
    variances += unsampled * len(chosen) * np.var([gaps[0], gaps[1] - gaps[0]], axis=1)
    return np.vstack([times, gaps]), variances / len(chosen) ** 2


def _rows_for(rows: Table, listed: int) -> Ints:
    offered = np.nan_to_num(rows["offered"], nan=listed).clip(1, _MOST_RIVALS).mean()
    return sampling.evenly(rows, int(np.clip(_MOST_PAIRS / offered, _FEWEST_ROWS, _MOST_ROWS)))


def _alternatives(
    model: ContextModel, training: Training, chosen: Ints, listed: Table
) -> tuple[Comparators, Floats]:
    """With the [mean or deviation, row, arm] scores of the shown arm, and then of those that were offered.

    The worker does not know which arms a request offered, only how many, and one of them. So it holds each
    impression against as many from those of the requests around it, which is right on average.
    """
    rng, rows, known, effects = np.random.default_rng(0), training.rows, training.known, Effects(model)
    entries = Encoder(model.features, intercept=True).vectors(training.contexts[chosen])
    widest = int(np.nan_to_num(rows["offered"][chosen], nan=len(listed)).clip(1, None).max())
    shape = len(chosen), 1 + min(widest, max(_MOST_RIVALS, len(listed)))
    moments, is_live = np.zeros((2, *shape)), np.zeros(shape, np.bool_)
    for part in np.array_split(np.arange(len(chosen)), min(_PARTS, 1 + len(chosen) // 128)):
        own = rows[chosen[part]]
        shown = effects.moments(entries[part], effects.of_keys(own["arm"], training.arm_values[chosen[part]]))
        moments[:, part, 0] = np.einsum("mii->mi", shown)
        if len(free := part[np.isnan(own["offered"])]) and len(listed):
            places = np.s_[1 : 1 + len(listed)]
            arms = effects.of_keys(listed["key"], _features(known, listed["key"], rng))
            moments[:, free, places] = effects.moments(entries[free], arms)
            is_live[free, places] = were_live(listed, rows["time"][chosen[free]])
        if len(limited := part[~np.isnan(own["offered"])]):
            keys, counts = _rivals(rows, chosen[limited], rng)
            found = effects.moments(entries[limited], effects.of_keys(keys, _features(known, keys, rng)))
            # Sampling without replacement, in proportion to the counts (Efraimidis and Spirakis, 2006).
            order = (rng.exponential(size=(len(limited), len(keys))) / counts).argsort()[:, : shape[1] - 1]
            places = np.s_[1 : 1 + order.shape[1]]
            moments[:, limited, places] = np.take_along_axis(np.array(found), order[None], axis=2)
            is_live[limited, places] = np.arange(order.shape[1]) < rows["offered"][chosen[limited], None]
    # An arm's error is the same wherever it stands in a row.
    same = np.argmax((np.abs(moments[0, :, 1:] - moments[0, :, :1]) < 1e-9) & is_live[:, 1:], axis=1) + 1
    is_among = np.abs(moments[0, np.arange(len(same)), same] - moments[0, :, 0]) < 1e-9
    return Comparators(rows["position"][chosen], same * is_among, is_live), moments


def _rivals(rows: Table, near: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """The arms that were offered around these rows, and how often."""
    margin = max(_POOL_ROWS - int(near[-1] - near[0]), 0) // 2
    rivals = rows["rival"][max(near[0] - margin, 0) : near[-1] + margin + 1]
    rivals = rng.permutation(rivals[~np.isnan(rivals)].astype(np.int64))
    firsts = np.sort(np.unique(rivals, return_index=True)[1])
    end = firsts[_MOST_RIVALS] if len(firsts) > _MOST_RIVALS else None
    return np.unique(rivals[:end], return_counts=True)


def _features(known: Samples, keys: Ints, rng: np.random.Generator) -> Floats:
    """An arm that was never shown is taken to be like those that were shown the least."""
    places = places_among(known.rows["arm"], keys)
    if (is_unknown := places < 0).any():
        impressions = known.rows["impressions"]
        places[is_unknown] = rng.choice(np.flatnonzero(impressions == impressions.min()), is_unknown.sum())
    return known.values[places]
