"""The two input events."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    field_validator,
)

from bandit_worker.core.limits import MAX_ID_LENGTH, MAX_NAME_LENGTH, MAX_POSITION, MAX_REWARD
from bandit_worker.messages.timestamps import Timestamp

Stream = Literal["impressions", "clicks"]
STREAMS: tuple[Stream, Stream] = ("impressions", "clicks")

CLICK_METRIC = "click"
ID_FIELDS = ("impression_id", "unit_id")
"""An event has at least one of them."""
ID_PART_SEPARATOR = "\x1f"
_B64 = "[0-9a-zA-Z+/]"
SKETCH_PATTERN = (
    rf"^[1-9][0-9]{{0,8}}\.[0-9a-f]{{8}}\.({_B64}{{16}}){{0,79}}({_B64}{{16}}|{_B64}{{11}}=|{_B64}{{6}}==)$"
)
"""In base64, three keys of 4 bytes are 16 letters. There are 1 to 240 keys."""


def as_text(value: object) -> str:
    """7 and "7" are the same name."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("must be an integer or a string that is not empty")
    return str(value)


def as_name(value: object) -> str:
    """A feature flag's variants are often true and false."""
    return str(value).lower() if isinstance(value, bool) else as_text(value)


def _text_or_integer(max_length: int, *other_types: str) -> WithJsonSchema:
    text = {"type": "string", "minLength": 1, "maxLength": max_length}
    return WithJsonSchema({"anyOf": [text, *({"type": each} for each in ("integer", *other_types))]})


def _sketch(value: object, check_pattern: ValidatorFunctionWrapHandler) -> object:
    with suppress(ValidationError):
        count, _, keys = (sketch := check_pattern(value)).split(".")
        if len(keys) * 3 // 16 <= int(count):
            return sketch
    raise ValueError(
        "must be COUNT.DIGEST.KEYS: a number of arms, 8 hex digits, and the keys of 1 to 240 of those arms "
        "in base64. Send it as the selector gave it, or send `eligible`"
    )


def _scalar(value: object) -> object:
    if isinstance(value, list | dict):
        raise ValueError("must be a number, string or boolean")
    if isinstance(value, str):
        value.encode()  # raises on half a surrogate pair, which JSON can spell but UTF-8 cannot
    return value


Id = Annotated[
    str, Field(max_length=MAX_ID_LENGTH), BeforeValidator(as_text), _text_or_integer(MAX_ID_LENGTH)
]
Name = Annotated[
    str,
    Field(max_length=MAX_NAME_LENGTH),
    BeforeValidator(as_name),
    _text_or_integer(MAX_NAME_LENGTH, "boolean"),
]
# Producers often send "" for a visitor who is not signed in.
UnitId = Annotated[
    Id | None,
    BeforeValidator(lambda value: None if value == "" else value),
    WithJsonSchema(
        {"anyOf": [{"type": "string", "maxLength": MAX_ID_LENGTH}, {"type": "integer"}, {"type": "null"}]}
    ),
]
Sketch = Annotated[str, Field(pattern=SKETCH_PATTERN), WrapValidator(_sketch)]
RewardValue = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD, allow_inf_nan=False)]
Feature = Annotated[bool | int | float | str | None, BeforeValidator(_scalar)]


class _Event(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        use_attribute_docstrings=True,
        json_schema_extra={
            "anyOf": [
                {"required": [each], "properties": {each: {"type": ["string", "integer"]}}}
                for each in ID_FIELDS
            ]
        },
    )

    unit_id: UnitId = None
    """The user, device or session."""
    impression_id: Id | None = Field(default=None, validate_default=True)
    """Unique across experiments. An experiment that attributes by unit does not use it."""
    timestamp: Timestamp | None = None
    """ISO 8601 (UTC if it has no zone) or Unix time in s, ms, µs or ns. Defaults to the record's time."""

    @field_validator("impression_id")
    @classmethod
    def _has_an_id(cls, impression_id: str | None, info: ValidationInfo) -> str | None:
        if impression_id is None and info.data.get("unit_id", "invalid") is None:
            raise ValueError("Field required, unless there is a unit_id")
        return impression_id


class Impression(_Event):
    """One arm, shown once. Unknown fields are ignored, and null is the same as absent."""

    arm: Name
    experiment: Name | None = None
    """Optional when the config has only one experiment, or a default one."""
    position: Annotated[int, Field(ge=1, le=MAX_POSITION)] | None = None
    propensity: Annotated[float, Field(gt=0, le=1, allow_inf_nan=False)] | None = None
    """The probability that this arm had of being shown at this position."""
    policy_version: Annotated[int, Field(ge=0, le=2**63 - 1)] | None = None
    eligible: list[Name] | None = None
    """The arms that were allowed."""
    eligible_sketch: Sketch | None = None
    """In place of `eligible`, where that would be long: their number, a digest, and their keys."""
    holdout: bool | None = None
    """Whether this was uniform holdout traffic."""
    kept: bool | None = None
    """Whether its unit was kept on an arm from before, so that this was no fresh draw."""
    seen: bool | None = None
    """False while it is out of view. It is then skipped, and counts once it is sent again without that."""
    context: dict[str, Feature] | None = None
    arm_features: dict[str, Feature] | None = None
    """Of the arm that was shown."""


class Click(_Event):
    """A reward for an impression or a unit. Unknown fields are ignored, and null is the same as absent."""

    reward: RewardValue | None = None
    """An experiment of amounts needs it. For the others it is 1 if absent."""
    click_id: Id | None = None
    """Without it, two clicks with the same impression, time and reward are one. A repeat of it with a
    later time and another amount replaces the amount."""
    metric: Name | None = None
    """What happened: "click" if absent. It touches only the experiments that aim at it or watch it."""


EVENT_MODELS: dict[Stream, type[Impression] | type[Click]] = {"impressions": Impression, "clicks": Click}

JsonSchema = dict[str, Any]
