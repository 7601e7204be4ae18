"""One id for the application, where the config makes an impression's id of several parts."""

import json
from contextlib import suppress
from typing import Any

from bandit_worker.client.shapes import Fields, Shape
from bandit_worker.core.errors import SelectionError
from bandit_worker.messages.events import ID_PART_SEPARATOR, Impression

_RANDOM_DIGITS = 32


class CompositeIds:
    """Each part holds the id, unless it is another field too, such as the arm.

    A click must repeat such a part and has only the id, so the id ends with those parts, in hex.
    """

    def __init__(self, impressions: Shape) -> None:
        self._shape = impressions
        self.shared = {
            index: field
            for index, steps in enumerate(impressions.id_places)
            for field, places in impressions.places.items()
            if steps in places and len(impressions.id_places) > 1
        }
        """The field that each such part is."""

    def identify(self, shown: Impression) -> Impression:
        ending = json.dumps(self._values(self._shape.spelled(shown)), ensure_ascii=False)[1:-1]
        return shown.model_copy(update={"impression_id": f"{shown.impression_id}{ending.encode().hex()}"})

    def parts(self, fields: Fields, shape: Shape) -> list[Any]:
        whole, count = fields.get("impression_id"), len(shape.id_places)
        if whole is None or not count:
            return []
        if count == 1:
            return [whole]
        if len(parts := whole.split(ID_PART_SEPARATOR)) == 1:
            shared = dict(zip(self.shared, self._ending(whole), strict=False))
            parts = [shared.get(index) if index in self.shared else whole for index in range(count)]
        if len(parts) != count or not all(isinstance(each, str | int) and each != "" for each in parts):
            names = " and ".join(map(str, shape.mapping.paths["impression_id"]))
            raise SelectionError(
                f"The config makes impression_id of {names}. Give the id of an impression from this "
                f"selector, or give `reward` a list of the {count} parts."
            )
        if shape is self._shape:
            for (index, field), value in zip(self.shared.items(), self._values(fields), strict=True):
                if str(parts[index]) != str(value):
                    raise SelectionError(
                        f"The config makes {field} a part of impression_id. Do not change it."
                    )
        elif "unit_id" in fields:
            units = dict(zip(shape.unit_places, shape.unit_parts(fields["unit_id"]), strict=True))
            for steps, part in zip(shape.id_places, parts, strict=True):
                if units.get(steps, str(part)) != str(part):
                    raise SelectionError(
                        "The config makes unit_id a part of impression_id, and this impression was logged "
                        "with another, or with a digest. Give `reward` only one of the two."
                    )
        return list(parts)

    def _values(self, fields: Fields) -> list[Any]:
        """A choice of one arm has no position, and an id needs all its parts."""
        known = {"position": self._shape.mapping.first_position} | fields
        shape, unit = self._shape, fields.get("unit_id")
        units = dict(zip(shape.unit_places, shape.unit_parts(unit), strict=True)) if unit else {}
        return [units.get(shape.id_places[index], known.get(field)) for index, field in self.shared.items()]

    def _ending(self, whole: str) -> list[Any]:
        with suppress(ValueError, RecursionError):
            return list(json.loads(b"[%b]" % bytes.fromhex(whole[_RANDOM_DIGITS:]))) if self.shared else []
        return []
