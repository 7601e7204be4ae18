"""`[assignments]`: where selectors keep each unit's arm."""

from pydantic import SecretStr

from bandit_worker.config.section import Section


class AssignmentsConfig(Section):
    url: SecretStr
    """`sqlite:///assignments.db` for one machine, or `redis://host:6379` for many."""
