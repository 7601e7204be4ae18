"""Divides visitors by the arm that is best for them, with a small policy tree (Athey and Wager, 2021).

Each split looks one further ahead, or it would miss winners that depend on two features together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints
from bandit_worker.messages.model import CategoryFeature, Feature

_MOST_SEGMENTS, _MOST_CONDITIONS, _MOST_ARMS, _MOST_CATEGORIES = 12, 48, 12, 12
_LEAST_SHARE, _LEAST_GAIN, _AHEAD = 0.015, 0.002, 0.9
_QUANTILES = np.arange(1, 8) / 8


class Condition(NamedTuple):
    feature: int
    value: float
    """The category's index, or the number that the feature is below."""
    holds: Bools


class Leaf(NamedTuple):
    conditions: list[tuple[Condition, bool]]
    rows: Ints


def find_segments(features: Sequence[Feature], values: Floats, rates: Floats) -> list[tuple[list[str], Ints]]:
    """Each one's description and rows, the largest first. `rates` is [context, arm]."""
    wins = np.bincount(rates.argmax(axis=1), minlength=rates.shape[1])
    rates = rates[:, np.argsort(-wins, kind="stable")[: min(np.count_nonzero(wins), _MOST_ARMS)]]
    leaves = [Leaf([], np.arange(len(rates)))]
    if rates.shape[1] > 1 and (conditions := _likeliest(list(_conditions(features, values)), rates)):
        holds = np.column_stack([each.holds for each in conditions])
        fewest, least = _LEAST_SHARE * len(rates), _LEAST_GAIN * np.abs(rates.max(axis=1)).sum()
        splits = [_best_split(holds, rates, fewest)]
        while len(leaves) < _MOST_SEGMENTS and max(splits)[0] > least:
            at = splits.index(max(splits))
            leaf, condition = leaves.pop(at), conditions[splits.pop(at)[1]]
            for side in (True, False):
                rows = leaf.rows[condition.holds[leaf.rows] == side]
                leaves.append(Leaf([*leaf.conditions, (condition, side)], rows))
                splits.append(_best_split(holds[rows], rates[rows], fewest))
    leaves.sort(key=lambda leaf: -len(leaf.rows))
    return [(list(_described(leaf, features, values)), leaf.rows) for leaf in leaves]


def _conditions(features: Sequence[Feature], values: Floats) -> Iterator[Condition]:
    for at, (feature, column) in enumerate(zip(features, values.T, strict=True)):
        if isinstance(feature, CategoryFeature):
            indexes, counts = np.unique(column[column >= 0], return_counts=True)
            for index in indexes[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]].tolist():
                yield Condition(at, index, column == index)
        elif len(numbers := np.sort(column[~np.isnan(column)])):
            bounds = numbers[(_QUANTILES * len(numbers)).astype(np.intp)].tolist()
            digits = 1 - int(np.floor(np.log10(min(feature.scale, 1e100))))
            for bound in sorted({round(each, digits) for each in bounds}):
                yield Condition(at, bound, np.nan_to_num(column, nan=feature.center) < bound)


def _likeliest(conditions: list[Condition], rates: Floats) -> list[Condition]:
    """Where there are too many, those under which the arms' advantages differ the most."""
    if len(conditions) <= _MOST_CONDITIONS:
        return conditions
    advantages = rates - rates.mean(axis=1, keepdims=True)
    holds = np.array([each.holds for each in conditions], np.float64)
    moved = np.square(holds @ (advantages - advantages.mean(axis=0))).sum(axis=1)
    order = np.argsort(-moved / (holds.var(axis=1) + 1e-9), kind="stable")
    return [conditions[at] for at in np.sort(order[:_MOST_CONDITIONS])]


def _best_split(holds: Bools, rates: Floats, fewest: float) -> tuple[float, int]:
    """Its gain in reward, and its condition."""
    marks, whole = holds.astype(np.float64), rates.sum(axis=0)
    both = (marks.T * rates.T[:, None]) @ marks  # [arm, condition, condition]
    inside = np.einsum("acc->ac", both)
    outside, only_second = whole[:, None] - inside, inside[:, None] - both
    now = inside.max(axis=0) + outside.max(axis=0)
    ahead = sum(
        (part.max(axis=0) + (side[..., None] - part).max(axis=0)).max(axis=1)
        for side, part in ((inside, both), (outside, only_second))
    )
    counts = marks.sum(axis=0)
    gains = (now + _AHEAD * (ahead - now) - whole.max()) * (np.minimum(counts, len(marks) - counts) >= fewest)
    return float(gains.max()), int(gains.argmax())


def _described(leaf: Leaf, features: Sequence[Feature], values: Floats) -> Iterator[str]:
    for at in sorted({condition.feature for condition, _ in leaf.conditions}):
        feature, name = features[at], features[at].name
        held, others = (
            [each.value for each, holds in leaf.conditions if each.feature == at and holds == side]
            for side in (True, False)
        )
        if not isinstance(feature, CategoryFeature):
            low, high = max(others, default=None), min(held, default=None)
            if low is None or high is None:
                yield f"{name} < {high:.12g}" if low is None else f"{name} >= {low:.12g}"
            else:
                yield f"{low:.12g} <= {name} < {high:.12g}"
        elif len(found := np.unique(values[leaf.rows, at])) == 1 and found[0] >= 0:
            yield f"{name} = {feature.categories[int(found[0])]}"
        else:
            yield f"{name} is not {' or '.join(feature.categories[int(each)] for each in others)}"
