"""What is worked out from a unit's id. docs/serving.md states it, for ports to other languages."""

import struct
from hashlib import blake2b, sha256

DIGEST_DIGITS = 32

_TWO_WORDS = struct.Struct("<QQ")
_TO_FRACTION = 2.0**-53


def unit_digest(unit: str) -> str:
    """What stands for the unit wherever its id is not needed."""
    return sha256(unit.encode(errors="replace")).hexdigest()[:DIGEST_DIGITS]


def unit_hash(experiment: str, unit: str, former_arm: str | None = None) -> bytes:
    """The units of one arm have like hashes, so one that leaves its arm needs another for a fair draw."""
    text = f"{experiment}\0{unit}" if former_arm is None else f"{experiment}\0{unit}\0{former_arm}"
    return blake2b(text.encode(errors="replace"), digest_size=16).digest()


def uniform_draws(randomness: bytes) -> tuple[float, float]:
    """Two in [0, 1), from 16 bytes."""
    one, other = _TWO_WORDS.unpack(randomness)
    return (one >> 11) * _TO_FRACTION, (other >> 11) * _TO_FRACTION
