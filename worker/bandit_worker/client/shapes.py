"""Puts an event's fields where one mapping reads them."""

import re
from copy import deepcopy
from datetime import UTC
from typing import Any

from pydantic_core import to_json

from bandit_worker.client.places import Mark, Steps, demands, is_writable, joined, put, steps_to
from bandit_worker.config.mapping import EventMapping
from bandit_worker.config.paths import HEADERS, ITEM, KEY, Path
from bandit_worker.core.errors import SelectionError
from bandit_worker.core.feature_values import FEATURE_HOLDERS, holder_of
from bandit_worker.decision.units import DIGEST_DIGITS
from bandit_worker.messages.events import ID_PART_SEPARATOR, Click, Impression
from bandit_worker.messages.timestamps import UNIX_SECONDS

Fields = dict[str, Any]

_DIGEST = re.compile(f"[0-9a-f]{{{DIGEST_DIGITS}}}")


def as_header(value: object) -> str:
    """A key and a header are text."""
    return value if isinstance(value, str) else to_json(value).decode()


class Shape:
    """Where two fields are read from one place, the first is written, and the config derives the other."""

    def __init__(self, mapping: EventMapping) -> None:
        self.mapping = mapping
        self._item = joined(steps_to(mapping.each.tree), (0,)) if mapping.each else ()
        self.id_places = list(map(self._steps, mapping.paths["impression_id"]))
        self.places: dict[str, list[Steps]] = {}
        """Of the fields that are written, but for the impression's id and the features."""
        # A part of a composite id may be another field, such as the arm. A whole id is nothing else.
        taken = self.id_places[:] if len(self.id_places) == 1 else []
        for field, paths in mapping.paths.items():
            if field == "click_id":
                taken += self.id_places
            if field not in ("impression_id", *FEATURE_HOLDERS):
                self.places[field] = [each for each in map(self._steps, paths) if each not in taken]
                taken += [each for each in self.places[field] if Mark.NOWHERE not in each]
        self.unit_places = list(map(self._steps, mapping.paths["unit_id"]))
        whole = self.places | ({"impression_id": self.id_places} if len(self.id_places) == 1 else {})
        if len(self.unit_places) > 1:
            del whole["unit_id"]
        # The usual cases are decided here, and not for each event.
        self._top_keys = {
            field: key
            for field, places in whole.items()
            if list(map(len, places)) == [1] and isinstance(key := places[0][0], str)
        }
        self._writers = {
            field: [(steps, put if is_writable(steps) else _put_field) for steps in places]
            for field, places in whole.items()
        }
        self._holders = [
            (holder, list(filter(is_writable, map(self._steps, mapping.paths[holder]))), self._apart(holder))
            for holder in FEATURE_HOLDERS
            if holder in mapping.paths
        ]
        self.is_labelled = mapping.reads_key_or_headers
        self._taken = [*taken, *self.id_places]
        # That a field of ours is there is not ours to make up.
        self._constants = [
            (steps, value)
            for steps, value in (demands(mapping.where.tree) if mapping.where else ())
            if value is not True or not any(each[: len(steps)] == steps for each in self._taken)
        ]
        if self._item and is_writable(self._item):
            self._constants.append((self._item, {}))

    def writes(self, field: str, path: Path) -> bool:
        return self._steps(path) in self.places[field]

    def derives(self, field: str) -> bool:
        """Whether the config reads it from something other than what is written for it."""
        return bool(self.mapping.paths[field]) and not any(map(is_writable, self.places[field]))

    def is_taken(self, path: Path) -> bool:
        """By one of the event's own fields."""
        return self._steps(path) in self._taken

    def spelled(self, event: Impression | Click) -> Fields:
        """As the producer of such events spells them."""
        fields, mapping = event.model_dump(mode="json", exclude_none=True), self.mapping
        if mapping.time_format == UNIX_SECONDS and event.timestamp:  # strftime would use the local zone
            fields["timestamp"] = event.timestamp.timestamp()
        elif mapping.time_format and event.timestamp:
            fields["timestamp"] = event.timestamp.astimezone(UTC).strftime(mapping.time_format)
        if not mapping.first_position and "position" in fields:
            fields["position"] -= 1
        return fields

    def unit_parts(self, unit: str) -> list[str]:
        """One for each of its places. A digest has no parts, so each place holds all of it."""
        if (count := len(self.unit_places)) <= 1 or _DIGEST.fullmatch(unit):
            return [unit] * count
        if len(parts := unit.split(ID_PART_SEPARATOR)) != count or "" in parts:
            raise self.wrong_unit()
        return parts

    def wrong_unit(self) -> SelectionError:
        names, count = " and ".join(map(str, self.mapping.paths["unit_id"])), len(self.unit_places)
        return SelectionError(
            f"The config makes unit_id of {names}. Give `unit` as a list of the {count} parts."
        )

    def record(self, fields: Fields, id_parts: list[Any]) -> Fields:
        """With `_key` and `_headers`, if it has them."""
        record: Fields = {}
        for holder, places, apart in self._holders:
            if (features := fields.get(holder)) is not None:
                rest = {k: v for k, v in features.items() if k not in apart}
                for steps in places:
                    record = put(record, steps, rest)
                for name, steps in apart.items():
                    if name in features:
                        put(record, steps, features[name])
        for steps, value in self._constants:
            put(record, steps, value if isinstance(value, str) else deepcopy(value))
        if len(id_parts) > 1:
            for steps, part in zip(self.id_places, id_parts, strict=True):
                _put_field(record, steps, part)
        if len(self.unit_places) > 1 and "unit_id" in fields:
            for steps, part in zip(self.unit_places, self.unit_parts(fields["unit_id"]), strict=True):
                _put_field(record, steps, part)
        for field, value in fields.items():
            if key := self._top_keys.get(field):
                record[key] = value
            else:
                for steps, write in self._writers.get(field, ()):
                    write(record, steps, value)
        if self.is_labelled:
            if isinstance(headers := record.get(HEADERS), dict):
                record[HEADERS] = {name: as_header(value) for name, value in headers.items()}
            if not isinstance(record.get(KEY), dict | None):
                record[KEY] = as_header(record[KEY])
        return record

    def _apart(self, holder: str) -> dict[str, Steps]:
        """Its features that have a place of their own."""
        places = {holder_of(name): self._steps(path) for name, path in self.mapping.own_features.items()}
        return {name: steps for (of, name), steps in places.items() if of == holder and is_writable(steps)}

    def _steps(self, path: Path) -> Steps:
        steps = steps_to(path.tree)
        return (*self._item, *steps[1:]) if steps[:1] == (ITEM,) else steps


def _put_field(record: Fields, steps: Steps, value: object) -> None:
    if Mark.GATHERED not in steps:
        if Mark.NOWHERE not in steps:
            put(record, steps, value)
    elif isinstance(value, list) and 0 in steps and is_writable(steps[:-1]):  # as in "candidates[*].id"
        at = len(steps) - 1 - steps[::-1].index(0)
        for index, element in enumerate(value):
            put(record, (*steps[:at], index, *steps[at + 1 : -1]), element)
