"""`[fields]`: where each field is in events that already exist."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from bandit_worker.config.section import Section, suggestion
from bandit_worker.limits import MAX_ID_PARTS
from bandit_worker.messages.events import EVENT_MODELS, Name, Stream

Path = tuple[str, ...]

_KEY = r'[^."\\\x00-\x1f]+'
_COMPOSITE_FIELDS = ("impression_id", "click_id")

DottedPath = Annotated[str, StringConstraints(pattern=rf"^{_KEY}(\.{_KEY}){{0,15}}$")]


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _without_blank(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, paths))


Location = Annotated[
    tuple[DottedPath | Literal[""], ...],
    Field(max_length=MAX_ID_PARTS),
    BeforeValidator(_as_list, json_schema_input_type=DottedPath | Literal[""] | list[DottedPath]),
    AfterValidator(_without_blank),
]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list, json_schema_input_type=Name | list[Name])]


class KindConfig(Section):
    """Tells impressions from clicks when they share a topic."""

    path: DottedPath
    impression: Names = ("impression",)
    click: Names = ("click",)
    ignore: Names = ()
    """Other kinds of event on the topic. They are skipped and not counted."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        values = self.impression + self.click + self.ignore
        if len(set(values)) < len(values):
            raise ValueError("a value stands for two kinds of event; list each once")
        return self


class FieldsConfig(Section):
    impression: dict[str, Location] = Field(default_factory=dict)
    """For each field a dotted path, a list of paths for a composite id, or "" to leave it unread."""
    click: dict[str, Location] = Field(default_factory=dict)
    kind: KindConfig | None = None

    def paths(self, stream: Stream) -> dict[str, tuple[Path, ...]]:
        """Where each field of the stream's events is read from. A field that is not read has no path."""
        mapped = {
            field: tuple(tuple(path.split(".")) for path in location)
            for field, location in self._table(stream).items()
        }
        # With `arm = "context.arm"`, the events' own "context" is not ours.
        taken = {path[0] for paths in mapped.values() for path in paths if len(path) > 1}
        return {
            field: mapped.get(field, () if field in taken else ((field,),))
            for field in EVENT_MODELS[stream].model_fields
        }

    def _table(self, stream: Stream) -> dict[str, tuple[str, ...]]:
        return self.impression if stream == "impressions" else self.click

    @model_validator(mode="after")
    def _check(self) -> Self:
        for stream, model in EVENT_MODELS.items():
            table = stream.removesuffix("s")
            for field, location in self._table(stream).items():
                if field not in model.model_fields:
                    hint = suggestion(field, list(model.model_fields))
                    raise ValueError(f"unknown key {field!r} in [fields.{table}]; {hint}")
                if len(location) > 1 and field not in _COMPOSITE_FIELDS:
                    raise ValueError(f"{table}.{field} takes one path; only ids can be composite")
            paths = self.paths(stream)
            for field, info in model.model_fields.items():
                if info.is_required() and not paths[field]:
                    raise ValueError(f"{table}.{field} is required; give its path")
            leaves = {path for each in paths.values() for path in each}
            if clash := leaves & {path[:end] for path in leaves for end in range(1, len(path))}:
                name = ".".join(min(clash))
                raise ValueError(f"[fields.{table}] reads {name!r} and a field inside it; drop one of them")
        return self
