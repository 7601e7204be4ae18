"""How far in event time one input partition has been read."""

import msgspec
import numpy as np

from bandit_worker.formats.manifest import COMMIT_MARK
from bandit_worker.ingest.records import Rows
from bandit_worker.units import NEVER

_WITNESSES = 3
_BACKLOG_WITNESSES = 255


def _agreed(latest: tuple[int, ...]) -> int:
    return min(latest) if len(latest) == _WITNESSES else NEVER


class Progress(msgspec.Struct, frozen=True):
    """Stored as JSON in the metadata of the partition's committed offset."""

    version: int = msgspec.field(default=1, name="bandit_worker")
    time: int = NEVER
    """Never falls. No one row can raise it, so a wild timestamp expires nothing."""
    latest: tuple[int, ...] = ()
    """The times of the last valid rows."""
    heard: int = NEVER
    """The newest time among the last clicks."""

    def after(self, rows: Rows) -> "Progress":
        impressions, clicks = rows.impressions[-_BACKLOG_WITNESSES:], rows.clicks[-_BACKLOG_WITNESSES:]
        times = np.concatenate([impressions["time"], clicks["time"]])
        if not len(times):
            return self
        if len(impressions) and len(clicks):
            times = times[np.argsort(np.concatenate([impressions["offset"], clicks["offset"]]))]
        latest = (*self.latest, *times[-_WITNESSES:].tolist())[-_WITNESSES:]
        # While more is coming, nothing is lost by waiting until a longer run of rows agrees.
        reached = min(_agreed(latest), int(np.sort(times)[len(times) // 2]))
        heard = int(clicks["time"][-_WITNESSES:].max()) if len(clicks) else self.heard
        return Progress(time=max(self.time, reached), latest=latest, heard=heard)

    def at_end(self, least_time: int) -> "Progress":
        return msgspec.structs.replace(self, time=max(self.time, _agreed(self.latest), least_time))

    def to_metadata(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_metadata(cls, metadata: str) -> "Progress":
        """An offset that an operator set has no metadata, and so no progress."""
        return msgspec.json.decode(metadata, type=cls) if metadata.startswith(COMMIT_MARK) else cls()
