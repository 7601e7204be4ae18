"""The order in which a recording is replayed or played."""

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, concatenate
from bandit_worker.columns.numbering import distinct
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.formats.categories import Spellings, spellings_in
from bandit_worker.pipeline.formats.inputs import InputTopic, input_id_of
from bandit_worker.pipeline.formats.shuffle import INVALID_ROW, HeldLetter, Origin, letters_of
from bandit_worker.pipeline.ingest.records import Rows

_FEW_ARMS = 1000
SORTED_TOPIC = InputTopic(-1, 1)
"""Takes the sorted impressions, whose own file may hold clicks too."""
_SORTED_IMPRESSIONS = input_id_of(SORTED_TOPIC.id)


def sort_keys(times: Ints, lateness: int) -> Ints:
    """A time for each row, such that a stable sort by it leaves none late.

    Rows that are only a little out of order keep their places, so of two copies the first in the file wins.
    """
    newest = np.maximum.accumulate(times)
    return np.where(times >= newest - lateness // 2, newest, times)


class OrderCheck:
    """Whether a file is so nearly in order that `sort_keys` would move none of its rows."""

    def __init__(self, lateness: int) -> None:
        self._lateness, self._newest = lateness, NEVER

    def passes(self, rows: Rows) -> bool:
        shown, clicks = rows.impressions, rows.clicks
        times = np.concatenate([[self._newest], shown["time"], clicks["time"]])
        if len(shown) and len(clicks):
            times[1:] = times[1:][np.argsort(np.append(shown["offset"], clicks["offset"]), kind="stable")]
        newest = np.maximum.accumulate(times)
        self._newest = int(newest[-1])
        return bool((newest - times).max() <= self._lateness // 2)


class _GrowingArray:
    """An array that grows in place, so that a large one is never held twice."""

    def __init__(self, empty: Table) -> None:
        self._array, self._used = empty.copy(), 0

    def extend(self, rows: Table) -> None:
        if not len(rows):
            return
        start, self._used = self._used, self._used + len(rows)
        if self._used > len(self._array):
            self._array.resize((self._used + self._used // 8, *rows.shape[1:]), refcheck=False)
        # As plain words, since numpy copies named fields one at a time.
        self._array[start : self._used].view(np.int64)[...] = rows.view(np.int64)

    @property
    def rows(self) -> Table:
        return self._array[: self._used]


class SortBuffer:
    """All the rows of some files, to be taken out in order of time. Impressions are numbered first."""

    def __init__(self) -> None:
        empty = Rows()
        self._shown, self._contexts, self._clicks = map(
            _GrowingArray, (empty.impressions, empty.contexts, empty.clicks)
        )
        self._invalid: list[Table] = []
        self._names: dict[int, tuple[str, str]] = {}
        self._categories: Spellings = {}
        self._held: dict[Origin, HeldLetter] = {}

    @property
    def impressions(self) -> int:
        return len(self._shown.rows)

    def add(self, rows: Rows) -> None:
        """One file after another."""
        self._shown.extend(rows.impressions)
        self._contexts.extend(rows.contexts)
        self._clicks.extend(rows.clicks)
        self._invalid.append(rows.invalid)
        self._names |= rows.names
        self._categories |= rows.categories
        self._held |= {each.origin: each for each in rows.held_letters}

    def order(self, lateness: int) -> Ints:
        clicks = self._clicks.rows
        files = [self._shown.rows, *np.split(clicks, np.flatnonzero(np.diff(clicks["input_id"])) + 1)]
        keys = np.concatenate([sort_keys(each["time"], lateness) for each in files])
        return np.argsort(keys, kind="stable")

    def take(self, numbers: Ints) -> dict[int, Rows]:
        """By input, with impressions and clicks apart. The invalid rows go with the first taken."""
        is_click = numbers >= self.impressions
        shown = self._shown.rows.take(numbers[~is_click])
        clicks = self._clicks.rows.take(numbers[is_click] - self.impressions)
        invalid, self._invalid = concatenate(self._invalid, INVALID_ROW), []
        keys = self._names if len(self._names) < _FEW_ARMS else np.unique(shown["arm"]).tolist()
        names = {key: self._names[key] for key in keys}
        contexts = self._contexts.rows[numbers[~is_click]]
        categories = spellings_in(contexts, self._categories)
        taken = {
            _SORTED_IMPRESSIONS: Rows(shown, contexts, names=names, invalid=invalid, categories=categories)
        }
        for input_id in distinct(clicks["input_id"].copy())[0].tolist():
            own = clicks.compress(clicks["input_id"] == input_id)
            taken[input_id] = Rows(clicks=own, held_letters=letters_of(own, self._held))
        return taken
