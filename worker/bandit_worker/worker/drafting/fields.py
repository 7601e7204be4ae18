"""Sampled records as a table, with a column for each path."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

from bandit_worker.config.paths import ITEM, parse_path
from bandit_worker.pipeline.ingest.validate import is_true, search
from bandit_worker.worker.checkup.leaves import Leaves

_MOST_COLUMNS, _MOST_ROWS, _MOST_LISTS = 200, 100_000, 4
_LEAST_PRESENCE = 0.1


def is_in_item(path: str) -> bool:
    return path == ITEM or path.startswith((f"{ITEM}.", f"{ITEM}["))


class SeenRecord(NamedTuple):
    root: dict[str, Any]
    leaves: Leaves
    time: int
    """Its own, in Kafka."""

    @classmethod
    def of(cls, root: dict[str, Any], time: int) -> Self:
        return cls(root, Leaves(root), time)


class FieldTable:
    """One row for each record, or for each element of the list at `each`."""

    def __init__(self, records: Sequence[SeenRecord], each: str | None = None) -> None:
        self.records, self.each = records, each
        rows = ((at, item) for at, record in enumerate(records) for item in self._items_of(record))
        self._rows = list(islice(rows, _MOST_ROWS))
        self.owners = [at for at, _ in self._rows]
        self._item_values = [Leaves(item, ITEM).values for _, item in self._rows] if each else []
        self._columns, self._texts = dict[str, list[Any]](), dict[str, list[str | None]]()

    def __len__(self) -> int:
        return len(self.owners)

    def where(self, test: str | None) -> "FieldTable":
        if not test:
            return self
        path = parse_path(test)
        return FieldTable([each for each in self.records if is_true(search(path, each.root))])

    @cached_property
    def change_row(self) -> str | None:
        """Where the row is, if these are a database's changes as Debezium writes them."""
        for start in ("", "payload."):
            if f"{start}op" in self._counts and self._has_object(f"{start}after"):
                return f"{start}after"
        return None

    @cached_property
    def paths(self) -> list[str]:
        """The commonest, in the records' own order."""
        own = Counter(path for values in self._item_values for path in values)
        return self._common(self._counts, len(self.records)) + self._common(own, len(self))

    @cached_property
    def lists(self) -> list[str]:
        """Those that most records have, and some with several elements."""
        lists = [(path, len(items)) for record in self.records for path, items in record.leaves.lists.items()]
        counts, long = Counter(path for path, _ in lists), {path for path, size in lists if size > 1}
        common = self._common(counts, len(self.records))
        usual = [path for path in common if path in long and 2 * counts[path] > len(self.records)]
        return usual[:_MOST_LISTS]

    def column(self, path: str) -> list[Any]:
        """Of any path, and None where it finds nothing."""
        if path not in self._columns:
            if path in self._counts:
                values = [self.records[at].leaves.values.get(path) for at in self.owners]
            elif path in self.paths:
                values = [each.get(path) for each in self._item_values]
            else:
                roots = (self.records[at].root | {ITEM: item} for at, item in self._rows)
                values = [search(parse_path(path), root) for root in roots]
            self._columns[path] = values
        return self._columns[path]

    def present(self, path: str) -> list[Any]:
        return [each for each in self.column(path) if each is not None]

    def texts(self, path: str) -> list[str | None]:
        """The values that could be an id."""
        if path not in self._texts:
            self._texts[path] = [
                str(each) if type(each) in (str, int) and each != "" else None for each in self.column(path)
            ]
        return self._texts[path]

    def name(self, path: str) -> str:
        """To judge it by. An element is named by its list."""
        return path.replace(ITEM, self.each, 1) if self.each and is_in_item(path) else path

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(path for record in self.records for path in record.leaves.values)

    def _has_object(self, path: str) -> bool:
        return any(each.startswith(f"{path}.") for each in self._counts)

    def _common(self, counts: Counter[str], total: int) -> list[str]:
        # Kafka Connect's schema and Debezium's old row describe the event, and are not it.
        hidden = [f"{self.each}["] if self.each else []
        hidden += ["schema."] if self._has_object("payload") else []
        if row := self.change_row:
            hidden += [row.replace("after", each) for each in ("before.", "source.", "transaction.")]
        shown = Counter({path: count for path, count in counts.items() if not path.startswith(tuple(hidden))})
        kept = {path for path, count in shown.most_common(_MOST_COLUMNS) if count >= _LEAST_PRESENCE * total}
        return [path for path in counts if path in kept]

    def _items_of(self, record: SeenRecord) -> Iterable[Any]:
        if not self.each:
            return [None]
        found = record.leaves.lists.get(self.each) or search(parse_path(self.each), record.root)
        return found if isinstance(found, list) else []
