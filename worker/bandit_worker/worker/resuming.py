"""Where input partitions go on from, by the group's commits."""

import logging
from collections.abc import Mapping

from bandit_worker.core.errors import StateError
from bandit_worker.log.ports import Commit, Log, Partition
from bandit_worker.pipeline.ingest.outbox import Cursor
from bandit_worker.pipeline.ingest.watermark import PartitionWatermark

logger = logging.getLogger(__name__)


def resume_inputs(log: Log, inputs: Mapping[Partition, int]) -> dict[int, Cursor]:
    """Seeks each partition, and returns its cursor by its input id."""
    store, cursors = log.store, {}
    commits, starts, ends = store.commits(), store.starts(inputs), store.ends(inputs)
    for partition, input_id in inputs.items():
        offset, metadata = commits.get(partition, Commit(starts[partition], ""))
        where = f"{partition.topic} (partition {partition.partition})"
        if offset > ends[partition]:
            raise StateError(
                f"{where} was read up to offset {offset} but now ends at {ends[partition]}, so the "
                "broker has lost records. Rebuild the counts under a new kafka.group."
            )
        if offset < starts[partition]:
            logger.error(
                "Offsets %d to %d of %s were deleted before they were read, so the counts are "
                "incomplete. Keep the input for longer than the worker can be down.",
                *(offset, starts[partition] - 1, where),
            )
        cursors[input_id] = Cursor(max(offset, starts[partition]), PartitionWatermark.from_metadata(metadata))
        log.member.seek(partition, cursors[input_id].offset)
    return cursors
