"""MurmurHash3 (x64, 128 bits; Austin Appleby, 2011). Its values are stored, so they must never change."""

from bandit_worker.columns.kernel import Bytes, as_bytes, inlined, kernel
from bandit_worker.columns.memory import load_word

# Kernels use signed integers throughout, because numba turns a mix of signed and unsigned into floats.
_C1 = 0x87C37B91114253D5 - (1 << 64)
_C2 = 0x4CF5AD432745937F
_F1 = 0xFF51AFD7ED558CCD - (1 << 64)
_F2 = 0xC4CEB9FE1A85EC53 - (1 << 64)


@inlined
def _shift_right(word: int, bits: int) -> int:
    return (word >> bits) & ((1 << (64 - bits)) - 1)


@inlined
def _rotate(word: int, bits: int) -> int:
    return (word << bits) | _shift_right(word, 64 - bits)


@inlined
def scramble(word: int) -> int:
    """A one-to-one mix of 64 bits."""
    word = (word ^ _shift_right(word, 33)) * _F1
    word = (word ^ _shift_right(word, 33)) * _F2
    return word ^ _shift_right(word, 33)


@inlined
def _short_word(data: Bytes, at: int, size: int) -> int:
    if size >= 8:
        return load_word(data, at)
    if size > 0 and at + 8 <= len(data):
        return load_word(data, at) & ((1 << (8 * size)) - 1)
    word = 0
    for index in range(size):
        word |= data[at + index] << (8 * index)
    return word


@kernel
def hash_bytes(data: Bytes, start: int, size: int, seed: int) -> tuple[int, int]:
    low = high = seed
    tail = start + (size & ~15)
    for at in range(start, tail, 16):
        low ^= _rotate(load_word(data, at) * _C1, 31) * _C2
        low = (_rotate(low, 27) + high) * 5 + 0x52DCE729
        high ^= _rotate(load_word(data, at + 8) * _C2, 33) * _C1
        high = (_rotate(high, 31) + low) * 5 + 0x38495AB5
    low ^= (_rotate(_short_word(data, tail, size & 15) * _C1, 31) * _C2) ^ size
    high ^= (_rotate(_short_word(data, tail + 8, (size & 15) - 8) * _C2, 33) * _C1) ^ size
    low += high
    high = scramble(high + low)
    low = scramble(low) + high
    return low, high + low


def hash_text(text: str) -> int:
    data = as_bytes(text.encode())
    return hash_bytes(data, 0, len(data), 0)[0]
