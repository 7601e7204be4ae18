"""Which topics a group's state was built from. Offsets mean nothing in any others."""

from pydantic import Field

from bandit_worker.messages.policy import Policy
from bandit_worker.messages.versioned import Model, Versioned

MANIFEST_KEY, TALLY_KEY = b"manifest", b"tally"
COMMIT_MARK = '{"bandit_worker":'
"""How the metadata of the worker's committed offsets begins."""


REPORT_PREFIX, RESULT_PREFIX = b"report/", b"result/"


def report_key(experiment: str) -> bytes:
    return REPORT_PREFIX + experiment.encode()


def result_key(policy: Policy) -> bytes:
    """The same run of an experiment always has the same one, so that a repeat overwrites."""
    start = f"{policy.started_at:%Y%m%dT%H%M%S.%fZ}" if policy.started_at else "unused"
    return RESULT_PREFIX + f"{policy.experiment}/{start}".encode()


class TopicIdentity(Model):
    name: str
    id: str | None
    """Changes when a topic is deleted and created again. Brokers before Kafka 2.8 give none."""


class Manifest(Versioned):
    inputs: list[TopicIdentity]
    internal: list[TopicIdentity]
    shards: int
    sources: list[TopicIdentity] = Field(default_factory=list)
    """The further topics that were ever read, since the shards keep their offsets."""
