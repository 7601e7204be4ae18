"""Finds an event's time among its fields."""

import math
from statistics import median
from typing import Any, NamedTuple

from bandit_worker.core.units import DAY, SECOND
from bandit_worker.pipeline.ingest.times import DECLINED, time_of
from bandit_worker.worker.checkup.vocabulary import IMPRESSION_KIND, OTHER_TIME, TIME, fit, mention
from bandit_worker.worker.drafting.fields import FieldTable

_TRIED_ROWS = 200
_FORMATS = [
    *(
        day + clock
        for clock in (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
        for day in ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y")
    ),
    *("%Y%m%d%H%M", "%Y%m%d%H", "%y%m%d%H%M%S", "%y%m%d%H"),
]


class TimeField(NamedTuple):
    score: float
    path: str
    formats: list[str | None]
    """Those that it may be in, the likeliest first. None if it needs none."""


def _time_fields(table: FieldTable, time_format: str | None, is_click: bool) -> list[TimeField]:
    """All that hold times, the likeliest to be the event's own first."""
    found = []
    for path in table.paths:
        weight = fit(path, TIME)
        rows = list(zip(table.column(path), table.owners, strict=True))[:: len(table) // _TRIED_ROWS + 1]
        pairs = [(value, table.records[at].time) for value, at in rows]
        formats = [time_format] if time_format and weight else []
        readings = _readings(pairs, formats) or _readings(pairs, [None])
        if not (readings := readings or _readings(pairs, [*_FORMATS] if weight >= 0.5 else [])):
            continue
        distance, times, _ = readings[0]
        is_digits = any(str(value).replace(".", "").isdigit() for value, _ in pairs)
        if not weight and is_digits and distance > DAY:  # a long id may pass for a Unix time
            continue
        score = max(weight, 0.6) - mention(path, OTHER_TIME) - 0.02 * math.log1p(distance / SECOND)
        score -= 0.5 * (is_click and mention(path, IMPRESSION_KIND) > 0)
        score -= 0.5 * (len(times) > 3 and (len(set(times)) == 1 or not any(each % DAY for each in times)))
        if row := table.change_row:
            # A change's own time orders the corrections of an amount, but in a snapshot it is not the row's.
            wants_row = not is_click or "r" in table.column(row.replace("after", "op"))
            score += 0.5 * (path.startswith(row) == wants_row)
        is_settled = distance < DAY or time_format  # by the records' own times, or by the user
        found.append(TimeField(score, path, [each for *_, each in readings[: 1 if is_settled else None]]))
    return sorted(found, key=lambda each: -each.score)


def _readings(pairs: list[tuple[Any, int]], formats: list[Any]) -> list[tuple[float, list[int], str | None]]:
    """For each format that fits: how far its times are from the records' own, those times, and the format."""
    readings = []
    for each in formats:
        if all(time_of(value, each) == DECLINED for value, _ in pairs[:5]):
            continue
        read = [(time, own) for value, own in pairs if (time := time_of(value, each)) != DECLINED]
        if len(read) >= (0.99 if each else 0.9) * len(pairs):
            distance = float(median(abs(time - own) for time, own in read))
            readings.append((distance, [time for time, _ in read], each))
    return sorted(readings, key=lambda reading: reading[0])


class EventClock:
    """When each of some records happened."""

    def __init__(self, table: FieldTable, time_format: str | None, is_click: bool) -> None:
        self._records, fields = table.records, _time_fields(table, time_format, is_click)
        self.paths = {each.path for each in fields}
        self.field = fields[0] if fields and fields[0].score > 0 else None

    def of(self, record: int) -> int:
        seen, field = self._records[record], self.field
        time = time_of(seen.leaves.values.get(field.path), field.formats[0]) if field else DECLINED
        return time if time > 0 else seen.time
