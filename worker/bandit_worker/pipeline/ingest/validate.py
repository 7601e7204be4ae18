"""The slow path, and the reference for the fast one: the jmespath library and pydantic, on one record."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bandit_worker.config.mapping import EventMapping, path_setting
from bandit_worker.config.paths import HEADERS, ITEM, KEY, VIRTUAL_FIELDS, Keys, Path, quoted
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.feature_values import holder_of
from bandit_worker.core.limits import MAX_ITEMS
from bandit_worker.core.numbers import parse_number
from bandit_worker.messages.events import EVENT_MODELS, ID_PART_SEPARATOR, Click, Impression, as_text
from bandit_worker.messages.problems import describe_problems
from bandit_worker.pipeline.ingest import connect
from bandit_worker.pipeline.ingest.codecs.json import parse_object
from bandit_worker.pipeline.ingest.headers import decode_headers
from bandit_worker.pipeline.ingest.mapper import NUMBER_FIELDS, read_paths
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.ingest.unset import ZerosOmitted, is_unset

_as_integer = TypeAdapter(int).validate_python


class _Unreadable(dict[str, Any]):
    """The virtual fields of a record whose value cannot be read. Asking for any other is the error."""

    def __init__(self, virtual: dict[str, Any], reason: str) -> None:
        super().__init__(virtual)
        self.reason = reason  # an exception would form a cycle, which keeps the whole fetch in memory

    def get(self, key: str, default: Any = None) -> Any:
        if key not in VIRTUAL_FIELDS:
            raise InvalidRecordError(self.reason)
        return super().get(key)


def _text(raw: bytes | None) -> str | None:
    return None if raw is None else raw.decode(errors="backslashreplace")


class ParsedRecord:
    """One record as paths see it. Its methods raise `InvalidRecordError`."""

    def __init__(self, records: Records, index: int, parse: Callable[[int], dict[str, Any]]) -> None:
        self._records, self._index, self._parse = records, index, parse
        self._items: dict[int, list[Any]] = {}

    @cached_property
    def root(self) -> dict[str, Any]:
        records, index = self._records, self._index
        headers = decode_headers(records.headers_at(index))
        virtual = {
            KEY: _text(records.key_at(index)),
            HEADERS: {name: _text(each) for name, each in headers},
            ITEM: None,
        }
        try:
            parsed = self._parse(index)
        except InvalidRecordError as error:
            return _Unreadable(virtual, str(error))
        return ZerosOmitted(parsed | virtual) if isinstance(parsed, ZerosOmitted) else parsed | virtual

    def items(self, mapping: EventMapping) -> list[Any]:
        """What `_item` is for each of the mapping's events in this record."""
        if id(mapping) not in self._items:
            self._items[id(mapping)] = self._find_items(mapping)
        return self._items[id(mapping)]

    def with_item(self, mapping: EventMapping, item: int) -> dict[str, Any]:
        """What the paths of one of its events start from."""
        if item >= len(items := self.items(mapping)):  # a codec's two paths disagree, which must not stop us
            raise InvalidRecordError("the record reads in two ways, so it may be damaged")
        return self.whole() | {ITEM: items[item]}

    def event(
        self, mapping: EventMapping, features: Mapping[str, Path], item: int, numbers: Collection[str] = ()
    ) -> Impression | Click:
        """Its objects hold the features, and nothing else. `numbers` are those that are numbers."""
        root, paths, fields = self.with_item(mapping, item), read_paths(mapping, features), {}
        for field, parts in paths.items():
            found = search(parts[0], root) if len(parts) == 1 else _composite(root, field, parts)
            if found is None or (isinstance(self.root, ZerosOmitted) and is_unset(mapping, field, found)):
                continue
            fields[field] = _number(root, field, parts[0], found) if field in NUMBER_FIELDS else found
        held = defaultdict[str, dict[str, Any]](dict)
        for feature, path in features.items():
            holder, name = holder_of(feature)
            if isinstance(fields.get(holder, {}), dict):
                held[holder][name] = _feature(root, feature, path, feature in numbers)
        fields |= held
        if "position" in fields:
            with suppress(ValidationError):
                fields["position"] = _as_integer(fields["position"]) + 1 - mapping.first_position
        elif mapping.each and mapping.stream == "impressions":
            fields["position"] = item + 1
        try:
            model = EVENT_MODELS[mapping.stream]
            return model.model_validate(fields, context={"time_format": mapping.time_format})
        except ValidationError as error:
            places = {field: " + ".join(map(str, parts)) for field, parts in paths.items()}
            names = {
                field: f"{field} (at {place})" for field, place in places.items() if place not in ("", field)
            }
            raise InvalidRecordError(describe_problems(error, names) + _hint(root, paths, fields)) from None

    def whole(self) -> dict[str, Any]:
        if isinstance(self.root, _Unreadable):
            raise InvalidRecordError(self.root.reason)
        return self.root

    def _find_items(self, mapping: EventMapping) -> list[Any]:
        # A tombstone has no fields, so a test of one can pass it over.
        is_tombstone = self._records.values.sizes[self._index] <= 0
        if mapping.where and not is_true(
            search(mapping.where, dict(self.root) if is_tombstone else self.root)
        ):
            return []
        if not mapping.each:
            return [None]
        if not isinstance(found := search(mapping.each, self.whole()), list):
            remedy = "Skip such records with `where`" if found is None else "`each` needs a list"
            raise InvalidRecordError(f"{mapping.each}: the record has no list there. {remedy}")
        if len(found) > MAX_ITEMS:
            raise InvalidRecordError(f"{mapping.each}: the list has more than {MAX_ITEMS:,} elements")
        return found


