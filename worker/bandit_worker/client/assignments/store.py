"""What assignments need of the place that holds them."""

from typing import Protocol

TIMEOUT_S = 0.25


class Store(Protocol):
    """Any mutable mapping is one."""

    def get(self, key: str, /) -> str | bytes | None: ...

    def setdefault(self, key: str, value: str, /) -> str | bytes:
        """Atomic: all who call it at once get the same value."""

    def __setitem__(self, key: str, value: str, /) -> None: ...


class StoreError(Exception):
    """The store gave no answer. The message holds no secret."""
