"""Multi-armed bandits on Kafka: join impressions with clicks, learn, and publish a policy."""

from importlib import import_module
from typing import TYPE_CHECKING

from bandit_worker.core.installation import installation_remedy

if TYPE_CHECKING:
    from bandit_worker.bandits.policies.protocol import BasePolicy as BasePolicy
    from bandit_worker.bandits.policies.protocol import CandidateArms as CandidateArms
    from bandit_worker.client.selector import Selector as Selector
    from bandit_worker.config import Config as Config
    from bandit_worker.core.errors import BanditError as BanditError
    from bandit_worker.core.errors import NoPolicyError as NoPolicyError
    from bandit_worker.core.errors import SelectionError as SelectionError
    from bandit_worker.messages.events import Click as Click
    from bandit_worker.messages.events import Impression as Impression
    from bandit_worker.messages.policy import Policy as Policy
    from bandit_worker.offline.evaluation.api import evaluate as evaluate
    from bandit_worker.offline.policy_checks import check_policy as check_policy
    from bandit_worker.pipeline.engine import Engine as Engine

_MODULES = {
    "BanditError": "core.errors",
    "BasePolicy": "bandits.policies.protocol",
    "CandidateArms": "bandits.policies.protocol",
    "Click": "messages.events",
    "Config": "config",
    "Engine": "pipeline.engine",
    "Impression": "messages.events",
    "NoPolicyError": "core.errors",
    "Policy": "messages.policy",
    "SelectionError": "core.errors",
    "Selector": "client.selector",
    "check_policy": "offline.policy_checks",
    "evaluate": "offline.evaluation.api",
}
if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    # Imported on first use, so that a program which only reads policies does not load numba.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{__name__}.{name} is not available. {installation_remedy(error)}") from error
