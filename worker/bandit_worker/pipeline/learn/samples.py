"""Readies samples for a contextual model, and counts what it cannot use."""

import numpy as np

from bandit_worker.columns.kernel import Floats, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.policy import FeatureUse
from bandit_worker.pipeline.formats.evidence import SAMPLE_EXTRAS, Samples
from bandit_worker.pipeline.formats.snapshot import FEATURE_USE, Layout, SampleState

_RECENT_IMPRESSIONS = 1000


def new_sample_state(settings: ExperimentConfig, since: int) -> SampleState:
    return SampleState(np.zeros(len(settings.model_features), FEATURE_USE), {}, since)


def usable_samples(samples: Samples, state: SampleState, settings: ExperimentConfig) -> Samples:
    """With only the model's features as values, and under `contextual` the extras."""
    wanted, extras = settings.model_features, len(SAMPLE_EXTRAS) * settings.discovers
    parts = [
        _in_order(samples.where(samples.values[:, 0] == key), layout, wanted, extras)
        for key, layout in state.layouts.items()
    ]
    own = Samples.merge(parts)
    is_shown = own.rows["is_click"] == 0
    _count_features(state.features, own.values[is_shown, : len(wanted)], wanted)
    state.since = int(own.rows["time"][is_shown].min(initial=state.since))
    return own.where(own.rows["time"] >= state.since)


def capped_rewards(rows: Table, caps: Floats) -> Floats:
    """What each row adds to its impression's reward, within the cap. Their arms index `caps`."""
    limits, before, after = caps[rows["arm"]], rows["before"], rows["before"] + rows["reward"]
    is_over = np.maximum(np.abs(before), np.abs(after)) > limits
    if not is_over.any():
        return np.asarray(rows["reward"])
    return np.where(is_over, after.clip(-limits, limits) - before.clip(-limits, limits), rows["reward"])


def feature_uses(state: SampleState, settings: ExperimentConfig) -> list[FeatureUse]:
    return [
        FeatureUse(name=name, absent=absent, unknown=unknown, unusable_share=unusable / max(recent, 1))
        for name, (absent, unknown, unusable, recent) in zip(
            settings.model_features, state.features.tolist(), strict=True
        )
    ]


def _in_order(samples: Samples, layout: Layout, wanted: Layout, extras: int) -> Samples:
    """From the order of features and categories that the samples were read in, to the model's."""
    if not len(samples.rows):
        return Samples.none(len(wanted) + extras)
    values = samples.values[:, 1 : 1 + len(layout) + extras]
    if list(layout.items()) != list(wanted.items()):
        values = values[:, [*map(list(layout).index, wanted), *range(len(layout), len(layout) + extras)]]
        for column, (name, kind) in zip(values.T, wanted.items(), strict=False):
            if isinstance(kind, tuple):
                places = np.array([kind.index(category) for category in layout[name]])
                column[column >= 0] = places[column[column >= 0].astype(np.int64)]
    return Samples(samples.rows, values)


def _count_features(uses: Table, values: Floats, kinds: Layout) -> None:
    kept = np.exp(-len(values) / _RECENT_IMPRESSIONS)
    is_category = [kind != "number" for kind in kinds.values()]
    absent, unknown = np.isnan(values).sum(axis=0), (values < 0).sum(axis=0) * np.array(is_category, np.int64)
    uses["absent"] += absent
    uses["unknown"] += unknown
    uses["recent_unusable"] = kept * uses["recent_unusable"] + absent + unknown
    uses["recent"] = kept * uses["recent"] + len(values)
