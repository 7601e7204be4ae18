"""Numbers 64-bit keys in order of first appearance: `np.unique` without the sort."""

import numpy as np

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Floats, Ints, Table, kernel

_SLOTS_PER_KEY = 4
_FIRST_KEYS = 1024  # leaves a few keys so much room that they seldom collide, which is slow to mispredict


class Numbering:
    def __init__(self) -> None:
        self._keys, self._count = np.empty(_FIRST_KEYS, np.int64), 0
        self._slots = np.zeros(_SLOTS_PER_KEY * len(self._keys), np.int32)

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Ints:
        """By number."""
        return self._keys[: self._count]

    def number(self, keys: Ints) -> Ints:
        """Each key's number. New keys get the next ones."""
        keys, numbers, done = np.ascontiguousarray(keys), np.empty(len(keys), np.int64), 0
        while True:
            done, self._count = _number(self._keys, self._slots, self._count, keys, numbers, done)
            if done == len(keys):
                return numbers
            known = self.keys
            self._keys, self._count = np.empty(2 * len(known), np.int64), 0
            self._slots = np.zeros(_SLOTS_PER_KEY * len(self._keys), np.int32)
            self.number(known)


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys, and the place of each key among them."""
    numbering = Numbering()
    places = numbering.number(keys)
    return numbering.keys, places


@kernel
def _number(known: Ints, slots: Table, count: int, keys: Ints, numbers: Ints, start: int) -> tuple[int, int]:
    """Stops when `known` is full. Returns how far it got, and the new count."""
    mask = np.uint64(len(slots) - 1)
    for index in range(start, len(keys)):
        key = keys[np.uint64(index)]
        slot = np.uint64(scramble(key)) & mask
        while slots[slot] and known[np.uint32(slots[slot] - 1)] != key:
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot]:
            if count == len(known):
                return index, count
            known[count] = key
            count += 1
            slots[slot] = count
        numbers[np.uint64(index)] = slots[slot] - 1
    return len(keys), count


def places_among(known: Ints | Floats, keys: Ints | Floats) -> Ints:
    """Each key's index in `known`, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    order = known.argsort(kind="stable")  # which is quick to find that they are in order
    places = order[known[order].searchsorted(keys).clip(max=len(known) - 1)]
    return np.where(known[places] == keys, places, -1)
