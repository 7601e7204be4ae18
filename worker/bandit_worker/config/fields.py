"""`[fields]` and `[sources]`: where each field is in events that already exist."""

from pathlib import Path as FilePath
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from bandit_worker.config.kafka import TopicName
from bandit_worker.config.paths import ITEM, parse_path
from bandit_worker.config.schema_file import SchemaFile, read_schema_file
from bandit_worker.config.section import Section, suggestion
from bandit_worker.core.limits import MAX_ID_PARTS, MAX_PATH_LENGTH
from bandit_worker.messages.events import EVENT_MODELS, Name, Stream
from bandit_worker.messages.timestamps import check_time_format

_COMPOSITE_FIELDS = ("impression_id", "unit_id", "click_id")


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _without_blank(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(parse_path(each).text for each in paths if each)


_Text = Annotated[str, Field(max_length=MAX_PATH_LENGTH)]
PathText = Annotated[_Text, AfterValidator(lambda text: parse_path(text).text)]
Location = Annotated[
    tuple[_Text, ...],
    Field(max_length=MAX_ID_PARTS),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
    AfterValidator(_without_blank),
]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list, json_schema_input_type=Name | list[Name])]


class KindConfig(Section):
    """Tells impressions from clicks on a shared topic, where a record of any other kind is invalid."""

    path: PathText
    impression: Names = ("impression",)
    click: Names = ("click",)
    ignore: Names = ()
    """Other kinds of event on the topic. They are skipped."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        values = self.impression + self.click + self.ignore
        if len(set(values)) < len(values):
            raise ValueError("a value stands for two kinds of event; list each once")
        return self


class ClickFields(BaseModel):
    """For each field a path, a list of paths for a composite id, or "" to leave it unread."""

    model_config = Section.model_config | ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Location] = Field(init=False)
    stream: ClassVar[Stream] = "clicks"

    where: PathText | None = None
    """Only the records for which this is true are read. The others are skipped."""
    each: PathText | None = None
    """A list in the record. Each element is one event, in whose paths it is `_item`."""
    time_format: Annotated[str, Field(max_length=100), AfterValidator(check_time_format)] | None = None
    """As for `strptime`, for times that cannot be told by their look."""
    schema_file: FilePath | None = None
    """An .avsc or .proto file, from the config's folder, for records whose schema is in no registry."""
    schema_message: str | None = None
    """Which message the records are, if the .proto file has several."""
    _schema: SchemaFile | None = PrivateAttr(None)

    @property
    def loaded_schema(self) -> SchemaFile | None:
        return self._schema

    @model_validator(mode="after")
    def _load_schema(self, info: ValidationInfo) -> Self:
        if self.schema_file and not self._schema:
            folder = (info.context or {}).get("folder", FilePath()).absolute()
            self._schema = read_schema_file(folder / self.schema_file, self.schema_message, folder)
        if self.schema_message and not self.schema_file:
            raise ValueError("schema_message is set but would not be used; set schema_file")
        return self

    @property
    def locations(self) -> dict[str, tuple[str, ...]]:
        return self.__pydantic_extra__

    @model_validator(mode="after")
    def _check(self) -> Self:
        fields = EVENT_MODELS[self.stream].model_fields
        for name, location in self.locations.items():
            if name not in fields:
                raise ValueError(
                    f"unknown key {name!r}; {suggestion(name, [*fields, *type(self).model_fields])}"
                )
            if len(location) > 1 and name not in _COMPOSITE_FIELDS:
                raise ValueError(f"{name} takes one path; only ids can be composite. A fall-back is a || b")
            if not location and fields[name].is_required():
                raise ValueError(f"{name} is required; give its path")
        if self.locations.get("impression_id") == () == self.locations.get("unit_id"):
            raise ValueError("impression_id or unit_id is required; give its path")
        per_event = [each for location in self.locations.values() for each in location]
        for text in filter(None, [self.where, self.each, *([] if self.each else per_event)]):
            if any(chain[0] == ITEM for chain in parse_path(text).chains()):
                raise ValueError(
                    f"{text!r:.200} uses {ITEM}, which only the fields have, and only with `each`. To choose "
                    'among a list\'s elements, write each = "items[?visible]"'
                )
        return self


class ImpressionFields(ClickFields):
    """For each field a path, a list of paths for a composite id, or "" to leave it unread."""

    stream: ClassVar[Stream] = "impressions"

    features: dict[str, PathText] = Field(default_factory=dict)
    """A feature's own path, from the root of the record. An arm's is named "arm_features.NAME"."""
    first_position: Literal[0, 1] = 1
    """What the producer calls the first position."""


class FieldsConfig(Section):
    impression: ImpressionFields = ImpressionFields()
    click: ClickFields = ClickFields()
    kind: KindConfig | None = None


class SourceConfig(Section):
    """A further topic of rewards, or an input topic again."""

    topic: TopicName
    metric: Name | None = None
    """What its events are. Left out, each says so itself, or is a click."""
    fields: ClickFields = ClickFields()
