"""An Avro schema's text becomes one that fastavro reads JSON-like objects with, and the decoder's types."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from fastavro import parse_schema
from fastavro.read import LOGICAL_READERS
from fastavro.schema import SchemaParseException, UnknownType

from bandit_worker.core.limits import MAX_RECORD_BYTES
from bandit_worker.core.units import SECOND
from bandit_worker.pipeline.ingest.codecs import plan
from bandit_worker.pipeline.ingest.codecs.avro_decoder import FIXED, LONG, SCALE_AND_SIZED, SIZED
from bandit_worker.pipeline.ingest.codecs.plan import DataType, PlanMember
from bandit_worker.pipeline.ingest.codecs.scalars import as_base64, as_number

Json = Any

_SCALARS = {  # kind, encoding and size
    "null": (plan.NOTHING, FIXED, 0),
    "boolean": (plan.BOOL, FIXED, 1),
    "int": (plan.INT64, LONG, 0),
    "long": (plan.INT64, LONG, 0),
    "float": (plan.FLOAT32, FIXED, 4),
    "double": (plan.FLOAT64, FIXED, 8),
    "string": (plan.STRING, SIZED, 0),
    "bytes": (plan.BINARY, SIZED, 0),
    "fixed": (plan.BINARY, FIXED, 0),
}
_TIMES = {  # by logical type or Kafka Connect's name
    name: conversion
    for conversion, names in {
        (plan.TIME, 86_400 * SECOND): "date org.apache.kafka.connect.data.Date io.debezium.time.Date",
        (plan.TIME, 1000): "timestamp-millis local-timestamp-millis org.apache.kafka.connect.data.Timestamp "
        "io.debezium.time.Timestamp",
        (plan.NANOSECONDS, 0): "timestamp-nanos local-timestamp-nanos io.debezium.time.NanoTimestamp",
    }.items()
    for name in names.split()
}
_VARIABLE_DECIMAL = [{"name": "scale", "type": "int"}, {"name": "value", "type": "bytes"}]
_CONVERTED = "bandit-worker"
"""The logical type that stands in for all others. Its `conversion` is a kind and a scale."""


def load_schema(text: str, references: Mapping[str, str]) -> tuple[Json, DataType]:
    """For fastavro it is a record whose one field is `value`, since only a record can carry named types."""
    named: dict[str, Json] = {}
    try:
        for each in (*references.values(), text):
            fields = [{"name": "value", "type": _for_reading(json.loads(each))}]
            envelope: Json = parse_schema({"type": "record", "name": "_Envelope", "fields": fields}, named)
        root = _data_type(envelope["fields"][0]["type"], named, {})
    except UnknownType as error:
        raise ValueError(
            f"the Avro schema uses the type {error.name!s:.200}, which it does not define"
        ) from None
    except RecursionError:
        raise ValueError("the Avro schema is nested too deeply") from None
    except KeyError as error:
        raise ValueError(f"the Avro schema is not valid: a type or field has no {error}") from None
    except (SchemaParseException, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"the Avro schema is not valid: {error!s:.300}") from None
    choices = [each.type for each in root.members] if root.kind == plan.UNION else [root]
    if not any(each and each.kind in (plan.RECORD, plan.MAP) for each in choices):
        raise ValueError("the Avro schema is not of a record, so it has no fields to read")
    return envelope, root


def _for_reading(schema: Json) -> Json:
    """Without defaults, which a writer's schema does not need and often has wrong."""
    if isinstance(schema, list):
        return list(map(_for_reading, schema))
    if isinstance(schema, str):
        return _for_reading({"type": schema}) if schema == "bytes" else schema
    if not isinstance(schema, dict):
        raise ValueError(f"{schema!r} is not a type")
    kind, conversion = schema["type"], _conversion(schema)
    if kind == "error":
        kind = "record"
    if kind not in ("record", "enum", "fixed", "array", "map") and not conversion:
        return _for_reading(kind)
    plain = {key: schema[key] for key in ("name", "namespace", "size", "symbols") if key in schema}
    plain |= {key: _for_reading(schema[key]) for key in ("items", "values") if key in schema}
    if kind == "record":
        fields = schema["fields"]
        plain["fields"] = _VARIABLE_DECIMAL if conversion else [_field(each) for each in fields]
    converted = {"logicalType": _CONVERTED, "conversion": conversion} if conversion else {}
    return plain | {"type": kind} | converted


