"""Reads the features that the config declares out of an impression's context."""

import numpy as np

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import Bytes, Floats, Ints, Table, kernel, table_type
from bandit_worker.columns.objects import BOOLEAN, FLOAT, INTEGER, NULL, as_float
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.contextual.values import as_category, as_number
from bandit_worker.ingest.names import hash_name

# A feature's categories are a run of hashes in one list. A number has none.
_FEATURE = table_type("first_category", "categories")


def feature_field(name: str) -> str:
    return f"context.{name}"


class FeatureTables:
    """Every experiment's features, one experiment after another."""

    def __init__(self, experiments: list[ExperimentConfig]) -> None:
        declared = [each for settings in experiments for each in settings.used_features.items()]
        categories = [() if kind == "number" else kind for _, kind in declared]
        counts = list(map(len, categories))
        self.names = [name for name, _ in declared]
        self.features = np.array(list(zip(np.cumsum([2, *counts])[:-1], counts, strict=True)), _FEATURE)
        self.hashes = np.array(
            [hash_text(name) for each in [("false", "true"), *categories] for name in each]
        )


def plain_context(context: dict[str, object], settings: ExperimentConfig) -> dict[str, object]:
    """Spelled so that `read_features` takes it."""
    kinds = settings.used_features.items()
    return {name: (as_number if kind == "number" else as_category)(context.get(name)) for name, kind in kinds}


@kernel
def read_features(
    data: Bytes, tokens: Table, scratch: Bytes, features: Table, leaves: Ints, hashes: Ints, values: Floats
) -> bool:
    """Each number, or each category's index; NaN if missing. False if a value needs `plain_context` first."""
    for index in range(len(features)):
        feature, token = features[index], tokens[leaves[index, 0]]
        values[index] = np.nan
        if token["kind"] == NULL:
            continue
        if not feature["categories"]:
            if token["kind"] != FLOAT and token["kind"] != INTEGER and token["kind"] != BOOLEAN:
                return False
            values[index] = as_float(token["value"]) if token["kind"] == FLOAT else token["value"]
            continue
        if token["kind"] == FLOAT:
            return False
        if token["kind"] == BOOLEAN:
            key = hashes[token["value"]]
        else:
            key = hash_name(data, tokens, leaves[index], 0, scratch)[1]
        for category in range(feature["categories"]):
            if hashes[feature["first_category"] + category] == key:
                values[index] = category
                break
    return True
