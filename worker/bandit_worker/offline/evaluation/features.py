"""Columns of a data frame as the values and vectors that models take."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from bandit_worker.bandits.models.scaling import center_and_scale, known
from bandit_worker.columns.kernel import Floats
from bandit_worker.core.feature_values import Categories
from bandit_worker.decision.encoding import Encoder
from bandit_worker.messages.model import CategoryFeature, Feature, NumberFeature
from bandit_worker.offline.recordings.readers.spelling import as_numbers
from bandit_worker.offline.recordings.series import as_text

_MOST_CATEGORIES = 50
_LIMIT = 4.0


def _numbers(column: pl.Series) -> Floats:
    numbers = as_numbers(column).to_numpy()
    return np.where(np.isfinite(numbers), numbers, np.nan)


def feature_values(frame: pl.DataFrame, count: int, features: Sequence[Feature]) -> Floats:
    """[row, feature], as `Encoder.values` gives for one context."""
    values = np.full((count, len(features)), np.nan)
    for at, feature in enumerate(features):
        if (column := frame.get_column(feature.name, default=None)) is not None:
            if isinstance(feature, CategoryFeature):
                distinct = (texts := as_text(column)).drop_nulls().unique()
                indexes = list(map(Categories(feature.categories).index, distinct))
                column = texts.replace_strict(distinct, indexes, default=None, return_dtype=pl.Float64)
            values[:, at] = _numbers(column)
    return values


def commonest(column: pl.Series) -> tuple[str, ...]:
    """Its categories, in order of their counts."""
    counts = column.drop_nulls().alias("value").value_counts()
    counts = counts.with_columns(as_text(counts["value"])).filter(pl.col("value") != "")
    return tuple(counts.sort("count", "value", descending=True)["value"].head(_MOST_CATEGORIES))


class FrameEncoder:
    """Standardises each numeric column, and gives the others' commonest values an entry each."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._features: list[Feature] = []
        for column in frame.get_columns():
            if column.dtype.is_numeric():
                if found := center_and_scale(known(_numbers(column))):
                    number = NumberFeature(name=column.name, center=found[0], scale=found[1], limit=_LIMIT)
                    self._features.append(number)
            elif common := commonest(column):
                self._features.append(CategoryFeature(name=column.name, categories=list(common)))
        self._encoder = Encoder(self._features, intercept=False)

    def vectors(self, frame: pl.DataFrame, count: int) -> Floats:
        return self._encoder.vectors(feature_values(frame, count, self._features))
