"""Finds the id that joins clicks to impressions, by the overlap of their values."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from bandit_worker.config.paths import HEADERS, KEY
from bandit_worker.core.units import SECOND
from bandit_worker.pipeline.join.attribution import EARLY
from bandit_worker.worker.checkup import vocabulary
from bandit_worker.worker.checkup.vocabulary import fit, names_a_kind, words
from bandit_worker.worker.drafting.draft import Hints
from bandit_worker.worker.drafting.fields import FieldTable, is_in_item
from bandit_worker.worker.drafting.times import EventClock

_MOST_CLICKS, _MOST_STARTS, _MOST_PARTS = 1000, 6, 3
_TRIED_CLICKS, _TRIED_ROWS = 100, 200
_NEARLY_ALL, _SURELY_AN_AMOUNT = 0.95, 0.8
_LEAST_FIT, _LEAST_UNITS, _NO_REPEATS = 0.5, 10, 0.99

Pair = tuple[str, str]
"""A path in the impressions, and one in the clicks."""


class IdMatch(NamedTuple):
    shown: FieldTable
    pairs: tuple[Pair, ...]
    distinct: float
    """The share of impressions that have an id of their own."""
    joined: dict[int, list[int]]
    """The rows of impressions that each click has the id of."""
    share: float
    """Of the clicks, that join."""
    score: float

    @property
    def is_unit(self) -> bool:
        """Whether the id is named like a user's, and repeats. `device = "phone"` has too few values."""
        (path, other), *rest = self.pairs
        if rest or max(fit(self.shown.name(path), vocabulary.UNIT), fit(other, vocabulary.UNIT)) < _LEAST_FIT:
            return False
        ids = list(filter(None, self.shown.texts(path)))
        return _LEAST_UNITS <= len(set(ids)) < _NO_REPEATS * len(ids)

    def agrees_with(self, other: "IdMatch") -> bool:
        """Whether the two join the same clicks to the same records."""
        same = sum(
            click in other.joined and self.shown.owners[rows[0]] == other.shown.owners[other.joined[click][0]]
            for click, rows in self.joined.items()
        )
        return self.shown is other.shown and same >= _NEARLY_ALL * max(len(self.joined), len(other.joined))


