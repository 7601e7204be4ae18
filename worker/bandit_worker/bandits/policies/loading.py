"""Imports the policies that a config names."""

from importlib import import_module, invalidate_caches
from inspect import signature

from bandit_worker.bandits.policies.protocol import BasePolicy
from bandit_worker.config import Config
from bandit_worker.config.policies import BUILT_IN_POLICIES
from bandit_worker.core.errors import ConfigError


def load_policies(config: Config) -> dict[str, type[BasePolicy]]:
    """Also the built-in ones. It runs modules, so the config must be the process's own, not from a topic."""
    own = {each.policy for each in config.experiments.values()} - BUILT_IN_POLICIES.keys()
    return BUILT_IN_CLASSES | {name: load_class(name) for name in sorted(own)}


def load_class(name: str) -> type[BasePolicy]:
    module_name, class_name = name.split(":")
    try:
        found = getattr(import_module(module_name, __package__), class_name, None)
    except (Exception, SystemExit) as error:
        invalidate_caches()  # so that the next try sees a file that has been added
        missing = (f"{error.name}.", f"{error.name}:") if isinstance(error, ModuleNotFoundError) else ()
        is_missing = name.startswith(missing)
        remedy = "Install it, or add its folder to PYTHONPATH" if is_missing else "Correct the module"
        raise ConfigError(
            f"The policy {name!r} cannot be imported ({type(error).__name__}: {error}). {remedy}."
        ) from error
    if found is None:
        raise ConfigError(f"The module {module_name} has no {class_name}. Correct the policy {name!r}.")
    if not (isinstance(found, type) and issubclass(found, BasePolicy)):
        raise ConfigError(f"The policy {name!r} must be a subclass of bandit_worker.BasePolicy.")
    try:
        policy = found()
        for method in (policy.shares, policy.scores):
            signature(method).bind("arms")
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"The policy {name!r} cannot be used ({type(error).__name__}: {error}). Give it a constructor "
            "with no arguments and `shares(self, arms)`; any `scores` takes the same."
        ) from error
    return found


BUILT_IN_CLASSES = {
    name: load_class(spec.implementation) for name, spec in BUILT_IN_POLICIES.items() if spec.implementation
}
