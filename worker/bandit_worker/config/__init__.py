"""The TOML config."""

from bandit_worker.config.root import Config

__all__ = ["Config"]