class IdSearch:
    def __init__(self, shown: FieldTable, clicked: FieldTable, hints: Hints) -> None:
        self._shown, self.clicked, self._hints = shown, clicked, hints
        self.timings = (
            EventClock(shown, hints.time_format, False),
            EventClock(clicked, hints.time_format, True),
        )
        # A quiet topic's sample goes further back, to clicks whose impressions are not in the other's.
        since = min(each.time for each in shown.records)
        clicks = sorted(range(len(clicked)), key=lambda at: -clicked.records[at].time)
        self._clicks = ([at for at in clicks if clicked.records[at].time >= since] or clicks)[:_MOST_CLICKS]

    def matches(self) -> list[IdMatch]:
        """The best first."""
        hints, shown = self._hints, self._shown
        given = [path for path in (*hints.id, hints.arm) if path]
        lists: list[str | None] = [hints.each] if hints.each is not None else [None, *shown.lists]
        found = []
        for table in (FieldTable(shown.records, each) if each else shown for each in lists):
            if len(table) and all(table.present(path) for path in given):
                matches = [self._given(table)] if hints.id else list(self._found(table))
                found += [each for each in matches if hints.each or not table.each or self._needs_list(each)]
        return sorted(found, key=lambda each: -each.score)

    def _given(self, table: FieldTable) -> IdMatch:
        def partner(path: str) -> str:
            overlaps = self._overlaps(table, [path])
            return max(overlaps, key=lambda pair: self._match(table, (pair,)).score)[1] if overlaps else path

        partners = self._hints.id_in_clicks or map(partner, self._hints.id)
        return self._match(table, tuple(zip(self._hints.id, partners, strict=True)))

    def _found(self, table: FieldTable) -> Iterator[IdMatch]:
        paths = [each for each in table.paths if each not in self.timings[0].paths and not names_a_kind(each)]
        overlaps = self._overlaps(table, paths)
        counts = {path: len(set(table.texts(path))) for path in {path for path, _ in overlaps}}
        starts = sorted(overlaps, key=lambda pair: -counts[pair[0]] * math.sqrt(overlaps[pair]))
        for pair in starts[:_MOST_STARTS]:
            yield (match := self._match(table, (pair,)))
            while len(match.pairs) < _MOST_PARTS and (longer := self._extended(match, list(overlaps))):
                rest = self._match(table, longer.pairs[1:])  # the first part may have added nothing
                if rest.distinct >= longer.distinct:
                    yield rest
                    break
                yield (match := longer)

    def _overlaps(self, table: FieldTable, paths: list[str]) -> dict[Pair, int]:
        """How many clicks have, at the one path, a value that some impression has at the other."""
        theirs = {
            path: Counter(filter(None, map(self.clicked.texts(path).__getitem__, self._clicks)))
            for path in self._hints.id_in_clicks or self.clicked.paths
            if path not in self.timings[1].paths
        }
        overlaps = {}
        for path in paths:
            values = set(filter(None, table.texts(path)))
            for other, counts in theirs.items():
                if count := sum(map(counts.__getitem__, values.intersection(counts))):
                    overlaps[path, other] = count
        return overlaps

    def _extended(self, match: IdMatch, pairs: list[Pair]) -> IdMatch | None:
        """With a further part, which tells apart the impressions of one id and loses few clicks."""
        groups = [(click, rows[:_TRIED_ROWS]) for click, rows in match.joined.items() if len(rows) > 1]
        if match.distinct > _NEARLY_ALL or not (groups := groups[:_TRIED_CLICKS]):
            return None
        left = {}
        for pair in pairs:
            if not any(pair[0] == path or pair[1] == other for path, other in match.pairs):
                ours, theirs = match.shown.texts(pair[0]), self.clicked.texts(pair[1])
                counts = [
                    sum(ours[row] == theirs[at] for row in rows) if theirs[at] else 0 for at, rows in groups
                ]
                if (joining := sum(map(bool, counts))) >= 0.8 * len(groups):
                    left[pair] = sum(counts) / joining - 0.01 * fit(match.shown.name(pair[0]), vocabulary.ARM)
        if not left:
            return None
        longer = self._match(match.shown, (*match.pairs, min(left, key=left.__getitem__)))
        return longer if longer.distinct > 1.05 * match.distinct else None

    def _match(self, table: FieldTable, pairs: tuple[Pair, ...]) -> IdMatch:
        rows = defaultdict[tuple[str | None, ...], list[int]](list)
        for row, parts in enumerate(zip(*(table.texts(path) for path, _ in pairs), strict=True)):
            if all(parts):
                rows[parts].append(row)
        theirs = [self.clicked.texts(path) for _, path in pairs]
        ids = ((at, tuple(each[at] for each in theirs)) for at in self._clicks)
        joined = {at: rows[parts] for at, parts in ids if parts in rows}
        distinct, share = len(rows) / len(table), len(joined) / max(len(self._clicks), 1)
        score = distinct**2 * math.sqrt(share) * self._timeliness(table, joined) * self._naming(table, pairs)
        return IdMatch(table, pairs, distinct, joined, share, score)

    def _timeliness(self, table: FieldTable, joined: dict[int, list[int]]) -> float:
        """Two counters overlap by chance, but then a click does not closely follow its impression."""
        shown, clicked = self.timings
        delays = [
            clicked.of(at) - shown.of(table.owners[rows[0]])
            for at, rows in list(joined.items())[:_TRIED_CLICKS]
        ]
        if not delays:
            return 1
        early = sum(each < -EARLY for each in delays) / len(delays)
        return (1 - early / 2) / (1 + 0.05 * math.log1p(median(map(abs, delays)) / SECOND))

    def _naming(self, table: FieldTable, pairs: tuple[Pair, ...]) -> float:
        path, other = pairs[0]
        factor = 1 + 0.2 * max(fit(each, vocabulary.IMPRESSION_ID) for each in (table.name(path), other))
        factor += 0.02 * (words(path)[-2:] == words(other)[-2:])
        as_circumstance = max(fit(other, vocabulary.CIRCUMSTANCE), fit(other, vocabulary.TIME))
        factor -= 0.2 * fit(other, vocabulary.PERSON) or 0.5 * as_circumstance
        # Whole amounts overlap with small ids.
        factor -= 0.5 * (fit(other, vocabulary.AMOUNT) >= _SURELY_AN_AMOUNT)
        factor -= 0.01 * sum(each.startswith((KEY, HEADERS)) for pair in pairs for each in pair)
        if table.each:  # the record's own id joins as well, and would lose all its elements but one
            has_own_arm = any(fit(each, vocabulary.ARM) == 1 for each in table.paths if not is_in_item(each))
            factor += -0.4 if has_own_arm else 0.4
        return factor - 0.02 * len(pairs)

    def _needs_list(self, match: IdMatch) -> bool:
        """Whether a click names an element, and no other field of the record says which."""
        if any(is_in_item(each) for each in (*self._hints.id, self._hints.arm or "")):
            return True
        table, rows = match.shown, [rows[0] for rows in match.joined.values()]
        for path in (path for path, _ in match.pairs if is_in_item(path)):
            own = table.texts(path)
            others = (table.texts(each) for each in table.paths if not is_in_item(each))
            agreeing = (sum(own[row] == other[row] for row in rows) for other in others)
            return all(count < _NEARLY_ALL * len(rows) for count in agreeing)
        return False
