"""How far in event time one input partition has been read, whatever a few of its rows' clocks say."""

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Ints, Table, kernel
from bandit_worker.columns.outliers import late_fence
from bandit_worker.core.limits import MAX_MISDATED_RUN
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.manifest import COMMIT_MARK
from bandit_worker.pipeline.ingest.records import Rows

_QUORUM = 3  # rows in a row that must have reached a time
_MEDIAN_ROWS = 255
_LAST_RECORDS = 2 * _MEDIAN_ROWS
_RECENT_ROWS = 31
NO_TIMES: Ints = np.empty(0, np.int64)


def _quorum_time(last_times: tuple[int, ...]) -> int:
    return min(last_times) if len(last_times) == _QUORUM else NEVER


def _longest_step(lateness: int) -> int:
    """A step that is trusted leaves most of the lateness to the rows that follow it."""
    return lateness // 4


class PartitionWatermark(msgspec.Struct, frozen=True):
    """Stored as JSON in the metadata of the partition's committed offset."""

    version: int = msgspec.field(default=1, name="bandit_worker")
    time: int = NEVER
    """Never falls. What it passes is forgotten for good, so it moves only on firm evidence."""
    last_times: tuple[int, ...] = msgspec.field(default=(), name="latest")
    """Of the last valid rows."""
    max_event_time: int = NEVER
    """Of the recent rows, without outliers. It may fall again, so nothing is forgotten by it."""
    trusted_time: int = NEVER
    """The furthest time that rows lead up to without a jump, or beyond one that enough have confirmed."""
    jump: tuple[int, int] = (NEVER, 0)
    """How far rows lead beyond a jump that is not confirmed yet, and by how many rows it leads the vote."""

    def after(self, rows: Rows, lateness: int, confirmed: int, now: int) -> "PartitionWatermark":
        """Another partition has reached `confirmed`. `now` is the wall clock, or FOREVER offline."""
        times = _times_in_order(rows)
        if not len(times):
            return self
        recent = times[-_RECENT_ROWS:].tolist()
        last_times = (*self.last_times, *recent)[-_QUORUM:]
        agreed, trusted, jump, newest = _quorum_time(last_times), self.trusted_time, self.jump, NEVER
        if len(last_times) == _QUORUM:
            if trusted == NEVER:
                trusted = sorted([*self.last_times, *times[:MAX_MISDATED_RUN].tolist()])[_QUORUM - 1]
            # The wall clock confirms any jump to the present.
            trusted = max(trusted, confirmed, self.time, agreed if agreed >= now - lateness else NEVER)
            trusted, beyond, votes = _follow_jumps(times, _longest_step(lateness), trusted, *jump)
            jump, newest = (beyond, votes), _newest(recent if len(recent) > _QUORUM else [*last_times], now)
        # While more is coming, nothing is lost by waiting for the median of a longer run of rows.
        last = np.sort(times[-_MEDIAN_ROWS:])
        time = max(self.time, min(agreed, int(last[len(last) // 2]), trusted))
        return PartitionWatermark(self.version, time, last_times, newest, trusted, jump)

    def unconfirmed(self, before: Ints, rows: Rows) -> Ints:
        """The times of the last rows, up to these, for as long as a jump among them is in doubt."""
        if not self.jump[1]:
            return NO_TIMES
        return np.concatenate([before, _times_in_order(rows)])[-MAX_MISDATED_RUN:]

    def reconsidered(self, unconfirmed: Ints, lateness: int, confirmed: int) -> "PartitionWatermark":
        """As if those rows were read now, so that it does not matter which partition was read first."""
        trusted = max(self.trusted_time, confirmed)
        trusted, _, _ = _follow_jumps(unconfirmed, _longest_step(lateness), trusted, NEVER, 0)
        return msgspec.structs.replace(self, trusted_time=trusted)

    @property
    def click_bound(self) -> int:
        """The latest that a click which has been read is taken to be."""
        return max(self.max_event_time, self.time) if self.max_event_time > NEVER else FOREVER

    def at_end(self, least_time: int) -> "PartitionWatermark":
        time = max(self.time, min(_quorum_time(self.last_times), self.trusted_time), least_time)
        return msgspec.structs.replace(self, time=time)

    def to_metadata(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_metadata(cls, metadata: str) -> "PartitionWatermark":
        """An offset that an operator set has no metadata, and so no watermark."""
        return msgspec.json.decode(metadata, type=cls) if metadata.startswith(COMMIT_MARK) else cls()


def _times_in_order(rows: Rows) -> Ints:
    """One for each record, since all its events have one producer's clock."""
    impressions, clicks = _last_records(rows.impressions), _last_records(rows.clicks)
    if not (len(impressions) and len(clicks)):
        return np.concatenate([impressions["time"], clicks["time"]])
    _, firsts = np.unique(np.concatenate([impressions["offset"], clicks["offset"]]), return_index=True)
    return np.concatenate([impressions["time"], clicks["time"]])[firsts[-_LAST_RECORDS:]]


def _last_records(rows: Table) -> Table:
    offsets = rows["offset"][-_LAST_RECORDS:]
    if (offsets[1:] != offsets[:-1]).all():
        return rows[-_LAST_RECORDS:]
    return rows.take(np.flatnonzero(np.diff(rows["offset"], prepend=-1))[-_LAST_RECORDS:])


def _newest(times: list[int], now: int) -> int:
    """Rows that are ahead of the wall clock count only if all are: then it is the one that is wrong."""
    times = [time for time in times if time <= now] or times
    fence = late_fence(times)
    return max(time for time in times if time <= fence)


@kernel
def _follow_jumps(
    times: Ints, longest_step: int, trusted: int, beyond: int, votes: int
) -> tuple[int, int, int]:
    """A jump may be a pause in the traffic, or a run of misdated rows. Only the rows after it can tell."""
    for time in times:
        if time <= trusted + longest_step:
            trusted, votes = max(trusted, time), max(votes - 1, 0)
            continue
        if not votes or time < beyond - longest_step:
            beyond = time
        elif time <= beyond + longest_step:
            beyond = max(beyond, time)
        votes += 1
        if votes > MAX_MISDATED_RUN:
            trusted, votes = max(trusted, beyond), 0
    return trusted, beyond, votes
