"""A snapshot as many messages: one for the learner's own state, and then one for each experiment."""

from collections import deque

from msgspec.structs import replace

from bandit_worker.pipeline.formats.envelope import Format
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT, ExperimentState, Snapshot

_EXPERIMENT = Format[tuple[str, ExperimentState]]("experiment", tuple[str, ExperimentState])


class GradualSnapshot:
    """It is of one moment, while the learner goes on: an experiment is encoded before it is changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._states = dict(snapshot.experiments)
        self._messages = deque([SNAPSHOT.encode(replace(snapshot, experiments={}))])

    @property
    def is_taken(self) -> bool:
        return not self._states and not self._messages

    def preserve(self, name: str) -> None:
        """Call before that experiment is changed."""
        if (state := self._states.pop(name, None)) is not None:
            self._messages.append(_EXPERIMENT.encode((name, state)))

    def take(self, size: int) -> list[bytes]:
        """The next messages, until they have that many bytes."""
        taken = []
        while size > 0 and not self.is_taken:
            if not self._messages:
                self.preserve(next(reversed(self._states)))
            taken.append(self._messages.popleft())
            size -= len(taken[-1])
        return taken


def decode_snapshot(messages: list[bytes]) -> Snapshot | None:
    """Empties the list as it goes, to save memory."""
    if not messages:
        return None
    snapshot = SNAPSHOT.decode(messages.pop(0))
    while messages:
        name, snapshot.experiments[name] = _EXPERIMENT.decode(messages.pop())
    snapshot.experiments = dict(sorted(snapshot.experiments.items()))
    return snapshot
