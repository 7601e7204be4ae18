"""Unaligned loads, stores and copies for kernels, which numba lacks. They assume a little-endian machine.

Each also touches its last byte by indexing. That is optimised away, except under NUMBA_BOUNDSCHECK=1,
where it lets the fuzz tests see an access out of bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bandit_worker.columns.kernel import Bytes, Table, inlined

_WORD = ir.IntType(64)
_HIGH_BITS = ~0x7F7F7F7F7F7F7F7F


def _address(context: Any, builder: Any, signature: Any, arguments: Any, at: int) -> Any:
    array = context.make_array(signature.args[at])(context, builder, arguments[at])
    return builder.gep(array.data, [arguments[at + 1]])


def _load(_typing: Any, data: Any, _index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, 0)
        return builder.load(builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.int64(data, types.int64), build


def _store(_typing: Any, data: Any, _index: Any, _word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, 0)
        builder.store(arguments[2], builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.void(data, types.int64, types.int64), build


def _copy(_typing: Any, target: Any, _to: Any, source: Any, _start: Any, _size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (_address(context, builder, signature, arguments, at) for at in (0, 2))
        cgutils.raw_memcpy(builder, to, start, arguments[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), build


def _prefetch(_typing: Any, array: Any, _index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments, 0), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return types.void(array, types.int64), build


_load_word, _store_word, _copy_bytes, _prefetch_item = map(intrinsic, (_load, _store, _copy, _prefetch))


@inlined
def load_word(data: Bytes, at: int) -> int:
    data[at + 7]
    word: int = _load_word(data, at)
    return word


@inlined
def store_word(data: Bytes, at: int, word: int) -> None:
    data[at + 7]
    _store_word(data, at, word)


@inlined
def copy_bytes(target: Bytes, to: int, source: Bytes, start: int, size: int) -> None:
    if 8 <= size <= 40:  # as most ids and names are, for which a call would cost more than the copy
        for at in (0, min(8, size - 8), min(16, size - 8), min(24, size - 8), size - 8):
            store_word(target, to + at, load_word(source, start + at))
    elif size > 0:
        target[to + size - 1], source[start + size - 1]
        _copy_bytes(target, to, source, start, size)


@inlined
def prefetch(array: Table, index: int) -> None:
    _prefetch_item(array, index)


@inlined
def load_big_endian(data: Bytes, at: int, size: int) -> int:
    """Unsigned, unless `size` is 8."""
    value = 0
    for index in range(at, at + size):
        value = (value << 8) | data[index]
    return value


@inlined
def sign_extend(value: int, size: int) -> int:
    unused_bits = 64 - 8 * size
    return (value << unused_bits) >> unused_bits


@inlined
def is_ascii(data: Bytes, start: int, end: int) -> bool:
    bits = 0
    if 0 < end - start < 8 <= end:  # one load, of which the bytes before the start are shifted out
        bits = load_word(data, end - 8) & -1 << 8 * (8 - end + start)
    elif end - start >= 8:
        bits = load_word(data, end - 8)
        for at in range(start, end - 8, 8):
            bits |= load_word(data, at)
    else:
        for at in range(start, end):
            bits |= data[at]
    return not bits & _HIGH_BITS


@inlined
def same_bytes(data: Bytes, start: int, other: Bytes, other_start: int, size: int) -> bool:
    at = 0
    while at + 8 <= size and load_word(data, start + at) == load_word(other, other_start + at):
        at += 8
    if at + 8 > size and start + at + 8 <= len(data) and other_start + at + 8 <= len(other):
        difference = load_word(data, start + at) ^ load_word(other, other_start + at)
        return not difference & (1 << 8 * (size - at)) - 1
    while at < size and data[start + at] == other[other_start + at]:
        at += 1
    return at == size
