"""What a value in a context means for a feature. Anything that makes no sense for it is missing."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence

from bandit_worker.core.numbers import parse_number

ARM_FEATURE = "arm_features."
"""Before the name of an arm's feature, wherever it stands beside those of the context."""
FEATURE_HOLDERS = ("context", "arm_features")
UNLISTED = -1.0
"""In place of a category's index, for a value that is none of them. An absent value is NaN."""


def holder_of(feature: str) -> tuple[str, str]:
    """The field of an impression that holds it, and its name in there."""
    name = feature.removeprefix(ARM_FEATURE)
    return "context" if name == feature else "arm_features", name


def feature_field(feature: str) -> str:
    """Its name beside an impression's own fields."""
    return ".".join(holder_of(feature))


def as_number(value: object) -> float | None:
    try:
        number = parse_number(value) if isinstance(value, str) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_category(value: object) -> str | None:
    if type(value) is str:
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):  # a column of whole numbers with gaps, in a data frame
        return str(int(value) if value.is_integer() else value) if math.isfinite(value) else None
    return None if value is None or isinstance(value, dict | list) else str(value)


def fold(text: str) -> str:
    return text.strip().casefold()


def arm_key(arm: str) -> int:
    """What stands for an arm in a catalogue's model and in a sketch. CRC-32, which every language has."""
    return zlib.crc32(arm.encode(errors="replace"))


def arm_keys(arms: Sequence[str]) -> list[int]:
    try:  # without a Python call for each
        return list(map(zlib.crc32, map(str.encode, arms)))
    except UnicodeEncodeError:
        return list(map(arm_key, arms))


class Categories:
    """Which one a value is: the one spelled like it, or else the only one that folds to the same text."""

    def __init__(self, names: Sequence[str]) -> None:
        self.exact = {name: float(index) for index, name in enumerate(names)}
        sharers = Counter(map(fold, names))
        self.folded = {fold(name): index for name, index in self.exact.items() if sharers[fold(name)] == 1}

    def index(self, value: object) -> float:
        if (text := as_category(value)) is None:
            return math.nan
        index = self.exact.get(text)
        return self.folded.get(fold(text), UNLISTED) if index is None else index
