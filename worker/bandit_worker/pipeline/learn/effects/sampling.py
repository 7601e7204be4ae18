"""A bounded sample of labelled impressions, which favours rewards, recent traffic and little-shown arms.

A row stays while its `draw` is below its `chance`, which only ever falls. So 1 / `chance` impressions are
like it (Horvitz and Thompson, 1952), and a click can bring back an impression that had been dropped.
"""

import numpy as np

from bandit_worker.columns.kernel import Floats, Ints, Table, concatenate
from bandit_worker.pipeline.formats.evidence import SAMPLE_EXTRAS, Samples
from bandit_worker.pipeline.formats.snapshot import LABELLED, EffectsState

_MOST_ROWS, _MOST_VALUES = 60_000, 1_200_000
_RECENT_IMPRESSIONS, _RECENCY, _BALANCE = 10_000, 0.75, 0.5
WITHDRAWN = -1
"""As a row's `clicks`."""


def room_for(features: int) -> int:
    return min(_MOST_ROWS, _MOST_VALUES // (features + LABELLED.itemsize // 8))


def no_rows(features: int) -> Samples:
    return Samples(np.empty(0, LABELLED), np.empty((0, features)))


def merged(parts: list[Samples]) -> Samples:
    rows = concatenate([each.rows for each in parts], LABELLED)
    return Samples(rows, np.concatenate([each.values for each in parts]))


def priorities(newer: Floats | Ints, of_arm: Floats) -> Floats:
    """From how many impressions have come since, and how many its arm has had."""
    return np.asarray((1 + newer / _RECENT_IMPRESSIONS) ** -_RECENCY * np.maximum(of_arm, 1) ** -_BALANCE)


def labelled(samples: Samples, keys: Ints, of_arms: Floats, cutoffs: Floats) -> Samples:
    """The new rows that the sample may want. Their arms index `keys` and `of_arms`."""
    given, extras = samples.rows, samples.values[:, -len(SAMPLE_EXTRAS) :]
    newer = np.arange(len(given))[::-1]
    chances = np.minimum(cutoffs[0] * priorities(newer, of_arms[given["arm"]]), 1)
    chances[given["is_click"] != 0] = 1  # each must replace its impression's row
    kept = np.flatnonzero(extras[:, 0] < chances)
    given, rows = given.take(kept), np.empty(len(kept), LABELLED)
    rows["time"], rows["position"], rows["arm"] = given["time"], given["position"], keys[given["arm"]]
    rows["clicks"] = np.where(given["is_withdrawn"], WITHDRAWN, given["is_click"])
    rows["reward"], rows["chance"] = given["before"] + given["reward"], chances[kept]
    for name, column in zip(SAMPLE_EXTRAS, extras[kept].T, strict=True):
        rows[name] = column
    return Samples(rows, samples.values[kept, : -len(SAMPLE_EXTRAS)])


def latest_rows(state: EffectsState) -> Samples:
    """The last row of each impression, in order of time."""
    sample = merged([state.sample, *state.new_rows])
    rows = sample.rows
    # A stable sort, so that an impression's clicks stay in order.
    ranks = np.where(rows["clicks"] == WITHDRAWN, 2, rows["clicks"])
    order = np.argsort((rows["draw"] * 2**53).astype(np.int64) * 4 + ranks, kind="stable")
    order = order[np.append(np.diff(rows["draw"][order]) != 0, True)[: len(order)]]
    order = order[rows["clicks"][order] != WITHDRAWN]
    return sample.take(order[np.argsort(rows["time"][order], kind="stable")])


def newer_impressions(rows: Table) -> Floats:
    counts = 1 / rows["chance"]
    return np.asarray(counts.sum() - counts.cumsum())


def thinned(sample: Samples, wanted: Floats, room: int) -> tuple[Samples, Floats]:
    """With at most `room` rows. Also returns what multiplies a miss's and a hit's priority in its chance."""
    rows, cutoffs = sample.rows, np.full(2, np.inf)
    is_hit = rows["reward"] != 0
    counts = np.bincount(is_hit, minlength=2)
    for kind, most in enumerate(np.maximum(room - counts[::-1], room // 2)):
        if counts[kind] > most:
            own = is_hit == kind
            cutoffs[kind] = np.partition(rows["draw"][own] / wanted[own], most)[most]
    if np.isinf(cutoffs).all():
        return sample, cutoffs
    rows["chance"] = np.minimum(rows["chance"], cutoffs[is_hit.astype(np.intp)] * wanted)
    return sample.where(rows["draw"] < rows["chance"]), cutoffs


def likelihood_weights(rows: Table, wanted: Floats, cutoffs: Floats) -> Floats:
    """1 / `chance`, scaled down to what the sample really tells, so that no variance is understated.

    The scale does not depend on a row's own reward, and so adds no bias.
    """
    counts = 1 / rows["chance"]
    hits = counts[rows["reward"] != 0].sum() / max(counts.sum(), 1)
    of_miss, of_hit = np.minimum(cutoffs[:, None] * wanted, 1)
    return np.asarray(counts / ((1 - hits) / of_hit + hits / of_miss))


def evenly(rows: Table, count: int, weights: Floats | float = 1.0) -> Ints:
    """Up to that many rows in order, perhaps with repeats, that each stand for as many impressions."""
    ends = np.cumsum(weights / rows["chance"])
    if not len(rows) or ends[-1] == len(rows) <= count:
        return np.arange(len(rows))
    # Irregular within its step, or the rows could fall in with a cycle in the traffic.
    places = np.arange(count) + np.random.default_rng(0).random(count)
    return np.asarray(ends.searchsorted(places * ends[-1] / count).clip(max=len(rows) - 1))
