"""Keeps a regression's feature scales up to date, by a change of basis that keeps what it has learned."""

import numpy as np
from msgspec.structs import replace

from bandit_worker.bandits.models.scaling import UNKNOWN_SCALE, center_and_scale, known
from bandit_worker.columns.kernel import Floats
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.model import CategoryFeature, Feature, NumberFeature
from bandit_worker.pipeline.formats.snapshot import ContextState

_LIMIT = 10.0  # so that one absurd value cannot outweigh all the others
# A change of basis costs time, so it waits until a centre or a deviation is off by this share of the scale.
_SLACK = 0.3
_ABSURDLY_WIDE = 20.0


def rescale(state: ContextState, settings: ExperimentConfig) -> None:
    """Suit the scales to the contexts so far. Arrays are replaced, not changed, so a shallow copy is safe."""
    if settings.raw_features:
        return
    scales, entry = state.scales.copy(), 1
    basis = np.eye(settings.vector_size)  # from an old vector to the new one
    for column, kind in enumerate(settings.features.values()):
        numbers = state.reservoir.values[:, column]
        if kind == "number" and (new := _new_scale(known(numbers), *scales[:, column].tolist())):
            scales[:, column], basis[entry, [0, entry]] = new
        entry += 1 if kind == "number" else len(kind)
    if np.array_equal(scales, state.scales):
        return
    # These only start the next fit. A coefficient fitted in a narrow range must not be applied to a wide one.
    state.coefficients = state.coefficients.copy()
    state.coefficients[:, 0] -= state.coefficients[:, 1:] @ basis[1:, 0]
    state.scales, state.rewards = scales, state.rewards @ basis.T
    state.statistics = [
        replace(each, precision=basis @ each.precision @ basis.T, gradient=each.gradient @ basis.T)
        for each in state.statistics
    ]


def _new_scale(
    numbers: Floats, center: float, scale: float
) -> tuple[tuple[float, float], tuple[float, float]] | None:
    """A better centre and scale, if any, with the offset and the gain that take an old entry to them."""
    if not (found := center_and_scale(numbers, fallback=scale)):
        return None
    mean, deviation = found
    if not 0 < scale < _ABSURDLY_WIDE * deviation:
        # The sums cannot tell the earlier values apart, so all are taken for the first ones.
        first = np.median(numbers[:5])
        return (mean, deviation), (np.clip((first - mean) / deviation, -_LIMIT, _LIMIT), 0)
    if max(abs(mean - center), deviation - scale) < _SLACK * scale:
        return None
    deviation = max(deviation, scale)  # a narrower scale would magnify the values that were held at the limit
    return (mean, deviation), ((center - mean) / deviation, scale / deviation)


def described_features(scales: Floats, settings: ExperimentConfig) -> list[Feature]:
    features: list[Feature] = []
    for (name, kind), (center, scale) in zip(settings.features.items(), scales.T.tolist(), strict=True):
        if kind != "number":
            features.append(CategoryFeature(name=name, categories=list(kind)))
        elif settings.raw_features:
            features.append(NumberFeature(name=name, center=0, scale=1, limit=None))
        else:
            features.append(
                NumberFeature(name=name, center=center, scale=scale or UNKNOWN_SCALE, limit=_LIMIT)
            )
    return features
