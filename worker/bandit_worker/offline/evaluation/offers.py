"""Which arms each row of a log could have shown, from its `eligible` or its `eligible_sketch`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bandit_worker.columns.kernel import Bools, Floats, Ints
from bandit_worker.core.errors import BanditError
from bandit_worker.core.feature_values import arm_key, as_category
from bandit_worker.decision.sketch import Keys, Sketch, read_sketch
from bandit_worker.offline.recordings.series import json_text

EVERY_ARM = 0
"""The set of the rows that name none."""

_Members = NDArray[np.int32]
_KEY_BITS = 32
_SKETCHES_AT_ONCE = 4096


class Pairs(NamedTuple):
    """Of a row and an arm, in order of the rows."""

    owners: Ints
    """Places among the rows that were asked for."""
    arms: NDArray[Any]


@dataclass(frozen=True)
class Offers:
    arms: list[str]
    """All that the log and the candidates name, in order, and then a stand-in for each unknown key."""
    named: int
    """How many are no stand-ins."""
    sets: NDArray[Any]
    """Each row's."""
    starts: Ints
    members: _Members
    """Set s has the arms `members[starts[s] : starts[s + 1]]`."""
    full_sizes: Ints
    """Of the set that was offered, which is larger where only a window of it is known."""

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.starts)

    @cached_property
    def is_unrestricted(self) -> bool:
        return len(self.sizes) == 1

    @cached_property
    def mean_size(self) -> float:
        return float(len(self.arms) if self.is_unrestricted else self.sizes[self.sets].mean())

    @cached_property
    def is_offered(self) -> Bools:
        """[arm] Whether some row names it as eligible."""
        is_offered = np.zeros(len(self.arms), np.bool_)
        is_offered[self.members[self.starts[EVERY_ARM + 1] :]] = True
        return is_offered

    @cached_property
    def windowed_rows(self) -> Ints:
        is_window = self.sizes < self.full_sizes
        return np.flatnonzero(is_window[self.sets]) if is_window.any() else np.empty(0, np.int64)

    def coverage(self, rows: Ints) -> Floats | float:
        """The share of each row's eligible arms that is known."""
        return (
            self.sizes[self.sets[rows]] / self.full_sizes[self.sets[rows]] if len(self.windowed_rows) else 1.0
        )

    def of(self, number: int) -> _Members:
        return self.members[self.starts[number] : self.starts[number + 1]]

    def pairs(self, rows: Ints) -> Pairs:
        """Each row with each of its eligible arms."""
        sizes = self.sizes[sets := self.sets[rows]]
        shifts = np.repeat(self.starts[sets] - sizes.cumsum() + sizes, sizes)
        return Pairs(np.repeat(np.arange(len(rows)), sizes), self.members[shifts + np.arange(len(shifts))])


class _Numbers(dict[Any, int]):
    """Numbers arms as they come. 7 and "7" are the same."""

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}

    def __missing__(self, arm: Any) -> int:
        if (name := arm if isinstance(arm, str) else as_category(arm)) is None:
            raise ValueError
        self[arm] = number = self.by_name.setdefault(name, len(self.by_name))
        return number


def read_offers(frame: pl.DataFrame, arms: Sequence[str], spare_arms: Iterable[str] = ()) -> Offers:
    """`arms` are kept in any case, and `spare_arms` if a sketch has their key. The earlier wins a key."""
    numbers = _Numbers()
    for arm in arms:
        numbers[arm]
    texts, listed = _distinct(frame, "eligible")
    sets = [_listed(text, numbers) for text in texts]
    texts, sketched = _distinct(frame, "eligible_sketch")
    sketches, rebuilt = _with_whole_sets(list(map(_sketch, texts)))
    del texts
    keys = _distinct_keys(sketches)
    by_key: dict[int, str] = {}
    for arm in (*numbers.by_name, *spare_arms) if sketches else ():
        by_key.setdefault(arm_key(arm), arm)
    names = [by_key.get(key) for key in keys.tolist()]
    known = sorted({*numbers.by_name, *filter(None, names)})
    stand_ins = _stand_ins(keys[np.array([name is None for name in names], np.bool_)])
    columns = {arm: column for column, arm in enumerate(known + stand_ins)}
    unknown = iter(stand_ins)
    of_keys = np.array([columns[name or next(unknown)] for name in names], np.int32)
    of_numbers = np.array([columns[arm] for arm in numbers.by_name], np.int32)

    members = [np.arange(len(known), dtype=np.int32), *(of_numbers[each] for each in sets)]
    full_sizes = list(map(len, members))
    for sketch in sketches:
        members.append(of_keys[keys.searchsorted(np.unique(sketch.keys))])
        full_sizes.append(sketch.size - len(sketch.keys) + len(members[-1]))
    which: Any = np.broadcast_to(np.int32(EVERY_ARM), len(frame))
    if sketched is not None:
        which = np.where(sketched < 0, which, 1 + len(sets) + rebuilt[sketched])
    if listed is not None:
        which = np.where(listed < 0, which, 1 + listed)
    starts = np.cumsum([0, *map(len, members)])
    return Offers(list(columns), len(known), which, starts, np.concatenate(members), np.array(full_sizes))


