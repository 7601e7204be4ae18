"""What a Protobuf message reads as: JSON-like objects for the slow path, and the decoder's types."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

from bandit_worker.core.units import SECOND
from bandit_worker.pipeline.ingest.codecs import plan
from bandit_worker.pipeline.ingest.codecs.plan import DataType, PlanMember
from bandit_worker.pipeline.ingest.codecs.protobuf_decoder import I32, I64, LEN, START_GROUP, VARINT
from bandit_worker.pipeline.ingest.codecs.scalars import as_base64, as_number

_SCALARS = {
    Field.TYPE_BOOL: (plan.BOOL, VARINT),
    Field.TYPE_INT32: (plan.INT32, VARINT),
    Field.TYPE_INT64: (plan.INT64, VARINT),
    Field.TYPE_UINT32: (plan.UINT32, VARINT),
    Field.TYPE_UINT64: (plan.UINT64, VARINT),
    Field.TYPE_SINT32: (plan.SINT32, VARINT),
    Field.TYPE_SINT64: (plan.SINT64, VARINT),
    Field.TYPE_FIXED32: (plan.UINT32, I32),
    Field.TYPE_FIXED64: (plan.UINT64, I64),
    Field.TYPE_SFIXED32: (plan.INT32, I32),
    Field.TYPE_SFIXED64: (plan.INT64, I64),
    Field.TYPE_FLOAT: (plan.FLOAT32, I32),
    Field.TYPE_DOUBLE: (plan.FLOAT64, I64),
    Field.TYPE_STRING: (plan.STRING, LEN),
    Field.TYPE_BYTES: (plan.BINARY, LEN),
}
_WRAPPERS = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes", "List", "")
_TRANSPARENT = {"google.protobuf.Struct", *(f"google.protobuf.{each}Value" for each in _WRAPPERS)}
_NULL = "google.protobuf.NullValue"
_PARTS = {
    "google.protobuf.Timestamp": (plan.TIME_PARTS, [Field.TYPE_INT64, Field.TYPE_INT32]),
    "confluent.type.Decimal": (plan.DECIMAL_PARTS, [Field.TYPE_BYTES, Field.TYPE_UINT32, Field.TYPE_INT32]),
}


def _kind(descriptor: Any) -> int:
    """A well-known name counts only with the well-known fields, since a reference may define it anew."""
    name, fields = descriptor.full_name, descriptor.fields
    if name in _TRANSPARENT and (len(fields) == 1 or all(each.containing_oneof for each in fields)):
        return plan.UNION
    if name in _PARTS:
        kind, types = _PARTS[name]
        if [(each.number, each.type) for each in fields if not each.is_repeated] == [*enumerate(types, 1)]:
            return kind if len(fields) == len(types) else plan.RECORD
    return plan.RECORD


def _is_map(field: Any) -> bool:
    return bool(field.is_repeated and field.message_type and field.message_type.GetOptions().map_entry)


def as_object(message: Any) -> Any:
    fields, kind = message.DESCRIPTOR.fields, _kind(message.DESCRIPTOR)
    if kind == plan.RECORD:
        return {each.name: _read_field(message, each) for each in fields}
    if kind == plan.UNION:
        return next((found for each in fields if (found := _read_field(message, each)) is not None), None)
    first, *_, last = (getattr(message, each.name) for each in fields)
    return first * SECOND + last // 1000 if kind == plan.TIME_PARTS else as_number(first, last)


def _read_field(message: Any, field: Any) -> object:
    """One that knows whether it is set is null if it is not, unless the schema declares a default."""
    has_default = field.has_default_value and not field.containing_oneof
    if field.has_presence and not has_default and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)
    if _is_map(field):
        inside = field.message_type.fields_by_number[2]
        return {
            str(key).lower() if isinstance(key, bool) else str(key): _convert(inside, value[key])
            for key in value
        }
    return [_convert(field, each) for each in value] if field.is_repeated else _convert(field, value)


def _convert(field: Any, value: Any) -> object:
    if field.message_type:
        return as_object(value)
    if enum := field.enum_type:
        return None if enum.full_name == _NULL else _symbol(enum, value)
    return as_base64(value) if isinstance(value, bytes) else value


def _symbol(enum: Any, number: int) -> object:
    return enum.values_by_number[number].name if number in enum.values_by_number else number


def data_type(root: Any) -> DataType:
    known: dict[tuple[Any, int], DataType] = {}
    queue: list[tuple[Any, DataType]] = []

    def of_message(descriptor: Any, encoding: int) -> DataType:
        if (key := (descriptor.full_name, encoding)) not in known:
            known[key] = DataType(_kind(descriptor), encoding, empty=as_object(GetMessageClass(descriptor)()))
            queue.append((descriptor, known[key]))
        return known[key]

    def of_value(field: Any) -> DataType:
        if field.message_type:
            return of_message(field.message_type, START_GROUP if field.type == Field.TYPE_GROUP else LEN)
        if not (enum := field.enum_type):
            return DataType(*_SCALARS[field.type])
        if (key := (enum.full_name, VARINT)) not in known:
            kind = plan.CLOSED_ENUM if enum.is_closed else plan.ENUM
            numbers = sorted({each.number for each in enum.values})
            symbols = [PlanMember(str(_symbol(enum, number)), None, number) for number in numbers]
            known[key] = DataType(plan.NOTHING if enum.full_name == _NULL else kind, VARINT, members=symbols)
        return known[key]

    def of_field(field: Any) -> DataType:
        if not _is_map(field):
            inside = of_value(field)
            return DataType(plan.ARRAY, members=[PlanMember(None, inside)]) if field.is_repeated else inside
        key, value = (field.message_type.fields_by_number[number] for number in (1, 2))
        members = [PlanMember("key", of_value(key), 1), PlanMember(None, of_value(value), 2)]
        empty = _convert(value, getattr(GetMessageClass(field.message_type)(), value.name))
        entry = DataType(plan.UNION, LEN, members=members, empty=empty)
        return DataType(plan.MAP, members=[PlanMember(None, entry)])

    result = of_message(root, LEN)
    for descriptor, holder in queue:  # which grows meanwhile
        firsts: dict[str, int] = {}
        for place, field in enumerate(sorted(descriptor.fields, key=lambda each: each.number)):
            oneof = firsts.setdefault(field.containing_oneof.name, place) if field.containing_oneof else -1
            name = None if holder.kind == plan.UNION else field.name
            holder.members.append(PlanMember(name, of_field(field), field.number, oneof))
    return result
