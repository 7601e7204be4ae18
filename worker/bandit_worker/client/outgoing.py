"""Writes events in the shape that the config reads, once probes have shown that they read back."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice, product
from typing import Any, NamedTuple

from pydantic_core import to_json

from bandit_worker.client.composite_ids import CompositeIds
from bandit_worker.client.crediting import Crediting, crediting_of
from bandit_worker.client.shapes import Fields, Shape, as_header
from bandit_worker.client.topic import LabelledValue
from bandit_worker.config import Config
from bandit_worker.config.fields import FieldsConfig
from bandit_worker.config.mapping import fields_table
from bandit_worker.config.paths import HEADERS, ITEM, KEY
from bandit_worker.config.templates import table_of
from bandit_worker.core.errors import SelectionError
from bandit_worker.core.feature_values import ARM_FEATURE, FEATURE_HOLDERS, holder_of
from bandit_worker.messages.events import CLICK_METRIC, ID_PART_SEPARATOR, STREAMS, Click, Impression, Stream

_OWN_PRODUCER = 'send them with your own producer, and ask `serve` with "send": false'
_ALL = ""  # in place of a field
_PROBE_ID, _PROBE_TIME = "0f" * 16, datetime(2026, 3, 25, 14, 15, 16, tzinfo=UTC)
_OPTIONAL: dict[Stream, Fields] = {
    "impressions": {
        "position": 3,
        "policy_version": 7,
        "eligible": ["probe", "other"],
        "eligible_sketch": "1.00000000.AAAAAA==",
        "holdout": True,
        "kept": True,
        "seen": False,
    },
    "clicks": {"reward": 2.5, "click_id": "probe-click", "metric": "probe-metric"},
}
_AS_ABSENT = {"seen": (None, True)}


class _Form(NamedTuple):
    """Which ids an event has. A config may take events of one form, and not of another."""

    stream: Stream
    has_id: bool
    has_unit: bool


class EventWriter:
    def __init__(self, config: Config) -> None:
        self._config, self._is_plain = config, config.fields == FieldsConfig()
        self._neighbours = {
            stream: config.mappings_together(config.mappings_on(config.mappings[stream].topic))
            for stream in STREAMS
        }
        """The mappings that read each stream's topic."""
        self._shapes = {
            stream: Shape(next(each for each in mappings if each.stream == stream))
            for stream, mappings in self._neighbours.items()
        }
        self._topics = {stream: shape.mapping.topic for stream, shape in self._shapes.items()}
        self.ids = CompositeIds(self._shapes["impressions"])
        self.tables: Mapping[str, Crediting] = crediting_of(config.experiments)
        self._refusals = {
            form: dict(self._find_refusals(form))
            for form in map(_Form._make, product(STREAMS, (True, False), (False, True)))
            if form.has_id or form.has_unit
        }
        """Why an event that has this field cannot be sent."""

    @property
    def problems(self) -> list[str]:
        """Of the events that this config's experiments call for."""
        config = self._config
        by_unit = [each for each in config.experiments.values() if each.is_by_unit]
        forms = [_Form(stream, True, False) for stream in STREAMS if len(by_unit) < len(config.experiments)]
        if by_unit:
            forms += [_Form("impressions", True, True), _Form("clicks", False, True)]
        # Few applications send `seen`, and one that does is told by `send`.
        texts = [text for form in forms for field, text in self._refusals[form].items() if field != "seen"]
        shape = self._shapes["impressions"]
        if (
            not (by_unit or texts)
            and shape.unit_places
            and _ALL in self._refusals[_Form("impressions", True, True)]
        ):
            texts.append(
                "This selector cannot write unit_id where [fields.impression] reads it, so it leaves it out, "
                "and the worker cannot tell bots from people. Give it a plain path."
            )
        if (by_unit or config.assignments) and not shape.places["kept"]:
            texts.append(
                "[fields.impression] has no place for `kept`, so the worker will take a unit's repeats for "
                "fresh draws. Give it a path."
            )
        return list(dict.fromkeys(texts))

    def encode(self, event: Impression | Click) -> tuple[str, bytes]:
        """The topic and the record's value."""
        stream: Stream = "impressions" if isinstance(event, Impression) else "clicks"
        form = _Form(stream, event.impression_id is not None, event.unit_id is not None)
        if refusals := self._refusals[form]:
            if _ALL in refusals and form.has_id and form.has_unit and not self._needs_unit(event):
                return self.encode(event.model_copy(update={"unit_id": None}))
            for field, text in refusals.items():
                if field == _ALL or getattr(event, field) not in _AS_ABSENT.get(field, (None,)):
                    raise SelectionError(text)
        if self._is_plain:
            return self._topics[stream], event.model_dump_json(exclude_none=True).encode()
        fields = (shape := self._shapes[stream]).spelled(event)
        is_whole = len(shape.unit_places) > 1 and ID_PART_SEPARATOR not in (
            event.unit_id or ID_PART_SEPARATOR
        )
        if is_whole and self._is_by_unit(fields.get("experiment")):  # an id may look like a digest
            raise shape.wrong_unit()
        record = shape.record(fields, self.ids.parts(fields, shape))
        if not shape.is_labelled:
            return self._topics[stream], to_json(record)
        key, headers = record.pop(KEY, None), record.pop(HEADERS, None)
        value = LabelledValue(to_json(record))
        value.key = None if key is None else as_header(key).encode()
        value.headers = [(name, text.encode()) for name, text in (headers or {}).items()]
        return self._topics[stream], value

    def _needs_unit(self, event: Impression | Click) -> bool:
        """Elsewhere it only helps to find bots, which is not worth losing the event for."""
        if isinstance(event, Impression):
            return self._is_by_unit(event.experiment or self._config.untagged_experiment)
        metric = event.metric or CLICK_METRIC
        return any(each.is_by_unit and metric in each.rewards for each in self.tables.values())

    def _is_by_unit(self, experiment: str | None) -> bool:
        tables = self.tables
        table = table_of(experiment, tables) if experiment else None
        return table is not None and tables[table].is_by_unit

    def _find_refusals(self, form: _Form) -> Iterator[tuple[str, str]]:
        stream = form.stream
        config, shape, table = self._config, self._shapes[stream], fields_table(stream)
        if obstacle := self._obstacle(shape, form):
            yield _ALL, f"This selector cannot send {stream}: {obstacle}, or {_OWN_PRODUCER}."
            return
        trials: list[tuple[str, Fields]] = [
            (_ALL, {"experiment": each}) for each in islice(config.experiments, 2)
        ]
        trials += [(field, {field: value}) for field, value in _OPTIONAL[stream].items()]
        if stream == "impressions":
            read = list(map(holder_of, config.model_features))
            for holder in FEATURE_HOLDERS:
                trials += [(holder, {holder: {name: f"probe-{name}" for of, name in read if of == holder}})]
        for field, more in trials:
            if cause := self._misreading(shape, self._probe(form, more)):
                named = field or ("unit_id" if form.has_unit else None)
                what = f"{stream} that have `{named}`" if named else stream
                yield field, f"This selector cannot send {what}: {cause}. Change {table}, or {_OWN_PRODUCER}."
                if field == _ALL:
                    return

    def _obstacle(self, shape: Shape, form: _Form) -> str | None:
        if self._config.schema_file_on(topic := shape.mapping.topic):
            return f"{topic} has a schema_file, and it writes only JSON. Use a topic of JSON"
        if self._config.registry:
            return (
                f"the config has a [registry], and it writes only JSON. If {topic} takes plain JSON, leave "
                "[registry] out of this application's config"
            )
        if form.has_unit and not shape.unit_places:
            return "the config does not read their unit_id. Give it a path in [fields]"
        if not (form.has_unit or shape.id_places):
            return "the config does not read their impression_id, and they have no unit. Give the `unit`"
        counts = {len(each.unit_places) for each in self._shapes.values()} - {0, 1}
        if form.has_unit and len(counts) > 1:
            return "unit_id has another number of parts in clicks than in impressions. Make the two alike"
        if form.has_id and len(shape.id_places) not in (0, len(self._shapes["impressions"].id_places)):
            return "their impression_id has another number of parts than the impressions'. Make the two alike"
        return None

    def _probe(self, form: _Form, more: Fields) -> Impression | Click:
        parts = max(len(shape.unit_places) for shape in self._shapes.values())
        unit = ID_PART_SEPARATOR.join(f"probe-unit-{part}" for part in range(parts or 1))
        usual = {"timestamp": _PROBE_TIME, "unit_id": unit if form.has_unit else None}
        choice = {"arm": "probe", "experiment": next(iter(self._config.experiments)), "propensity": 0.25}
        # A click with no unit may be on an impression whose id holds one.
        has_unit = {"unit_id": unit} if form.stream == "clicks" else {}
        shown = Impression.model_validate(usual | choice | has_unit | {"impression_id": _PROBE_ID} | more)
        with suppress(SelectionError):  # the misreading that follows says why
            shown = self.ids.identify(shown) if self.ids.shared else shown
        ids = {"impression_id": shown.impression_id if form.has_id else None}
        if form.stream == "impressions":
            return shown.model_copy(update=ids)
        return Click.model_validate(usual | ids | {"reward": 1} | more)

    def _misreading(self, shape: Shape, probe: Impression | Click) -> str | None:
        """How the worker would read something other than what was sent."""
        mapping, fields = shape.mapping, shape.spelled(probe)
        try:
            root = shape.record(fields, self.ids.parts(fields, shape))
        except SelectionError:
            return "impression_id has a part that some impressions lack"
        if not isinstance(root.get(HEADERS, {}), dict):
            return f"{HEADERS} needs a header's name"
        if mapping.where and not mapping.where.search(root):
            return f"it cannot make a record for which {mapping.where} holds"
        for other in self._neighbours[mapping.stream]:
            if other.stream != mapping.stream and (not other.where or other.where.search(root)):
                return "no `where` keeps such a record from being read as another kind of event too"
        if mapping.each:
            if not isinstance(items := mapping.each.search(root), list) or len(items) != 1:
                return f"it cannot write a list of one at {mapping.each}"
            root[ITEM] = items[0]
            if "position" in fields and not mapping.paths["position"]:
                return "the position is the place in a list, and it writes one impression in each record"
        id_parts = zip(mapping.paths["impression_id"], self.ids.parts(fields, shape), strict=False)
        expected = [("impression_id", path, part) for path, part in id_parts]
        if unit := fields.pop("unit_id", None):
            unit_parts = zip(mapping.paths["unit_id"], shape.unit_parts(unit), strict=True)
            expected += [("unit_id", path, part) for path, part in unit_parts]
        if "seen" in fields and not shape.places["seen"]:
            return "the config does not read it, so they would count as seen"
        for field, value in fields.items():
            if shape.places.get(field) or field == "arm":  # the config derives one with no place of its own
                # Of a composite click id, one part is enough.
                path = next(
                    each for each in mapping.paths[field] if field == "arm" or shape.writes(field, each)
                )
                expected.append((field, path, value))
        of_arm = {ARM_FEATURE + name: value for name, value in fields.get("arm_features", {}).items()}
        features = fields.get("context", {}) | of_arm
        for name, path in mapping.feature_paths(features).items():
            if not shape.is_taken(path):
                expected.append((f"the feature {name}", path, features[name]))
        for name, path, value in expected:
            if not _are_alike(path.search(root), value):
                return f"what it writes as {name} would not be read back from {path}"
        return None


def _are_alike(found: Any, value: object) -> bool:
    """The worker reads a number from text too, but not a list."""
    return isinstance(found, list) == isinstance(value, list) and as_header(found) == as_header(value)
