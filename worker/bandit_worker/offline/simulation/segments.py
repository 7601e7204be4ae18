"""The segments that `--rates` names, and visitors who fall into them."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from bandit_worker.config.experiment import Kind
from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import BanditError

_CONDITION = re.compile(r"\s*([^=<>]+?)\s*(<=|>=|<|>|=)\s*(.+?)\s*")
_TESTS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_POPULATION, _LEAST_EXAMPLE_SHARE = 10_000, 0.1


class Condition(NamedTuple):
    feature: str
    test: str
    value: Any

    def __str__(self) -> str:
        return f"{self.feature}{self.test}{self.value:{'' if self.test == '=' else 'g'}}"

    def holds(self, context: Mapping[str, Any]) -> bool:
        return bool(_TESTS[self.test](context[self.feature], self.value))


def names_segment(text: str) -> bool:
    """Whether it starts with conditions and a colon, as in `country=de,age<35:`."""
    head, colon, _ = text.partition(":")
    return bool(colon) and all(map(_CONDITION.fullmatch, head.split(",")))


def parse_segment(text: str, features: Mapping[str, Kind]) -> tuple[list[Condition], str]:
    """Its conditions, and the rest."""
    head, _, rest = text.partition(":")
    found = filter(None, map(_CONDITION.fullmatch, head.split(",")))
    return [_condition(each[1], each[2], each[3], features) for each in found], rest


def _condition(name: str, test: str, value: str, features: Mapping[str, Kind]) -> Condition:
    if (kind := features.get(name)) is None:
        hint = suggestion(name, list(features)) if features else "declare it under `features` in CONFIG"
        raise BanditError(f"--rates: the experiment has no feature {name!r}; {hint}")
    if kind == "number":
        with suppress(ValueError):
            if test != "=" and isfinite(4 * float(value)):
                return Condition(name, test, float(value))
        raise BanditError(f"--rates: {name} is a number, so give it a bound, as in '{name}<35'.")
    if test != "=":
        raise BanditError(f"--rates: {name} has categories, so name one, as in '{name}={value}'.")
    if kind != "category" and value not in kind:
        raise BanditError(f"--rates: {name} has no category {value!r}; {suggestion(value, list(kind))}")
    return Condition(name, test, value)


def example_segment(features: Mapping[str, Kind]) -> list[Condition]:
    """One value of each of the first two features, or of the first alone if too few would have both."""
    conditions, share = list[Condition](), 1.0
    for name, kind in list(features.items())[:2]:
        share /= 2 if isinstance(kind, str) else len(kind)
        if not conditions or share >= _LEAST_EXAMPLE_SHARE:
            category = "example" if kind == "category" else kind[0]
            conditions.append(
                Condition(name, "<", 50) if kind == "number" else Condition(name, "=", category)
            )
    return conditions


def population(features: Mapping[str, Kind], conditions: Sequence[Condition]) -> list[dict[str, Any]]:
    """Features are independent and uniform: over their categories, or around the bounds that are named."""
    rng, columns = np.random.default_rng(0), dict[str, Iterable[Any]]()
    for name, kind in features.items():
        named = [each.value for each in conditions if each.feature == name]
        if kind == "number":
            margin = max(map(abs, named), default=0) / 2 or 1
            ends = min(named, default=0) - margin, max(named, default=0) + margin
            columns[name] = rng.uniform(*ends, _POPULATION).tolist()
        else:
            values = list(dict.fromkeys([*(named or ["example"]), "other"])) if kind == "category" else kind
            columns[name] = rng.choice(values, _POPULATION).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or [{}]
