"""The results of archived experiments, for a driver that has no topic to keep them in."""

from collections.abc import Iterable, Iterator

import zstandard

from bandit_worker.messages.policy import Policy


class Archive:
    """They are kept compressed, since they only grow in number."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[bytes, ...]] = {}

    def __iter__(self) -> Iterator[Policy]:
        return (_opened(each) for runs in self._by_name.values() for each in runs)

    def add(self, policies: Iterable[Policy]) -> None:
        for each in policies:
            stored = bytes(memoryview(zstandard.compress(each.model_dump_json().encode())))  # with no slack
            self._by_name[each.experiment] = (*self._by_name.get(each.experiment, ()), stored)

    def last(self, experiment: str) -> Policy | None:
        """A name may have been used again."""
        return _opened(runs[-1]) if (runs := self._by_name.get(experiment)) else None


def _opened(stored: bytes) -> Policy:
    return Policy.model_validate_json(zstandard.decompress(stored))
