"""The encoding of every internal message: a version byte, then MessagePack with packed arrays."""

from functools import cache
from math import prod
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from bandit_worker.columns.packing import pack, unpack
from bandit_worker.errors import StateError

_Message = TypeVar("_Message")


@cache
def _describe(dtype: np.dtype[Any]) -> str:
    return ",".join(f"{name}:{dtype[name].kind}" for name in dtype.names) if dtype.names else dtype.kind


@cache
def _dtype(description: str) -> np.dtype[Any]:
    if ":" not in description:
        return np.dtype(f"<{description}8")
    fields = (field.split(":") for field in description.split(","))
    return np.dtype([(name, f"<{kind}8") for name, kind in fields])


def _encode_array(array: np.ndarray[Any, Any]) -> object:
    matrix = np.ascontiguousarray(array).view(np.int64).reshape(array.size, array.itemsize // 8)
    return _describe(array.dtype), array.shape, pack(matrix)


def _decode_array(_type: type, encoded: Any) -> object:
    description, shape, data = encoded
    dtype = _dtype(description)
    return unpack(data, prod(shape), dtype.itemsize // 8).view(dtype).reshape(shape)


class Format(Generic[_Message]):
    """One stored format. Arrays in it have 8-byte fields, and are stored with the fields' names."""

    def __init__(self, name: str, version: int, message_type: Any) -> None:
        self._name, self._version = name, version
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=_decode_array)

    def encode(self, message: _Message) -> bytes:
        return bytes([self._version]) + self._encoder.encode(message)

    def decode(self, data: bytes) -> _Message:
        if data[:1] != bytes([self._version]):
            raise StateError(
                f"A {self._name} message is not in format {self._version}. If a newer release wrote it, "
                "upgrade this worker. If another program did, rebuild under a new kafka.group."
            )
        try:
            message: _Message = self._decoder.decode(memoryview(data)[1:])
        except (msgspec.DecodeError, ValueError) as error:
            raise StateError(
                f"A {self._name} message is damaged ({error}). Rebuild under a new kafka.group."
            ) from None
        return message
