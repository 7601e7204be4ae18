"""Reads the features that the config declares out of an impression."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.hashing import hash_bytes, hash_text
from bandit_worker.columns.kernel import Bytes, Floats, Ints, Row, Table, inlined, kernel, table_type
from bandit_worker.columns.tokens import BOOLEAN, FLOAT, INTEGER, NULL, TEXT, as_float
from bandit_worker.config.experiment import ExperimentConfig, Kind
from bandit_worker.core.feature_values import UNLISTED, Categories, as_category, as_number
from bandit_worker.pipeline.ingest.folding import FOLD, fold_table, write_folded
from bandit_worker.pipeline.ingest.names import hash_name

# A feature's categories are a run of rows in one table. A number has none.
_DISCOVERED = -1  # in place of their count
_FEATURE = table_type("first_category", "categories", floats=("if_false", "if_true"))
# The hashes of its name and of its folded name (0 if another shares that), and the float that spells it.
_CATEGORY = table_type("exact", "folded", floats=("number",))


class Vocabulary(NamedTuple):
    categories: Table
    folds: Table
    scratch: Bytes
    """As long as the longest folded name."""


def _category_rows(categories: Categories) -> Iterator[tuple[int, int, float]]:
    folded = {index: hash_text(name) for name, index in categories.folded.items()}
    for name, index in categories.exact.items():
        number = as_number(name)
        is_spelled = number is not None and categories.index(number) == index
        yield hash_text(name), folded.get(index, 0), float(name) if is_spelled else np.nan


class FeatureTables:
    """Every experiment's features, one experiment after another."""

    def __init__(self, experiments: list[ExperimentConfig]) -> None:
        declared = [each for settings in experiments for each in settings.model_features.items()]
        features, rows, longest = [], list[tuple[int, int, float]](), 0
        for _, kind in declared:
            categories = Categories(() if isinstance(kind, str) else kind)
            count = _DISCOVERED if kind == "category" else len(categories.exact)
            features.append((len(rows), count, *map(categories.index, (False, True))))
            rows += _category_rows(categories)
            longest = max([longest, *(len(name.encode()) for name in categories.folded)])
        self.names, self.features = [name for name, _ in declared], np.array(features, _FEATURE)
        folds = fold_table() if rows else np.empty(0, FOLD)
        self.vocabulary = Vocabulary(np.array(rows, _CATEGORY), folds, np.empty(longest, np.uint8))


def plain_features(values: Mapping[str, object], kinds: dict[str, Kind]) -> dict[str, object]:
    """Spelled so that `read_features` takes it."""
    return {
        name: (as_number if kind == "number" else as_category)(values.get(name))
        for name, kind in kinds.items()
    }


@kernel
def _match_loosely(data: Bytes, token: Row, key: int, own: Table, folds: Table, scratch: Bytes) -> float:
    """For a value that no category is spelled like. `key` is its hash, unless it is a float."""
    if token["kind"] == TEXT:
        size = write_folded(data, token["value"], token["value"] + token["size"], folds, scratch)
        if size < 0:
            return UNLISTED
        key = hash_bytes(scratch, 0, size, 0)[0]
    is_float, number = token["kind"] == FLOAT, as_float(token["value"])
    for index in range(len(own)):
        if own[index]["number"] == number if is_float else own[index]["folded"] == key != 0:
            return index
    return UNLISTED


@inlined
def read_features(
    data: Bytes,
    tokens: Table,
    scratch: Bytes,
    features: Table,
    leaves: Ints,
    known: Vocabulary,
    values: Floats,
) -> bool:
    """As `Encoder.values` gives them, but for discovered categories. False if one needs `plain_features`."""
    for index in range(len(features)):
        feature, token = features[index], tokens[leaves[index, 0]]
        if token["kind"] == NULL or feature["categories"] == _DISCOVERED:
            values[index] = np.nan
        elif not feature["categories"]:
            if token["kind"] != FLOAT and token["kind"] != INTEGER and token["kind"] != BOOLEAN:
                return False
            values[index] = as_float(token["value"]) if token["kind"] == FLOAT else token["value"]
        elif token["kind"] == BOOLEAN:
            values[index] = feature["if_true"] if token["value"] else feature["if_false"]
        else:
            first = feature["first_category"]
            own = known.categories[first : first + feature["categories"]]
            key = 0 if token["kind"] == FLOAT else hash_name(data, tokens, leaves[index], 0, scratch)[1]
            for category in range(len(own)):
                if own[category]["exact"] == key:
                    values[index] = category
                    break
            else:
                values[index] = _match_loosely(data, token, key, own, known.folds, known.scratch)
    return True