def search(path: Path, root: dict[str, Any]) -> Any:
    """A key is text, unless the path goes on inside it. Then it is a JSON object, as Kafka Connect's are."""
    if path.enters_key and root[KEY]:
        with suppress(InvalidRecordError):
            root = copy(root)
            root[KEY] = parse_object(root[KEY].encode())
    return path.search(root)


def is_true(value: object) -> bool:
    """As in JMESPath, where 0 is."""
    return bool(value) or type(value) in (int, float)


def key_paths(event: object, start: Keys = ()) -> Iterator[Keys]:
    """Where the event has a value other than an object or null."""
    if isinstance(event, dict):
        for key, value in event.items():
            yield from key_paths(value, (*start, key))
    elif event is not None:
        yield start


def _hint(root: dict[str, Any], paths: Mapping[str, tuple[Path, ...]], fields: Mapping[str, Any]) -> str:
    for field, parts in paths.items():
        for path in parts:
            if field not in fields and path.text in root and path.keys != (path.text,):
                return f"; the record has that as one key, so write the path as '{quoted(path.text)}'"
    return ""


def _number(root: dict[str, Any], field: str, path: Path, found: Any) -> Any:
    if not isinstance(found := connect.decimal_or_same(root, path, found), str):
        return found
    with suppress(ValueError):
        return int(found)
    try:
        return parse_number(found)
    except ValueError as error:
        place = field if path.text == field else f"{field} (at {path})"
        raise InvalidRecordError(f"{place}: {error}{connect.REMEDY * connect.is_base64(found)}") from None


def _feature(root: dict[str, Any], name: str, path: Path, is_number: bool) -> Any:
    found = connect.decimal_or_same(root, path, search(path, root)) if is_number else search(path, root)
    if not isinstance(found, dict | list):
        return found
    inner = next((each for each in key_paths(found, path.keys) if path.keys and each != path.keys), None)
    remedy = (
        f"give the path of one inside it in [fields.impression], such as {path_setting(name, inner)}"
        if inner
        else "send one value, which in a table must be a number if the feature is"
    )
    raise InvalidRecordError(f"{path}: must be a number, string or boolean; {remedy}")


def _composite(root: dict[str, Any], field: str, paths: tuple[Path, ...]) -> str | None:
    texts = []
    for path in paths:
        part = search(path, root)
        try:
            texts.append(None if part is None or (field, part) == ("unit_id", "") else as_text(part))
        except ValueError as error:
            raise InvalidRecordError(f"{path}: {error}") from None
    return ID_PART_SEPARATOR.join(filter(None, texts)) if texts and all(texts) else None
