"""Scores any arm from its features and its name, under the model of `contextual`."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bandit_worker.core.errors import SelectionError
from bandit_worker.core.feature_values import Categories, arm_keys, as_number
from bandit_worker.decision.encoding import Encoder, Floats, between_knots, standardised, width_of
from bandit_worker.messages.model import CategoryFeature, ContextModel, Effect, Feature

Indexes = NDArray[np.intp]
Memberships = tuple[Indexes, Floats]
"""[membership, arm] The rows of the effects that it has, and what multiplies each."""

_NUMBERS = frozenset({float, int, type(None)})


def packed(array: NDArray[Any], dtype: str = "<f4") -> str:
    return b64encode(array.astype(dtype).tobytes()).decode()


def _unpacked(text: str, *shape: int, dtype: str = "<f4") -> NDArray[Any]:
    return np.frombuffer(b64decode(text), dtype).reshape(shape)


def term_vectors(entries: Floats, terms: Indexes) -> Floats:
    """[context, term] `terms` is [term, factor], filled up with 0, which is the entry that is always 1."""
    vectors = entries.take(terms[:, 0], axis=1)
    for factors in terms.T[1:]:
        if np.count_nonzero(factors):
            vectors *= entries.take(factors, axis=1)
    return vectors


def memberships(features: Sequence[Feature], values: Floats, own_rows: Indexes) -> Memberships:
    """From `Encoder.values`, and rows of the arms' own effect. Rows are numbered through all effects."""
    count = 2 + sum(3 if each.kind == "number" and each.knots else 1 for each in features)
    rows, loadings, at, first = np.zeros((count, len(values)), np.intp), np.ones((count, len(values))), 1, 1
    for feature, column in zip(features, values.T, strict=True):
        if isinstance(feature, CategoryFeature):
            rows[at] = np.where(column >= 0, column + first, first + len(feature.categories))
        else:
            rows[at] = first
            loadings[at] = numbers = standardised(
                column, feature.center, feature.scale, feature.limit or np.inf
            )
            if feature.knots:
                (below, part), at = between_knots(numbers, feature.knots), at + 2
                rows[at - 1], rows[at] = below + (first + 1), below + (first + 2)
                loadings[at - 1], loadings[at] = 1 - part, part
        at, first = at + 1, first + width_of(feature) + 1
    rows[-1] = first + own_rows
    return rows, loadings


class Effects:
    """Each row is a regression on the context's terms. An arm's score is the sum of its rows'."""

    def __init__(self, model: ContextModel) -> None:
        """Raises `ValueError` if the model's parts do not fit together."""
        self._features, size = model.arm_features, len(model.terms)
        self._categories = {
            each.name: Categories(each.categories) for each in self._features if each.kind == "category"
        }
        self._terms = np.array([[*each, 0, 0, 0][:3] for each in model.terms], np.intp).reshape(size, 3)
        intercepts = [_unpacked(each.intercepts, -1, 2) for each in model.effects]
        slopes = [_slopes(each, size - 1) for each in model.effects]
        keys = _unpacked(model.effects[-1].keys, -1, dtype="<u4")
        if (
            list(map(len, intercepts)) != [1, *(width_of(each) + 1 for each in self._features), len(keys) + 1]
            or not 0 <= self._terms.min() <= self._terms.max() < Encoder(model.features, True).size
        ):
            raise ValueError("The model's effects or terms do not match its features.")
        firsts = np.cumsum([0, *map(len, slopes)])
        self._slopes_of = np.concatenate(
            [
                first + np.arange(len(a)).clip(max=len(b) - 1)
                for first, a, b in zip(firsts, intercepts, slopes, strict=False)
            ]
        )
        self._intercepts = np.concatenate(intercepts).T.astype(np.float64, order="C")
        self._slopes = np.concatenate(slopes).transpose(1, 2, 0).astype(np.float64, order="C")
        # A last key that none equals stands for the row of all other arms.
        self._own_rows = np.append(keys.argsort(), len(keys))
        self._keys = np.append(keys, 1 << 32)[self._own_rows].astype(np.int64)

    def of_arms(self, arms: Sequence[str], described: Mapping[str, Any] | None = None) -> Memberships:
        """`described` has each arm's features."""
        values = np.full((len(arms), len(self._features)), np.nan)
        if described is not None and self._features:
            tables = list(map(described.__getitem__, arms))
            if set(map(type, tables)) != {dict}:
                tables = list(map(_as_dict, tables))
            for at, feature in enumerate(self._features):
                values[:, at] = self._read(feature, list(map(dict.get, tables, repeat(feature.name))))
        return self.of_keys(np.fromiter(arm_keys(arms), np.int64, len(arms)), values)

    def of_keys(self, keys: NDArray[np.int64], values: Floats) -> Memberships:
        places = self._keys.searchsorted(keys)
        places[self._keys[places] != keys] = -1
        return memberships(self._features, values, self._own_rows[places])

    def moments(self, entries: Floats, arms: Memberships) -> tuple[Floats, Floats]:
        """[context, arm] The posterior mean and standard deviation of each score."""
        return self.moments_of_terms(term_vectors(entries, self._terms), arms)

    def moments_of_terms(self, vectors: Floats, arms: Memberships) -> tuple[Floats, Floats]:
        vectors, (rows, loadings) = vectors[:, 1:], arms
        slopes_of, intercepts, moments = self._slopes_of.take(rows), self._intercepts.take(rows, axis=1), []
        for own, slopes in zip(intercepts, self._slopes, strict=True):
            parts = (vectors @ slopes).take(slopes_of, axis=1)
            parts += own
            parts *= loadings
            moments.append(parts.sum(axis=1))
            vectors, loadings = vectors * vectors, loadings * loadings
        return moments[0], np.sqrt(moments[1])

    def _read(self, feature: Feature, values: list[Any]) -> Any:
        """As `Encoder.values`, without a Python call for each arm where the values are plain."""
        if (categories := self._categories.get(feature.name)) is None:
            if not _NUMBERS.issuperset(map(type, values)):
                values = list(map(as_number, values))
            numbers = np.array(values, np.float64)
            numbers[np.isinf(numbers)] = np.nan
            return numbers
        try:
            indexes = np.fromiter(map(categories.exact.get, values, repeat(np.nan)), np.float64, len(values))
        except TypeError:  # a list, which is no category
            return list(map(categories.index, values))
        for at in np.isnan(indexes).nonzero()[0].tolist():
            indexes[at] = categories.index(values[at])
        return indexes


def _as_dict(features: object) -> dict[str, object]:
    if features is not None and not isinstance(features, Mapping):
        raise SelectionError("`eligible` must map each arm to a mapping of its features.")
    return dict(features or {})


def _slopes(effect: Effect, terms: int) -> NDArray[Any]:
    return _unpacked(effect.slopes, -1, 2, terms) if terms else np.zeros((1, 2, 0))
