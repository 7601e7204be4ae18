"""Multi-armed bandits on Kafka: join impressions with clicks, learn, and publish a policy."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bandit_worker.config import Config
    from bandit_worker.engine import Engine
    from bandit_worker.errors import BanditError
    from bandit_worker.evaluation.api import evaluate
    from bandit_worker.messages.events import Click, Impression
    from bandit_worker.messages.policy import Policy
    from bandit_worker.serving.selector import Selector

__all__ = ["BanditError", "Click", "Config", "Engine", "Impression", "Policy", "Selector", "evaluate"]

_MODULES = {
    "BanditError": "errors",
    "Click": "messages.events",
    "Config": "config",
    "Engine": "engine",
    "Impression": "messages.events",
    "Policy": "messages.policy",
    "Selector": "serving.selector",
    "evaluate": "evaluation.api",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a program which only reads policies does not load numba.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
