"""Finds the arm, and the fields that an event may have, by their names and values."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from bandit_worker.core.limits import MAX_NAME_LENGTH, MAX_POSITION
from bandit_worker.messages.events import as_name
from bandit_worker.worker.checkup.vocabulary import ARM, CIRCUMSTANCE, EXPERIMENT, POSITION, Weights, fit
from bandit_worker.worker.drafting.fields import FieldTable, is_in_item
from bandit_worker.worker.drafting.ids import IdMatch

_LEAST_FIT = 0.5
_FEW_ROWS = 20


def is_name(value: object) -> bool:
    return isinstance(value, str | int) and 0 < len(str(value)) <= MAX_NAME_LENGTH


def as_number(value: Any) -> float:
    """NaN if it is none."""
    try:
        return float("nan" if isinstance(value, bool) else value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def is_position(value: object) -> bool:
    return as_number(value).is_integer() and 0 <= as_number(value) <= MAX_POSITION


def names_at(table: FieldTable, path: str) -> list[str]:
    """The commonest first."""
    return [name for name, _ in Counter(map(as_name, filter(is_name, table.column(path)))).most_common()]


def named_paths(
    table: FieldTable, weights: Weights, is_valid: Callable[[Any], bool], taken: Collection[str] = ()
) -> list[str]:
    """Those that are named so and hold such values, the best first."""
    fits = {path: fit(table.name(path), weights) for path in table.paths if path not in taken}
    named = [path for path in fits if fits[path] >= _LEAST_FIT]
    valid = [
        path for path in named if sum(map(is_valid, values := table.present(path))) >= 0.99 * len(values)
    ]
    return sorted(valid, key=lambda path: (-fits[path], -len(table.present(path))))


def arm_scores(match: IdMatch, clicked: FieldTable, taken: Collection[str]) -> dict[str, float]:
    """The best first. Of two fields that divide the impressions alike, such as an id and a name, only one."""
    table, scores = match.shown, {}
    parts, repeated = [path for path, _ in match.pairs], {path.rpartition(".")[2] for path in clicked.paths}
    for path in table.paths:
        values, name = list(filter(is_name, table.column(path))), table.name(path)
        if path in taken or path == parts[0] or len(values) < 0.9 * len(table):
            continue
        count, score = len(set(values)), 0.1 + fit(name, ARM)
        score += 0.4 * (path in parts) + 0.2 * is_in_item(path) + 0.05 * (path.rpartition(".")[2] in repeated)
        score -= 0.5 * max(fit(name, each) >= _LEAST_FIT for each in (CIRCUMSTANCE, EXPERIMENT, POSITION))
        if len(table) > _FEW_ROWS:
            score -= 0.4 * (count == 1) + 0.6 * (count > len(values) / 2)
        if score > 0:
            scores[path] = score
    kept: dict[str, float] = {}
    for path in sorted(scores, key=lambda each: -scores[each])[:10]:
        if not any(_divide_alike(table, path, other) for other in kept):
            kept[path] = scores[path]
    return kept


def _divide_alike(table: FieldTable, path: str, other: str) -> bool:
    ours, theirs = (list(map(str, table.column(each))) for each in (path, other))
    return len(set(ours)) == len(set(theirs)) == len(set(zip(ours, theirs, strict=True)))
