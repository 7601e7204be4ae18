"""From a context to the vector that a model multiplies."""

from collections.abc import Mapping, Sequence
from operator import call
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bandit_worker.core.feature_values import Categories, as_number
from bandit_worker.messages.model import CategoryFeature, Feature, NumberFeature

Floats = NDArray[np.float64]

_LARGEST = 1e100  # keeps every score finite


def width_of(feature: Feature) -> int:
    return len(feature.categories) if isinstance(feature, CategoryFeature) else 1 + len(feature.knots)


def standardised(numbers: Floats, center: Any, scale: Any, limit: Any) -> Floats:
    """A missing one is 0."""
    scaled: Floats = (numbers - center) / scale
    scaled[scaled != scaled] = 0
    np.minimum(np.maximum(scaled, -limit, out=scaled), limit, out=scaled)
    return scaled


def between_knots(numbers: Floats, knots: Sequence[float]) -> tuple[NDArray[np.intp], Floats]:
    """For each the knot below it, and how far it is towards the next."""
    places = np.interp(numbers, knots, np.arange(len(knots)))
    below = np.minimum(places.astype(np.intp), len(knots) - 2)
    return below, places - below


class Encoder:
    """The vector is 1 (if there is an intercept), then each feature's entries, in order."""

    def __init__(self, features: Sequence[Feature], intercept: bool) -> None:
        self._intercept = int(intercept)
        self._names = [each.name for each in features]
        self._readers = [
            Categories(each.categories).index if isinstance(each, CategoryFeature) else as_number
            for each in features
        ]
        starts = np.cumsum([intercept, *map(width_of, features)], dtype=np.int64)
        self._knots = [
            (column, each.knots)
            for column, each in zip(starts.tolist(), features, strict=False)
            if isinstance(each, NumberFeature) and each.knots
        ]
        self.size = int(starts[-1])
        self._is_number = np.array([isinstance(each, NumberFeature) for each in features], np.bool_)
        self._number_columns = starts[:-1][self._is_number]
        self._category_columns = starts[:-1][~self._is_number]
        numbers = [
            (each.center, each.scale, each.limit or _LARGEST)
            for each in features
            if isinstance(each, NumberFeature)
        ]
        self._centers, self._scales, self._limits = np.array(numbers).reshape(-1, 3).T.copy()
        self._numbers = np.flatnonzero(self._is_number)
        first, count = int(self._number_columns.min(initial=self.size)), len(self._number_columns)
        is_one_run = self._number_columns.max(initial=0) < first + count  # which numpy copies faster
        self._number_places = slice(first, first + count) if is_one_run else self._number_columns

    def values(self, context: Mapping[str, object]) -> Floats:
        """[1, feature]: each number, or each category's index or UNLISTED. NaN is absent."""
        return np.array([list(map(call, self._readers, map(context.get, self._names)))], np.float64)

    def vectors(self, values: Floats) -> Floats:
        vectors = np.zeros((len(values), self.size))
        vectors[:, : self._intercept] = 1
        if len(self._number_columns):
            numbers = values.take(self._numbers, axis=1)
            vectors[:, self._number_places] = standardised(numbers, self._centers, self._scales, self._limits)
        for column, knots in self._knots:
            rows, (below, part) = np.arange(len(values)), between_knots(vectors[:, column], knots)
            vectors[rows, column + 1 + below], vectors[rows, column + 2 + below] = 1 - part, part
        if len(self._category_columns):
            indexes = values[:, ~self._is_number]
            rows, which = np.nonzero(indexes >= 0)
            vectors[rows, self._category_columns[which] + indexes[rows, which].astype(np.int64)] = 1
        return vectors
