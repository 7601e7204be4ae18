"""Puts numeric features on a common scale, so that an age and a price need no preparation."""

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.model import CategoryFeature, Feature, NumberFeature

_LIMIT = 10.0  # so that one absurd value cannot outweigh all the others
_UNKNOWN_SCALE = 1e300  # makes every value 0


def learn_scales(scales: Floats, values: Floats, settings: ExperimentConfig) -> Floats:
    """[centre and scale, feature]. Each is fixed by the first batch in which the feature varies."""
    scales = scales.copy()
    for column, kind in enumerate(settings.features.values()):
        if kind == "number" and not scales[1, column]:
            numbers = values[:, column][~np.isnan(values[:, column])].clip(-1e100, 1e100)
            if len(numbers) and numbers.min() < numbers.max():
                usual = numbers.clip(*np.quantile(numbers, [0.01, 0.99], method="nearest"))
                scales[:, column] = (
                    usual.mean(),
                    usual.std() if usual.min() < usual.max() else np.ptp(numbers),
                )
    return scales


def described_features(scales: Floats, settings: ExperimentConfig) -> list[Feature]:
    features: list[Feature] = []
    for (name, kind), (center, scale) in zip(settings.features.items(), scales.T.tolist(), strict=True):
        if kind != "number":
            features.append(CategoryFeature(name=name, categories=list(kind)))
        elif settings.raw_features:
            features.append(NumberFeature(name=name, center=0, scale=1, limit=None))
        else:
            features.append(
                NumberFeature(name=name, center=center, scale=scale or _UNKNOWN_SCALE, limit=_LIMIT)
            )
    return features
