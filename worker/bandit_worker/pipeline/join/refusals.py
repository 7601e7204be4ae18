"""The dead letters of clicks that only their experiment's kind of reward makes invalid."""

from collections import Counter
from collections.abc import Iterable

from bandit_worker.columns.kernel import Table
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.pipeline.formats.shuffle import HeldLetter, Origin, held_origins
from bandit_worker.pipeline.ingest.headers import decode_headers


class HeldLetters:
    """A record is held once, until one of its clicks is refused or all are settled."""

    def __init__(self) -> None:
        self.by_origin: dict[Origin, HeldLetter] = {}
        self._unsettled = Counter[Origin]()

    def __bool__(self) -> bool:
        return bool(self._unsettled)

    def add(self, letters: Iterable[HeldLetter], clicks: Table) -> None:
        self.by_origin |= {each.origin: each for each in letters}
        self._unsettled.update(held_origins(clicks))

    def refuse(self, clicks: Table) -> list[bytes]:
        """Their dead letters. They must still be released."""
        return [
            refusal(held, reward).model_dump_json().encode()
            for origin, reward in zip(held_origins(clicks), clicks["reward"].tolist(), strict=True)
            if (held := self.by_origin.pop(origin, None))
        ]

    def release(self, clicks: Table) -> None:
        for origin in held_origins(clicks) if self else ():
            if (left := self._unsettled.pop(origin) - 1) > 0:
                self._unsettled[origin] = left
            else:
                self.by_origin.pop(origin, None)


def refusal(held: HeldLetter, reward: float) -> DeadLetter:
    field = "reward" if held.reward_path == "reward" else f"reward (at {held.reward_path})"
    reason = (
        'negative, which only an experiment with reward = "gaussian" allows'
        if reward < 0
        else "Field required, since its experiment sums amounts; send it, or correct its path"
    )
    offset = max(held.offset, ~held.offset)  # a hand-over turns it over
    return DeadLetter.of(
        "clicks",
        (held.topic, held.partition, offset),
        held.key,
        held.value,
        f"{field}: {reason}",
        decode_headers(held.headers),
    )
