"""The topics that the worker owns: creating them within the cluster's rules, and checking those it finds."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from kafka import errors

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.core.errors import BanditError
from bandit_worker.log.kafka.store import BROKEN_RULES, Creation, KafkaStore, NewTopic

_LEAST_MESSAGE_BYTES = 1_000_000
_SIZE = "max.message.bytes"
_MIB, _MINUTE_MS, _HOUR_MS = 1 << 20, 60_000, 3_600_000
_LARGER_SEGMENTS = (50 * _MIB, 100 * _MIB)

# The worker deletes from these itself, when it knows that a record is no longer needed.
_KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_COMPACTED = {"cleanup.policy": "compact"}
_DEFAULT_SIZE = {_SIZE: (1_048_588, _LEAST_MESSAGE_BYTES)}  # Kafka's own, which a broker may have lowered
# Disk is freed a segment at a time.
_FREED_SOON = _DEFAULT_SIZE | {
    "segment.bytes": (16 * _MIB, *_LARGER_SEGMENTS),
    "segment.ms": (24 * _HOUR_MS,),
}
# Only a closed segment is compacted, and a new reader has to read all that is not.
_COMPACTED_SOON = {
    "segment.bytes": (4 * _MIB, *_LARGER_SEGMENTS),
    "segment.ms": (_MINUTE_MS, 10 * _MINUTE_MS, _HOUR_MS, 4 * _HOUR_MS, 24 * _HOUR_MS),
    "min.cleanable.dirty.ratio": (0.1,),
    "max.compaction.lag.ms": (6 * _HOUR_MS, 7 * 24 * _HOUR_MS),
}
_CLUSTER_DEFAULT = -1


class TopicPlan(NamedTuple):
    partitions: int
    settings: dict[str, str]
    """Those that it needs."""
    optional: Mapping[str, tuple[object, ...]] = {}
    """Those that it can do without, each with the values to try, best first."""
    is_internal: bool = False


def own_topics(kafka: KafkaConfig, shards: int) -> dict[str, TopicPlan]:
    for_snapshots = _FREED_SOON | {"segment.bytes": (8 * _MIB, *_LARGER_SEGMENTS)}
    for_policies = _COMPACTED_SOON | {_SIZE: (4_000_000, *_DEFAULT_SIZE[_SIZE])}
    return {
        kafka.shuffle_topic: TopicPlan(shards, _KEPT, _FREED_SOON, is_internal=True),
        kafka.evidence_topic: TopicPlan(1, _KEPT, _FREED_SOON, is_internal=True),
        kafka.snapshots_topic: TopicPlan(shards + 1, _KEPT, for_snapshots, is_internal=True),
        kafka.status_topic: TopicPlan(1, _COMPACTED, _COMPACTED_SOON | _DEFAULT_SIZE, is_internal=True),
        kafka.policies_topic: TopicPlan(1, _COMPACTED, for_policies),
        kafka.dead_letters_topic: TopicPlan(1, {}, _DEFAULT_SIZE | {"cleanup.policy": ("delete",)}),
    }


def plans_for(store: KafkaStore) -> dict[str, TopicPlan]:
    """An existing shuffle topic decides the number of shards."""
    kafka = store.kafka
    shuffle = store.topics([kafka.shuffle_topic]).get(kafka.shuffle_topic)
    return own_topics(kafka, shuffle.partitions if shuffle else kafka.shards)


def create_topics(store: KafkaStore, plans: dict[str, TopicPlan], dry_run: bool = False) -> list[str]:
    """Those that are missing, or none if the cluster refuses one. Returns warnings."""
    existing = store.topics(plans)
    missing = {name: plan for name, plan in plans.items() if name not in existing}
    if not missing:
        return []
    replicas = min(store.broker_count(), 3)
    requests = {name: _best_request(store, name, plan, replicas) for name, plan in missing.items()}
    _raise_refusals(missing, store.create(requests, dry_run=True), requests)
    if not dry_run:
        _raise_refusals(missing, store.create(requests), requests)
        store.ask("start the new topics", lambda: store.admin.wait_for_topics(list(missing)))
    dropped = {key for name in missing for key in plans[name].optional.keys() - requests[name].settings}
    if not dropped:
        return []
    return [
        f"The cluster does not allow {', '.join(sorted(dropped))} on new topics. The worker does without, "
        "so old records may stay on disk for longer."
    ]


def _best_request(store: KafkaStore, name: str, plan: TopicPlan, replicas: int) -> NewTopic:
    """Found by dry runs, since a refusal need not say which setting it is about."""

    def is_allowed(request: NewTopic) -> bool:
        return store.create({name: request}, dry_run=True)[name].error not in BROKEN_RULES

    choices: dict[str, tuple[object, ...]] = {key: (value,) for key, value in plan.settings.items()}
    choices |= plan.optional
    safety = {"min.insync.replicas": (max(replicas - 1, 1),)}
    first = {key: str(values[0]) for key, values in (choices | safety).items()}
    if is_allowed(ideal := NewTopic(plan.partitions, replicas, first)):
        return ideal
    starts = (
        NewTopic(plan.partitions, count, settings)
        for count in (replicas, _CLUSTER_DEFAULT)
        for settings in (plan.settings, {})
    )
    if (best := next(filter(is_allowed, starts), None)) is None:
        return ideal
    for key, values in (choices | (safety if best.replicas == replicas else {})).items():
        if key not in best.settings:
            tries = [best._replace(settings=best.settings | {key: str(value)}) for value in values]
            best = next(filter(is_allowed, tries), best)
    return best


def _raise_refusals(
    plans: dict[str, TopicPlan], answers: dict[str, Creation], requests: dict[str, NewTopic]
) -> None:
    faults = []
    for name, plan in plans.items():
        error, reason, settings = answers[name]
        if error is errors.TopicAuthorizationFailedError:
            faults.append(f"an ACL is missing: CREATE on the topic {name}")
        elif error in BROKEN_RULES:
            faults.append(f"{name}: {(reason or error.__name__).rstrip('.')}")
        elif error is errors.NoError:
            # A setting that was refused may be the cluster's default, and one that was taken may be ignored.
            granted = dict.fromkeys(plan.settings, "") | requests[name].settings | settings
            if needs := _unmet(plan, granted):
                faults.append(f"{name} needs {', '.join(needs)}, which the cluster does not allow")
    if faults:
        raise BanditError(
            f"Kafka refuses to create topics: {'; '.join(faults)}. "
            "Have them allowed, or created as docs/kafka.md says."
        )


def check_own_topics(store: KafkaStore) -> list[str]:
    """Raises if an existing internal topic could lose state. Returns warnings."""
    kafka, plans = store.kafka, plans_for(store)
    topics = store.topics(plans)
    described, faults = store.settings(topics), []
    for name in kafka.internal_topics:
        if name not in topics:
            continue
        if described is not None and not described[name]:
            raise BanditError(
                f"Not authorized to read the settings of {name}: grant the DescribeConfigs ACL on it."
            )
        needs = _unmet(plans[name], described[name] if described else {})
        if topics[name].partitions != plans[name].partitions:
            needs.append(f"{plans[name].partitions} partition(s)")
        if needs:
            faults.append(f"{name} needs {', '.join(needs)}")
    if faults:
        raise BanditError(f"An internal topic could lose state: {'; '.join(faults)}. See docs/kafka.md.")
    return list(_warnings(kafka, described))


def _warnings(kafka: KafkaConfig, described: dict[str, dict[str, str]] | None) -> Iterator[str]:
    if described is None:
        yield (
            "This Kafka has no DescribeConfigs call, so the topics' settings cannot be checked. "
            "See that they stay as docs/kafka.md says. The worker stops if it loses stored state."
        )
        return
    policies, letters = kafka.policies_topic, kafka.dead_letters_topic
    if described.get(policies, {}).get("cleanup.policy", "compact") != "compact":
        yield f"Set cleanup.policy=compact on {policies}, or a policy that stays the same will be deleted."
    if "compact" in described.get(letters, {}).get("cleanup.policy", ""):
        yield f"Set cleanup.policy=delete on {letters}. Compaction does not suit dead letters."
    for name, what in ((policies, "policy"), (letters, "dead letter")):
        if _is_small(described.get(name, {})):
            yield f"Raise {_SIZE} on {name} to {_LEAST_MESSAGE_BYTES}, or a large {what} will not fit."


def _unmet(plan: TopicPlan, settings: Mapping[str, str]) -> list[str]:
    """Of the settings that the service reports, which need not be all."""
    needs = [f"{key}={value}" for key, value in plan.settings.items() if settings.get(key, value) != value]
    if plan.is_internal and _is_small(settings):
        needs.append(f"{_SIZE} of at least {_LEAST_MESSAGE_BYTES}")
    return needs


def _is_small(settings: Mapping[str, str]) -> bool:
    return int(settings.get(_SIZE, _LEAST_MESSAGE_BYTES)) < _LEAST_MESSAGE_BYTES


def missing_permissions(store: KafkaStore, source_topics: Collection[str]) -> Iterator[str]:
    """Asks the broker what this client may do, without doing it."""
    kafka = store.kafka
    needs = {name: {"READ"} for name in (*kafka.input_topics, *source_topics)}
    needs |= {name: {"READ", "WRITE", "DELETE", "DESCRIBE_CONFIGS"} for name in kafka.internal_topics}
    needs[kafka.status_topic].remove("DELETE")
    needs |= {kafka.policies_topic: {"READ", "WRITE"}, kafka.dead_letters_topic: {"WRITE"}}
    allowed = {}
    for topic in store.ask("describe the topics", lambda: store.admin.describe_topics(list(needs))):
        # Kafka answers also for a topic that does not exist yet.
        allowed[f"topic {topic['name']}"] = (needs[topic["name"]], topic.get("authorized_operations"))
    group = store.describe_group(kafka.group)
    allowed[f"group {kafka.group}"] = ({"READ"}, group.get("authorized_operations"))
    for resource, (needed, granted) in allowed.items():
        if granted and (lacking := needed - set(granted)):
            yield f"An ACL is missing: {', '.join(sorted(lacking))} on the {resource}."
