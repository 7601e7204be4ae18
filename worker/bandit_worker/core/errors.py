"""Errors that a user can act on. The command line prints their message without a traceback."""


class BanditError(Exception):
    """Its message names the cause and the remedy."""


class ConfigError(BanditError, ValueError):
    """The config cannot be used."""


class NoPolicyError(BanditError, LookupError):
    """The experiment is unknown, or has no arm to serve yet."""


class PolicyError(BanditError):
    """A policy's class raised an error, gave an answer that cannot be used, or failed its checks."""


class LogError(BanditError):
    """Kafka did not do what was asked. Starting again from what is stored may succeed."""


class RegistryError(BanditError):
    """The schema registry did not say whether it has a schema. Asking again may succeed."""


class StateError(BanditError):
    """What is stored cannot give exact counts, so the worker must not go on."""


class SelectionError(BanditError, ValueError):
    """The request for a decision cannot be met."""


class ControlError(BanditError, ValueError):
    """The action cannot be taken on that experiment, and nothing has changed."""


class InvalidRecordError(Exception):
    """Its message is the dead letter's reason."""
