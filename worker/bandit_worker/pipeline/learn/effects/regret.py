"""Regret under the model of `contextual`, on rows that are spread evenly over all impressions."""

from functools import partial

import numpy as np

from bandit_worker.bandits.diagnostics.context_regret import Comparators, draws_of_scores, expected_gaps
from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.columns.numbering import places_among
from bandit_worker.decision.effects import Effects
from bandit_worker.pipeline.formats.evidence import Samples
from bandit_worker.pipeline.learn.effects import sampling
from bandit_worker.pipeline.learn.lifecycle import were_live

_MOST_ROWS, _FEWEST_ROWS, _MOST_PAIRS = 4096, 1024, 300_000
_PARTS, _POOL_ROWS, _MOST_RIVALS = 16, 1024, 400


def rows_for(rows: Table, listed: int) -> Ints:
    offered = np.nan_to_num(rows["offered"], nan=listed).clip(1, _MOST_RIVALS).mean()
    return sampling.evenly(rows, int(np.clip(_MOST_PAIRS / offered, _FEWEST_ROWS, _MOST_ROWS)))


def regret_gaps(
    effects: Effects,
    sample: Samples,
    chosen: Ints,
    entries: Floats,
    known: Samples,
    listed: Table,
    weights: Floats,
    is_logistic: bool,
) -> tuple[Floats, Floats]:
    """As `expected_gaps`, for the `chosen` rows. The values of `sample` and `known` are the arms', indexed.

    The worker does not know which arms a request offered, only how many, and one of them. So it holds each
    impression against as many from those of the requests around it, which is right on average.
    """
    rng, rows = np.random.default_rng(0), sample.rows
    widest = int(np.nan_to_num(rows["offered"][chosen], nan=len(listed)).clip(1, None).max())
    shape = len(chosen), 1 + min(widest, max(_MOST_RIVALS, len(listed)))
    moments, is_live = np.zeros((2, *shape)), np.zeros(shape, np.bool_)
    for part in np.array_split(np.arange(len(chosen)), min(_PARTS, 1 + len(chosen) // 128)):
        own = rows[chosen[part]]
        shown = effects.moments(entries[part], effects.of_keys(own["arm"], sample.values[chosen[part]]))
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
    comparators = Comparators(rows["position"][chosen], same * is_among, is_live)
    return expected_gaps(comparators, weights, partial(draws_of_scores, *moments), is_logistic)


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
