"""The dead letters of events that only the join finds invalid."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from bandit_worker.columns.kernel import Table
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import Stream
from bandit_worker.pipeline.formats.shuffle import HeldLetter, Origin, held_origins
from bandit_worker.pipeline.ingest.headers import decode_headers


class DueLetter(NamedTuple):
    stream: Stream
    reason: str
    record: HeldLetter
    """It may have only its origin. Whoever runs the shard fills in what it can."""

    @property
    def offset(self) -> int:
        return max(self.record.offset, ~self.record.offset)  # a hand-over turns it over

    def letter(self, why_missing: str = "it was not kept") -> DeadLetter:
        record, reason = self.record, self.reason
        if record.reward_path != "reward":
            reason = reason.replace("reward:", f"reward (at {record.reward_path}):", 1)
        if record.value is None:
            reason += f". This letter lacks the record, since {why_missing}"
        origin = (record.topic, record.partition, self.offset)
        headers = decode_headers(record.headers)
        return DeadLetter.of(self.stream, origin, record.key, record.value or b"", reason, headers)


class HeldLetters:
    """A record is held once, until one of its clicks is refused or all are settled.

    A worker holds none that has a unit.
    """

    def __init__(self) -> None:
        self.by_origin: dict[Origin, HeldLetter] = {}
        self._unsettled = Counter[Origin]()

    def __bool__(self) -> bool:
        return bool(self._unsettled)

    def add(self, letters: Iterable[HeldLetter], clicks: Table) -> None:
        self.by_origin |= {each.origin: each for each in letters}
        if self.by_origin:
            self._unsettled.update(filter(self.by_origin.__contains__, held_origins(clicks)))

    def refuse(self, clicks: Table) -> list[DueLetter]:
        """They must still be released."""
        rewards = list(zip(held_origins(clicks), clicks["reward"].tolist(), strict=True))
        firsts = dict(reversed(rewards))
        return [
            refusal(self.by_origin.pop(origin, HeldLetter(origin[0], origin[1], None)), firsts[origin])
            for origin in reversed(firsts)
            if origin in self.by_origin or origin not in self._unsettled
        ]

    def release(self, clicks: Table) -> None:
        for origin in held_origins(clicks) if self else ():
            if (left := self._unsettled.pop(origin, 0) - 1) > 0:
                self._unsettled[origin] = left
            else:
                self.by_origin.pop(origin, None)


def refusal(record: HeldLetter, reward: float) -> DueLetter:
    reason = (
        'reward: negative, which only an experiment with reward = "gaussian" allows'
        if reward < 0
        else "reward: Field required, since its experiment sums amounts; send it, or correct its path"
    )
    return DueLetter("clicks", reason, record)
