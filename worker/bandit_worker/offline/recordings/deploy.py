"""Stores a replay's result as a new group's state, so that its workers go on where the replay ended."""

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Commit, Partition
from bandit_worker.offline.recordings.metadata import Metadata
from bandit_worker.offline.recordings.readers.topics import partitions_of, topic_spans
from bandit_worker.offline.replay import Replay
from bandit_worker.pipeline.driver import Driver
from bandit_worker.pipeline.formats.checkpoint import CHECKPOINT
from bandit_worker.pipeline.formats.fragments import Reassembly
from bandit_worker.pipeline.formats.inputs import input_id_of, topic_ids
from bandit_worker.pipeline.formats.manifest import MANIFEST_KEY
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.ingest.watermark import PartitionWatermark
from bandit_worker.worker.lineage import manifest_of
from bandit_worker.worker.snapshots import Draft
from bandit_worker.worker.startup import prepare_cluster


def check_deployable(config: Config, metadata: Metadata) -> None:
    """So that a long replay is not run in vain."""
    with KafkaStore(config.kafka) as store:
        _refuse_used_group(store)
        _continues_topics(config, store, metadata)
        prepare_cluster(store, config.source_topics, dry_run=True)


def deploy_replay(replay: Replay) -> bool:
    """Returns whether the workers will go on from the replay's offsets, and not from the topics' start."""
    return deploy_state(replay.config, replay.driver, replay.recording.metadata)


def deploy_state(config: Config, driver: Driver, metadata: Metadata | None = None) -> bool:
    kafka = config.kafka
    with KafkaStore(kafka) as store, KafkaWriter(kafka) as writer:
        _refuse_used_group(store)
        continues = metadata is not None and _continues_topics(config, store, metadata)
        prepare_cluster(store, config.source_topics)
        topics = store.topics((*kafka.all_topics, *config.source_topics))
        manifest = manifest_of(kafka, topics, config.source_topics)

        # 1. The offsets. From here until step 3, a worker refuses to start in this group.
        commits, ids = {}, topic_ids(config)
        for at, (start, _) in store.spans(config.consumed_topics).items():
            if continues and (cursor := driver.outbox.cursors.get(input_id_of(ids[at.topic], at.partition))):
                commits[at] = Commit(cursor.offset, cursor.watermark.to_metadata())
            else:
                commits[at] = Commit(start, PartitionWatermark().to_metadata())
        store.set_commits(commits)
        # 2. What has been learned, and the windows that are still open.
        states = [
            SNAPSHOT.encode(driver.learner.hand_over(manifest.shards)),
            *map(CHECKPOINT.encode, driver.shard.hand_over(manifest.shards, keeps_inputs=continues)),
        ]
        for number, state in enumerate(states):
            Draft(Reassembly()).write(writer, Partition(kafka.snapshots_topic, number), [state])
        # 3. The manifest, which says that the state is whole.
        writer.publish(kafka.status_topic, manifest.model_dump_json().encode(), MANIFEST_KEY)
        writer.flush()
    return continues


def _refuse_used_group(store: KafkaStore) -> None:
    kafka = store.kafka
    has_records = any(end for _, end in store.spans(kafka.internal_topics).values())
    if has_records or store.commits() or store.group_is_live(kafka.group):
        raise BanditError(f"Group {kafka.group} has been used. Give the new deployment a new kafka.group.")


def _continues_topics(config: Config, store: KafkaStore, metadata: Metadata) -> bool:
    """Whether the replay's offsets are offsets of these topics."""
    held = Metadata(topics=topic_spans(config, store))
    # The recording may also have the topic of a source that this config lacks.
    if held.input_ids != [each for each in metadata.input_ids if each[0] in config.consumed_topics]:
        return False
    reached = partitions_of(*metadata.inputs.values())
    for at, (start, end) in partitions_of(*held.inputs.values()).items():
        if not start <= reached.get(at, (0, 0))[1] <= end:
            raise BanditError(
                f"{at.topic} (partition {at.partition}) no longer holds the records that follow the "
                "recording, so some would be lost. Replay the topics themselves."
            )
    return True
