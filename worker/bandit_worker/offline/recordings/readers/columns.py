"""What the config's paths make of a table's columns, whose cells may all be text."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import Enum, auto

from bandit_worker.config import Config
from bandit_worker.config.paths import HEADERS, ITEM, Keys, Node, Path, parse_path
from bandit_worker.core.feature_values import holder_of
from bandit_worker.messages.events import ID_FIELDS
from bandit_worker.offline.recordings.details import SAMPLE_WEIGHT
from bandit_worker.offline.recordings.joined import wanted_features
from bandit_worker.offline.recordings.readers.delimited import plain_name
from bandit_worker.pipeline.ingest.mapper import NUMBER_FIELDS


class Use(Enum):
    TEXT = auto()
    ID = auto()
    TIME = auto()
    NUMBER = auto()
    NUMBER_FEATURE = auto()
    BOOLEAN = auto()
    """Or a category, which may be one."""
    NESTED = auto()


_FIELD_USES = dict.fromkeys(NUMBER_FIELDS, Use.NUMBER) | {
    "impression_id": Use.ID,
    "unit_id": Use.ID,
    "click_id": Use.ID,
    "timestamp": Use.TIME,
    "holdout": Use.BOOLEAN,
    "kept": Use.BOOLEAN,
    "seen": Use.BOOLEAN,
    "context": Use.NESTED,
    "arm_features": Use.NESTED,
    "eligible": Use.NESTED,
}
_LITERAL_USES = {bool: Use.BOOLEAN, int: Use.NUMBER, float: Use.NUMBER}
_NUMBER_FUNCTIONS = ("abs", "avg", "ceil", "floor", "max", "min", "sum", "to_number")


class Columns:
    def __init__(self, config: Config, names: tuple[str, ...]) -> None:
        """For a file that the mappings of these names read."""
        mappings = [config.mappings[name] for name in names]
        paths: list[tuple[Path | None, Use]] = [(parse_path(SAMPLE_WEIGHT), Use.NUMBER)]
        paths += [(parse_path(config.fields.kind.path), Use.TEXT)] if config.fields.kind else []
        self._aliases: dict[str, Keys] = {}
        for mapping in mappings:
            paths += [(mapping.where, Use.BOOLEAN), (mapping.each, Use.NESTED)]
            for field, parts in mapping.paths.items():
                paths += [(path, _FIELD_USES.get(field, Use.TEXT)) for path in parts]
            features = wanted_features(config) if mapping.stream == "impressions" else {}
            for feature, path in mapping.feature_paths(features).items():
                paths.append((path, Use.NUMBER_FEATURE if features[feature] else Use.BOOLEAN))
                if feature not in mapping.own_features:
                    self._aliases[plain_name(feature)] = keys = next(path.chains())
                    # An arm's feature has its bare name too, unless one of the context's has that.
                    self._aliases.setdefault(plain_name(holder_of(feature)[1]), keys)
        self.uses: dict[Keys, set[Use]] = defaultdict(set)
        for found, use in paths:
            for keys, each in _uses(found.tree, use) if found else ():
                self.uses[keys].add(each)
                for end in range(1, len(keys)):
                    self.uses[keys[:end]].add(Use.NESTED)
        self.has_time_format = any(each.time_format for each in mappings)
        firsts = [_first_columns(each.paths[field], each.each) for each in mappings for field in ID_FIELDS]
        self.id_names = list(dict.fromkeys(name for names in firsts for name in names))
        """A header has at least one of these."""

    def places(self, name: str, header: Collection[str]) -> list[Keys]:
        """Where in a record the column's cells go. A path takes the column of its own spelling first."""
        spelled = {keys: ".".join(keys) for keys in self.uses}
        found = [
            keys
            for keys, text in spelled.items()
            if text == name or (text not in header and plain_name(text) == plain_name(name))
        ]
        return found or [self._aliases.get(plain_name(name), tuple(name.split(".")))]


def _first_columns(parts: tuple[Path, ...], each: Path | None) -> list[str]:
    for path in filter(None, [*parts, each]):
        if found := [keys for keys, _ in _uses(path.tree, Use.ID) if keys[0] not in (ITEM, HEADERS)]:
            return [".".join(keys[:end]) for keys in found for end in range(len(keys), 0, -1)]
    return ["impression_id"]


def _uses(node: Node, use: Use, start: Keys = ()) -> Iterator[tuple[Keys, Use]]:
    """Each run of keys from the record's root, and what the expression takes its value for."""
    kind, children = node["type"], node["children"]
    function = node["value"] if kind == "function_expression" else None
    if kind == "field":
        yield (*start, node["value"]), use
    elif kind == "subexpression":
        for child in children:
            if child["type"] != "field":
                yield from [(start, Use.NESTED)] if start else []
                yield from _uses(child, use if child is children[-1] else Use.NESTED, start)
                return
            start = (*start, child["value"])
        yield start, use
    elif kind in ("index_expression", "pipe", "flatten") or kind.endswith("projection"):
        yield from _uses(children[0], Use.NESTED, start)
    elif kind == "comparator" or function == "contains":
        is_ordered = kind == "comparator" and node["value"] not in ("eq", "ne")
        for child, other in (children, children[::-1]):
            is_searched = function and child is children[0]
            compared = _literal_use(other) or (Use.NUMBER if is_ordered else Use.TEXT)
            yield from _uses(child, Use.NESTED if is_searched else compared, start)
    elif kind in ("not_expression", "and_expression"):
        yield from _uses(children[0], Use.BOOLEAN, start)
        yield from _uses(children[1], use, start) if children[1:] else ()
    elif kind != "expref":
        if function in _NUMBER_FUNCTIONS:
            use = Use.NUMBER
        elif function not in (None, "not_null"):
            use = Use.TEXT if function in ("starts_with", "ends_with", "to_string") else Use.NESTED
        for child in children:
            yield from _uses(child, use, start) if isinstance(child, dict) else ()


def _literal_use(node: Node) -> Use | None:
    if node["type"] == "multi_select_list":
        return _literal_use(node["children"][0])
    if node["type"] != "literal":
        return None
    value = node["value"]
    return _LITERAL_USES.get(type(value[0] if isinstance(value, list) and value else value), Use.TEXT)
