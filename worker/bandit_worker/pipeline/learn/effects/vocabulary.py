"""Describes the features from a sample of their values: each number's scale and knots, and the categories."""

from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.models.scaling import UNKNOWN_SCALE, center_and_scale, known
from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.columns.numbering import places_among
from bandit_worker.config.experiment import Kind
from bandit_worker.core.feature_values import holder_of
from bandit_worker.decision.encoding import standardised
from bandit_worker.messages.model import CategoryFeature, Feature, NumberFeature
from bandit_worker.pipeline.formats.categories import Spellings

_LIMIT, _KNOTS, _MOST_NUMBERS = 5.0, (0.02, 0.25, 0.5, 0.75, 0.98), 4096
_FEWEST_ROWS, _CATEGORY_BYTES = 2, 24


class Vocabulary(NamedTuple):
    features: list[Feature]
    codes: list[Floats]
    """For each feature, the value that stands for each of its categories in a sample."""

    def indexed(self, values: Floats) -> Floats:
        """From a sample's values to those of `Encoder.values`."""
        values = values.copy()
        for column, feature, codes in zip(values.T, self.features, self.codes, strict=True):
            if isinstance(feature, CategoryFeature):
                places = places_among(codes, column)  # -1 is UNLISTED
                column[:] = np.where(np.isnan(column), np.nan, places)
        return values

    def entry_codes(self, column: int) -> Ints:
        """What tells each of a feature's entries from the others, in any vocabulary."""
        feature = self.features[column]
        if isinstance(feature, CategoryFeature):
            return self.codes[column].astype(np.int64)
        return np.arange(1 + len(feature.knots))


def describe(kinds: dict[str, Kind], values: Floats, spellings: Spellings, room: int) -> Vocabulary:
    """Of all features' categories, the commonest get the `room`. Long names take more of it."""
    counted = {
        at: _categories(kind, values[:, at], spellings, room)
        for at, kind in enumerate(kinds.values())
        if kind != "number"
    }
    ranked = sorted(
        (-count, rank, at) for at, each in counted.items() for rank, (count, *_) in enumerate(each)
    )
    chosen: dict[int, list[tuple[int, float, str]]] = {at: [] for at in counted}
    for _, rank, at in ranked:
        if (room := room - 1 - len(counted[at][rank][2].encode()) // (4 * _CATEGORY_BYTES)) < 0:
            break
        chosen[at].append(counted[at][rank])
    features: list[Feature] = []
    for at, (_, name) in enumerate(map(holder_of, kinds)):
        if at in chosen:
            features.append(CategoryFeature(name=name, categories=[each[2] for each in chosen[at]]))
        else:
            features.append(_number(name, values[:, at]))
    return Vocabulary(
        features, [np.array([each[1] for each in chosen.get(at, ())]) for at in range(len(kinds))]
    )


def _categories(kind: Kind, column: Floats, spellings: Spellings, most: int) -> list[tuple[int, float, str]]:
    """Each one's count, code and name, the commonest first."""
    codes, counts = np.unique(column[column >= 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    names = spellings if kind == "category" else dict(enumerate(kind))
    found = zip(counts[order].tolist(), codes[order].tolist(), strict=True)
    return [
        (count, code, names[int(code)]) for count, code in found if count >= _FEWEST_ROWS and code in names
    ]


def _number(name: str, column: Floats) -> NumberFeature:
    numbers = known(column)
    if len(numbers) > _MOST_NUMBERS:
        numbers = numbers[np.random.default_rng(0).integers(len(numbers), size=_MOST_NUMBERS)]
    center, scale = center_and_scale(numbers) or (0.0, UNKNOWN_SCALE)
    ordered, knots = np.sort(standardised(numbers, center, scale, _LIMIT)), list[float]()
    # Where one value is very common, the knots are spread over the others.
    for points in (ordered, np.unique(ordered)) if len(ordered) else ():
        if len(knots) < len(_KNOTS):
            knots = np.unique(points[(np.array(_KNOTS) * len(points)).astype(np.intp)]).tolist()
    return NumberFeature(name=name, center=center, scale=scale, limit=_LIMIT, knots=knots * (len(knots) > 2))
