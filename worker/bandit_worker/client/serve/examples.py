"""Requests for the API's description, which succeed under the config that is being served."""

from typing import Any

from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig, Kind
from bandit_worker.config.templates import is_template

_MOST_OFFERED = 3


def examples_of(config: Config) -> dict[str, Any]:
    """None sends an impression, so trying them teaches the model nothing."""
    names = sorted(
        config.experiments, key=lambda name: (name != config.default_experiment, is_template(name))
    )
    name, settings = names[0], config.experiments[names[0]]
    slate_name = next((each for each in names if not config.experiments[each].is_by_unit), name)
    decide, slate = _decision(config, name), _decision(config, slate_name)
    slate.pop("keep", None)
    options = {key: decide[key] for key in ("eligible", "keep") if key in decide}
    context = {"targetingKey": decide["unit"], **decide.get("context", {})}
    examples = {
        "experiment": decide["experiment"],
        "decide": decide,
        "slate": slate | {"length": min(2, len(_arms(config.experiments[slate_name])))},
        "seen": {"impressions": []},
        "reward": {
            "unit" if settings.is_by_unit else "impression_id": "example",
            "metric": settings.goal,
            "reward": 1,
        },
        "evaluate_flag": {"context": context | options | {"send": False}},
        "evaluate_flags": {"context": context},
    }
    if config.experiments[slate_name].is_by_unit:  # a unit has one arm, so no slate would succeed
        del examples["slate"]
    return examples


def _arms(settings: ExperimentConfig) -> list[str]:
    return [arm for arm in settings.arms or ("example-a", "example-b") if arm not in settings.disabled]


def _values(features: dict[str, Kind]) -> dict[str, object]:
    return {
        name: 1 if kind == "number" else "example" if kind == "category" else kind[0]
        for name, kind in features.items()
    }


def _decision(config: Config, name: str) -> dict[str, Any]:
    settings = config.experiments[name]
    context = _values(settings.features)
    offered = dict.fromkeys(_arms(settings)[:_MOST_OFFERED], _values(settings.arm_features))
    needs_keep = settings.is_by_unit and settings.sticky and not config.assignments
    return {
        "experiment": name.replace("*", "example"),
        "unit": "example",
        **({"context": context} if context else {}),
        **({} if settings.arms else {"eligible": _arms(settings)}),
        **({"eligible": offered} if settings.arm_features else {}),
        **({"keep": ""} if needs_keep else {}),
        "send": False,
    }
