"""The topics that the worker owns: creating them, and checking those that an administrator made."""

from typing import NamedTuple

from kafka import errors
from kafka.admin import ConfigResource

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.errors import BanditError
from bandit_worker.kafka.clients import explained
from bandit_worker.kafka.store import KafkaStore, patiently
from bandit_worker.limits import MAX_INTERNAL_MESSAGE_BYTES

# The worker deletes from these itself, when it knows that a record is no longer needed.
_KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_LOG = _KEPT | {"max.message.bytes": str(MAX_INTERNAL_MESSAGE_BYTES), "segment.bytes": str(16 << 20)}
# Small segments are compacted soon, so that a new reader has little to read.
_LATEST = {
    "cleanup.policy": "compact",
    "max.message.bytes": "4000000",
    "segment.bytes": str(4 << 20),
    "segment.ms": "60000",
    "min.cleanable.dirty.ratio": "0.1",
}


class TopicPlan(NamedTuple):
    partitions: int
    settings: dict[str, str]


def own_topics(kafka: KafkaConfig, shards: int) -> dict[str, TopicPlan]:
    return {
        kafka.shuffle_topic: TopicPlan(shards, _LOG),
        kafka.evidence_topic: TopicPlan(1, _LOG),
        kafka.snapshots_topic: TopicPlan(shards + 1, _LOG | {"segment.bytes": str(8 << 20)}),
        kafka.status_topic: TopicPlan(1, _LATEST),
        kafka.policies_topic: TopicPlan(1, _LATEST),
        kafka.dead_letters_topic: TopicPlan(1, {}),
    }


def create_topics(store: KafkaStore, plans: dict[str, TopicPlan]) -> None:
    """Those that are missing, with three replicas where there are that many brokers."""
    missing = plans.keys() - store.topics(plans).keys()
    if not missing:
        return
    replicas = min(len(patiently("describe the cluster", store.admin.describe_cluster)["brokers"]), 3)
    safety = {"min.insync.replicas": str(max(replicas - 1, 1))}
    wanted = {
        name: {
            "num_partitions": plan.partitions,
            "replication_factor": replicas,
            "configs": plan.settings | safety,
        }
        for name, plan in plans.items()
        if name in missing
    }
    for result in patiently("create topics", lambda: store.admin.create_topics(wanted, raise_errors=False))[
        "topics"
    ]:
        error, name = errors.for_code(result["error_code"]), result["name"]
        if error in (errors.PolicyViolationError, errors.InvalidConfigurationError):
            raise BanditError(
                f"Kafka refused to create {name}: {result['error_message']} Create it as docs/kafka.md says."
            )
        if error not in (errors.NoError, errors.TopicAlreadyExistsError):
            with explained(f"create {name}"):
                raise error({name})
    patiently("start the new topics", lambda: store.admin.wait_for_topics(missing))


def plans_for(store: KafkaStore) -> dict[str, TopicPlan]:
    """An existing shuffle topic decides the number of shards."""
    kafka = store.kafka
    shuffle = store.topics([kafka.shuffle_topic]).get(kafka.shuffle_topic)
    return own_topics(kafka, shuffle.partitions if shuffle else kafka.shards)


def check_own_topics(store: KafkaStore) -> list[str]:
    """Raises if an existing internal topic could lose state. Returns warnings about the policies topic."""
    kafka, plans = store.kafka, plans_for(store)
    topics = store.topics([*kafka.internal_topics, kafka.policies_topic])
    resources = [ConfigResource("topic", name) for name in topics]
    described = (
        patiently(
            "read the topics' settings", lambda: store.admin.describe_configs(resources, config_filter="all")
        )
        if topics
        else {}
    )
    faults, warnings = [], []
    for name, info in topics.items():
        settings = {key: each["value"] for key, each in described["topic"][name].items()}
        plan = plans[name]
        if name == kafka.policies_topic:
            if settings.get("cleanup.policy", "compact") != "compact":
                warnings.append(
                    f"Set cleanup.policy=compact on {name}, or a policy that stays the same will be deleted."
                )
            continue
        if not settings:
            raise BanditError(
                f"Not authorized to read the settings of {name}: grant the DescribeConfigs ACL on it."
            )
        needs = [
            f"{key}={plan.settings[key]}"
            for key in _KEPT
            if settings[key] != plan.settings.get(key, settings[key])
        ]
        if name != kafka.status_topic and int(settings["max.message.bytes"]) < MAX_INTERNAL_MESSAGE_BYTES:
            needs.append(f"max.message.bytes={MAX_INTERNAL_MESSAGE_BYTES}")
        if info.partitions != plan.partitions:
            needs.append(f"{plan.partitions} partition(s)")
        if needs:
            faults.append(f"{name} needs {', '.join(needs)}")
    if faults:
        raise BanditError(f"An internal topic could lose state: {'; '.join(faults)}. See docs/kafka.md.")
    return warnings
