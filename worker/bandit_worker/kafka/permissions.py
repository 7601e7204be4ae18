"""Asks the broker what this client may do, without doing it."""

from collections.abc import Iterator

from kafka import errors

from bandit_worker.kafka.store import KafkaStore, patiently


def missing_permissions(store: KafkaStore) -> Iterator[str]:
    kafka = store.kafka
    needs = {name: {"READ"} for name in kafka.input_topics}
    needs |= {name: {"READ", "WRITE", "DELETE", "DESCRIBE_CONFIGS"} for name in kafka.internal_topics}
    needs[kafka.status_topic].remove("DELETE")
    needs |= {kafka.policies_topic: {"READ", "WRITE"}, kafka.dead_letters_topic: {"WRITE"}}
    absent, allowed = [], {}
    for topic in patiently("describe the topics", lambda: store.admin.describe_topics(list(needs))):
        if not topic["error_code"]:
            allowed[f"topic {topic['name']}"] = (needs[topic["name"]], topic.get("authorized_operations"))
        elif topic["name"] not in kafka.input_topics:
            absent.append(topic["name"])
    group = store.describe_group(kafka.group)
    allowed[f"group {kafka.group}"] = ({"READ"}, group.get("authorized_operations"))
    for resource, (needed, granted) in allowed.items():
        if granted and (lacking := needed - set(granted)):
            yield f"An ACL is missing: {', '.join(sorted(lacking))} on the {resource}."
    if absent:
        wanted = {name: {"num_partitions": 1, "replication_factor": -1} for name in absent}
        trial = patiently(
            "try creating topics",
            lambda: store.admin.create_topics(wanted, validate_only=True, raise_errors=False),
        )
        for result in trial["topics"]:
            if errors.for_code(result["error_code"]) is errors.TopicAuthorizationFailedError:
                yield f"An ACL is missing: CREATE on the topic {result['name']}, unless someone creates it."
