"""Runs one shard of the join."""

from bandit_worker.config import Config
from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.log.ports import Fetch, Log, Partition
from bandit_worker.pipeline.formats.checkpoint import CHECKPOINT, Checkpoint
from bandit_worker.pipeline.formats.evidence import EVIDENCE
from bandit_worker.pipeline.formats.fragments import as_records
from bandit_worker.pipeline.formats.shuffle import SHUFFLE
from bandit_worker.pipeline.join.shard import Shard
from bandit_worker.worker.letters import send_letters
from bandit_worker.worker.snapshots import SnapshotStore

# What it takes to read a message or a checkpoint, besides its rows, as a number of rows.
MESSAGE_COST = CHECKPOINT_COST = 1000
# A shard that holds few entries is cheap to store. A larger one waits until a replay would take a while.
FEW_ENTRIES, MOST_REPLAY_COST = 10_000, 500_000


class JoinTask:
    def __init__(self, kafka: KafkaConfig, log: Log, partition: Partition) -> None:
        self._log = log
        self.snapshots = SnapshotStore(
            log, Partition(kafka.snapshots_topic, 1 + partition.partition), partition
        )
        checkpoints = list(map(CHECKPOINT.decode, self.snapshots.load()))
        self.shard = Shard(partition.partition, checkpoints)
        self._replay_cost, self._checkpoints = 0, len(checkpoints)
        if checkpoints and checkpoints[0].needs_replay:
            self._checkpoints = 0  # nothing can be added to one of version 1

    @property
    def is_worth_saving(self) -> bool:
        return self._replay_cost >= MOST_REPLAY_COST or self.shard.held_events <= FEW_ENTRIES

    def apply(self, fetch: Fetch, config: Config) -> list[bytes]:
        """Returns the records of the evidence, which must be sent before the next `save`."""
        evidence, due = [], []
        for value in self.snapshots.messages(fetch):
            message = SHUFFLE.decode(value)
            self._replay_cost += MESSAGE_COST + len(message.impressions) + len(message.clicks)
            if joined := self.shard.apply(message):
                due += joined.dead_letters
                evidence += as_records(EVIDENCE.encode(joined.evidence))
        if due:
            send_letters(config, self._log, due)
        return evidence

    def save(self) -> None:
        # The evidence first: after a restart, what the checkpoint covers is never sent again.
        self._log.writer.flush()
        # Starting a new chain only when half of the old one is waste keeps the cost for each event constant.
        chain_cost = self.shard.stored_rows + CHECKPOINT_COST * self._checkpoints
        is_whole = not self._checkpoints or chain_cost >= 2 * self.shard.live_rows()
        draft = self.snapshots.draft(is_whole)

        def store(section: Checkpoint, is_last: bool = False) -> None:
            self.snapshots.save_section(draft, [CHECKPOINT.encode(section)], is_last)

        store(self.shard.checkpoint(is_whole, store), is_last=True)
        self._replay_cost, self._checkpoints = 0, 1 if is_whole else self._checkpoints + 1