def _field(field: Json) -> Json:
    if not isinstance(field["name"], str):
        raise ValueError(f"{field['name']!r} is not a field's name")
    return {"name": field["name"], "type": _for_reading(field["type"])}


def _conversion(schema: Json) -> tuple[int, int] | None:
    """A logical type that does not fit is ignored, as the specification says."""
    kind, logical = schema["type"], schema.get("logicalType") or schema.get("connect.name")
    if kind in ("int", "long"):
        return _TIMES.get(logical)
    if kind == "record" and logical == "io.debezium.data.VariableScaleDecimal":
        fields = [{key: each[key] for key in ("name", "type")} for each in schema["fields"]]
        return (plan.DECIMAL, 0) if fields == _VARIABLE_DECIMAL else None
    if kind not in ("bytes", "fixed"):
        return None
    if logical in ("decimal", "org.apache.kafka.connect.data.Decimal"):
        scale = int(schema.get("scale", schema.get("connect.parameters", {}).get("scale", 0)))
        if abs(scale) < 1 << 31:
            return plan.DECIMAL, scale
    return plan.UUID if (kind, logical, schema.get("size")) == ("fixed", "uuid", 16) else plan.BINARY, 0


def _convert(value: Any, schema: Json, _reader_schema: Json) -> object:
    kind, scale = schema["conversion"]
    if kind == plan.DECIMAL:
        return as_number(value["value"], value["scale"]) if "fields" in schema else as_number(value, scale)
    if kind in (plan.TIME, plan.NANOSECONDS):
        return value * scale if kind == plan.TIME else value // 1000
    return str(uuid.UUID(bytes=value)) if kind == plan.UUID else as_base64(value)


LOGICAL_READERS.update({f"{each}-{_CONVERTED}": _convert for each in ("int", "long", "bytes", "fixed")})
LOGICAL_READERS[f"record-{_CONVERTED}"] = _convert


def _data_type(schema: Json, named: Mapping[str, Json], known: dict[int, DataType]) -> DataType:
    """`known` goes by the definition and not its name, which two references may both define."""

    def member(inside: Json, name: str | None = None) -> PlanMember:
        return PlanMember(name, _data_type(inside, named, known))

    if isinstance(schema, list):
        if any(isinstance(each, list) for each in schema):
            raise ValueError("a union holds another")
        return DataType(plan.UNION, members=[member(each) for each in schema])
    if isinstance(schema, str):
        if schema in _SCALARS:
            return DataType(*_SCALARS[schema])
        return known.get(id(named[schema])) or _data_type(named[schema], named, known)
    kind = schema["type"]
    if kind == "array":
        return DataType(plan.ARRAY, members=[member(schema["items"])], empty=[])
    if kind == "map":
        return DataType(plan.MAP, members=[member(schema["values"])], empty={})
    if kind == "enum":
        symbols = [PlanMember(name, None, number) for number, name in enumerate(schema["symbols"])]
        return known.setdefault(id(schema), DataType(plan.ENUM, LONG, members=symbols))
    if "conversion" in schema:
        size = schema["size"] if kind == "fixed" else 0
        if not isinstance(size, int) or not 0 <= size <= MAX_RECORD_BYTES:
            raise ValueError(f"{size!r} is not a possible size")
        encoding = SCALE_AND_SIZED if kind == "record" else _SCALARS[kind][1]
        return DataType(schema["conversion"][0], encoding, size, schema["conversion"][1])
    record = known[id(schema)] = DataType(plan.RECORD, empty={})
    record.members = [member(each["type"], each["name"]) for each in schema["fields"]]
    if len({each.name for each in record.members}) < len(record.members):
        raise ValueError(f"two fields of {schema['name']} have one name")
    return record
