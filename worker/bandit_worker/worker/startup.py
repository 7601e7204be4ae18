"""What must hold of the cluster before a worker starts. `run` takes these steps; `check` rehearses them."""

from collections.abc import Callable, Collection

from bandit_worker.core.errors import BanditError
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import check_own_topics, create_topics, missing_permissions, plans_for
from bandit_worker.worker.lineage import verify_lineage, with_new_sources

Step = Callable[[], list[str] | None]
"""Raises `BanditError` if a worker could not go on. It may return warnings."""

# Those that a service may lack, and that the worker would not miss until it was at work.
_NEEDED_CALLS = {
    "DeleteRecords": "keep the internal topics from growing without end",
    "InitProducerId": "write each message once and in order",
    "OffsetCommit": "store how far it has read",
}


def startup_steps(store: KafkaStore, source_topics: Collection[str], dry_run: bool) -> list[Step]:
    def require_lineage() -> None:
        verify_lineage(store.kafka, store)
        with_new_sources(store.kafka, store, source_topics)

    return [
        lambda: require_calls(store),
        store.try_joining,
        require_lineage,  # before a lost topic is made anew
        lambda: create_topics(store, plans_for(store), dry_run),
        lambda: check_own_topics(store),
    ]


def prepare_cluster(
    store: KafkaStore, source_topics: Collection[str] = (), dry_run: bool = False
) -> list[str]:
    """Returns warnings. The ACLs are among them, since a service may enforce other ones than it reports."""
    warnings = [warning for step in startup_steps(store, source_topics, dry_run) for warning in step() or ()]
    return [*warnings, *missing_permissions(store, source_topics)]


def require_calls(store: KafkaStore) -> None:
    if lacking := [f"{call}, to {why}" for call, why in _NEEDED_CALLS.items() if not store.supports(call)]:
        raise BanditError(
            f"This Kafka lacks a call that the worker needs: {'; '.join(lacking)}. "
            "Ask its provider to enable it, or use another cluster."
        )