def _distinct(frame: pl.DataFrame, name: str) -> tuple[pl.Series, NDArray[Any] | None]:
    """A column's different texts, and each row's place among them, which is -1 if it has none."""
    column = frame.get_column(name, default=pl.Series([None]))
    if isinstance(column.dtype, pl.List):
        column = pl.select(json_text(pl.lit(column))).to_series()
    if column.null_count() == len(column):
        return column.clear(), None
    texts = column.unique(maintain_order=True).cast(pl.String).drop_nulls()
    texts = texts.filter(~texts.is_in(["", "null", "[]"]))
    places = column.cast(pl.String).replace_strict(
        texts, range(len(texts)), default=-1, return_dtype=pl.Int32
    )
    return texts, places.to_numpy() if len(texts) else None


def _listed(text: str, numbers: _Numbers) -> _Members:
    try:
        if isinstance(arms := json.loads(text), list):
            return np.fromiter(dict.fromkeys(map(numbers.__getitem__, arms)), np.int32)
    except (ValueError, TypeError):
        pass
    raise BanditError(f"eligible is {text!r:.80} in a row, but must be a list of arms, or that list as JSON.")


def _sketch(text: str) -> Sketch:
    try:
        return read_sketch(text)
    except ValueError as error:
        raise BanditError(
            f"eligible_sketch is {text!r:.40}... in a row, which is no sketch: {error}. "
            "docs/serving.md says how to write one."
        ) from None


def _with_whole_sets(sketches: list[Sketch]) -> tuple[list[Sketch], Ints]:
    """Windows that cover their set together give way to it. Also returns where each sketch went."""
    groups, kept, places = defaultdict(list), list[Sketch](), np.empty(len(sketches), np.int64)
    for at, each in enumerate(sketches):
        groups[each[:2] if len(each.keys) < each.size else at].append(at)
    for group in groups.values():
        windows = [sketches[at] for at in group]
        if len(windows) > 1 and len(keys := _union(windows)) == windows[0].size:
            places[group], windows = len(kept), [windows[0]._replace(keys=keys)]
        else:
            places[group] = len(kept) + np.arange(len(group))
        kept += windows
    return kept, places


def _union(windows: list[Sketch]) -> Keys:
    """Two arms may have one key, which a window then holds twice in a row."""
    repeated = {key for each in windows for key in each.keys[1:][each.keys[1:] == each.keys[:-1]].tolist()}
    return np.append(_distinct_keys(windows), np.array(list(repeated), np.uint32))


def _distinct_keys(sketches: list[Sketch]) -> Keys:
    keys = pl.Series([], dtype=pl.UInt32)
    for start in range(0, len(sketches), _SKETCHES_AT_ONCE):
        more = np.concatenate([each.keys for each in sketches[start : start + _SKETCHES_AT_ONCE]])
        keys = keys.append(pl.Series(more)).unique()
    return keys.sort().to_numpy()


def _stand_ins(keys: Keys) -> list[str]:
    """Names that have these keys, so that a model that knows an arm by its key still finds it."""
    digits, targets = np.zeros(len(keys), np.uint32), keys ^ np.uint32(arm_key(_stand_in(0)))
    for bit, flips in enumerate(_flips()):
        digits ^= (targets >> bit & 1) * np.uint32(flips)
    return list(map(_stand_in, digits.tolist()))


def _stand_in(digits: int) -> str:
    return f"unknown-{digits:0{_KEY_BITS}b}"


@cache
def _flips() -> list[int]:
    """For each bit of a key, the digits that flip it alone. A CRC is affine, so elimination finds them."""
    rows = [(arm_key(_stand_in(1 << at)) ^ arm_key(_stand_in(0)), 1 << at) for at in range(_KEY_BITS)]
    for bit in range(_KEY_BITS):
        change, digits = rows.pop(next(at for at in range(bit, _KEY_BITS) if rows[at][0] >> bit & 1))
        rows = [(one ^ change, other ^ digits) if one >> bit & 1 else (one, other) for one, other in rows]
        rows.insert(bit, (change, digits))
    return [digits for _, digits in rows]
