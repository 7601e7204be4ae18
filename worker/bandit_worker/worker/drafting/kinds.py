"""Finds the tests that pick impressions and clicks from topics that hold other events too."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, permutations, product
from typing import NamedTuple

from bandit_worker.config.paths import VIRTUAL_FIELDS, quoted
from bandit_worker.worker.checkup import vocabulary
from bandit_worker.worker.checkup.leaves import spelled
from bandit_worker.worker.checkup.vocabulary import mention, names_a_kind
from bandit_worker.worker.drafting.fields import FieldTable, SeenRecord

_MOST_KINDS, _MOST_PAIRS, _LONGEST_KIND = 200, 6, 120


class Kind(NamedTuple):
    test: str | None
    """None for all the records."""
    name: str
    records: list[SeenRecord]

    def fit(self, is_click: bool) -> float:
        """A name with words of both, such as "search_click", is a click's."""
        clicking = mention(self.name, vocabulary.CLICK_KIND)
        if is_click:
            return clicking
        against = max(clicking, mention(self.name, vocabulary.OTHER_KIND))
        return mention(self.name, vocabulary.IMPRESSION_KIND) - against


class KindPair(NamedTuple):
    score: float
    impressions: Kind
    clicks: Kind


def _divisions(table: FieldTable) -> Iterator[tuple[bool, list[Kind]]]:
    """The ways to divide the records, each with whether its field is named as a kind would be."""
    for path in table.paths:
        groups = defaultdict[object, list[SeenRecord]](list)
        for value, record in zip(table.column(path), table.records, strict=True):
            if isinstance(value, str | int) and len(str(value)) <= _LONGEST_KIND:
                groups[value].append(record)
        if 1 < len(groups) <= (_MOST_KINDS if names_a_kind(path) else 10):
            operand = f"({path})" if " | " in path else path
            kinds = [Kind(f"{operand} == {spelled(k)}", str(k), each) for k, each in groups.items()]
            yield names_a_kind(path), kinds
    # Protobuf's oneof, and its like.
    holders = defaultdict[str, list[SeenRecord]](list)
    for record in table.records:
        for key, value in record.root.items():
            if value and isinstance(value, dict) and key.isidentifier() and key not in VIRTUAL_FIELDS:
                holders[key].append(record)
    if 1 < len(holders) <= _MOST_KINDS:
        yield False, [Kind(quoted(key), key, each) for key, each in holders.items() if len(each) < len(table)]


def _own_kinds(table: FieldTable, is_click: bool) -> list[Kind]:
    """A topic of one stream is read whole, unless its records say that only some are of that stream."""
    for is_named, kinds in _divisions(table):
        fitting = [each for each in kinds if each.fit(is_click) > 0]
        if is_named and fitting and len({each.fit(is_click) for each in kinds}) > 1:
            return sorted(fitting, key=lambda each: -each.fit(is_click))
    return [Kind(table.change_row, "", list(table.records))]  # which passes over deletions


def kind_pairs(
    shown: FieldTable, clicked: FieldTable, tests: tuple[str | None, str | None]
) -> list[KindPair]:
    """The likeliest by their names and sizes. On a shared topic the two tables are one."""
    given = [
        [Kind(test, "", list(table.where(test).records))] if test is not None else []
        for table, test in zip((shown, clicked), tests, strict=True)
    ]
    choices: list[tuple[bool, Kind, Kind]] = []
    if shown is not clicked or all(given):
        views, clicks = given[0] or _own_kinds(shown, False), given[1] or _own_kinds(clicked, True)
        choices = [(True, view, click) for view in views for click in clicks]
    else:
        for is_named, kinds in _divisions(shown):
            pairs = product(given[0] or kinds, given[1] or kinds) if any(given) else permutations(kinds, 2)
            choices += [(is_named, *pair) for pair in pairs]
    scored = []
    for is_named, view, click in choices:
        score = is_named + view.fit(False) + click.fit(True) + 0.2 * (len(view.records) >= len(click.records))
        scored.append(KindPair(score, view, click))
    ranked = (each for each in sorted(scored, key=lambda each: -each.score) if _are_apart(each))
    return list(islice(ranked, _MOST_PAIRS))


def _are_apart(pair: KindPair) -> bool:
    return set(map(id, pair.impressions.records)).isdisjoint(map(id, pair.clicks.records))
