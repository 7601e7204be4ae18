"""The encoding of every internal message: a version byte, then MessagePack with packed arrays."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Table
from bandit_worker.columns.packing import pack, unpack
from bandit_worker.core.errors import StateError

_Message = TypeVar("_Message")
# From the names in earlier versions' tables to today's. A struct's field keeps its stored name by `name=`.
_RENAMED_COLUMNS = {
    "mark": "next_offset",
    "progress": "watermark",
    "newest": "max_event_time",
    "heard": "last_click_time",
    "caught_up": "is_complete",
    "frontier": "max_event_time",
    "source": "input_id",
    "holdout": "flags",
}


@cache
def _describe(dtype: np.dtype[Any]) -> str:
    return ",".join(f"{name}:{dtype[name].kind}" for name in dtype.names) if dtype.names else dtype.kind


@cache
def _dtype(description: str) -> np.dtype[Any]:
    if ":" not in description:
        return np.dtype(f"<{description}8")
    fields = (field.split(":") for field in description.split(","))
    return np.dtype([(_RENAMED_COLUMNS.get(name, name), f"<{kind}8") for name, kind in fields])


def _encode_array(array: np.ndarray[Any, Any]) -> object:
    matrix = np.ascontiguousarray(array).view(np.int64).reshape(array.size, array.itemsize // 8)
    return _describe(array.dtype), array.shape, pack(matrix)


def _decode_array(_type: type, encoded: Any) -> object:
    description, shape, data = encoded
    dtype = _dtype(description)
    return unpack(data, prod(shape), dtype.itemsize // 8).view(dtype).reshape(shape)


def with_columns(table: Table, dtype: np.dtype[Any], **new: object) -> Table:
    """An earlier version's table as `dtype`. Columns that it lacks are 0, unless given."""
    upgraded = np.zeros(len(table), dtype)
    for name, values in ({name: table[name] for name in table.dtype.names or ()} | new).items():
        upgraded[name] = values
    return upgraded


class Format(Generic[_Message]):
    """One stored format. Arrays in it have 8-byte fields, and are stored with the fields' names.

    Each of the `migrations` changes a decoded message from one version to the next, in place, starting
    from version 1. So that an old message decodes at all, a field that is added needs a default.
    """

    def __init__(self, name: str, message_type: Any, *migrations: Callable[[_Message], None]) -> None:
        self._name, self._migrations, self._version = name, migrations, 1 + len(migrations)
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=_decode_array)

    def encode(self, message: _Message) -> bytes:
        return bytes([self._version]) + self._encoder.encode(message)

    def decode(self, data: bytes) -> _Message:
        """As the current version, whichever it was written in."""
        if not data or not 1 <= data[0] <= self._version:
            raise StateError(
                f"A {self._name} message is not in format {self._version} or an earlier one. If a newer "
                "release wrote it, upgrade this worker. If another program did, rebuild under a new "
                "kafka.group."
            )
        try:
            message: _Message = self._decoder.decode(memoryview(data)[1:])
            for migrate in self._migrations[data[0] - 1 :]:
                migrate(message)
        except (msgspec.DecodeError, ValueError) as error:
            raise StateError(
                f"A {self._name} message is damaged ({error}). Rebuild under a new kafka.group."
            ) from None
        return message
