"""A set of eligible arms in bounded space, as `COUNT.DIGEST.KEYS`. docs/serving.md states it, for ports."""

import zlib
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bandit_worker.core.feature_values import arm_keys
from bandit_worker.decision.units import uniform_draws

WINDOW = 240
"""The most keys in a sketch."""

Keys = NDArray[np.uint32]
_KEY = np.dtype("<u4")
_MOST_CACHED = 16


class Sketch(NamedTuple):
    size: int
    """The number of arms."""
    digest: str
    keys: Keys
    """Of all the arms, or of a window of them."""


def write_sketches(arms: Sequence[str], shown: Sequence[str], entropy: Callable[[int], bytes]) -> list[str]:
    """One for each shown arm.

    A window holds that arm at a uniformly random place, so the chance of each window is known, and
    importance weights can allow for it.
    """
    if len(arms) <= WINDOW:
        head, keys = _summary(arms)
        return [head + _base64(keys)] * len(shown)
    head, keys = _remembered_summary(tuple(arms))
    places = keys.searchsorted(np.array(arm_keys(shown), _KEY)).tolist()
    starts = [place - int(uniform_draws(entropy(16))[0] * WINDOW) for place in places]
    return [head + _base64(keys.take(np.arange(start, start + WINDOW), mode="wrap")) for start in starts]


def read_sketch(text: str) -> Sketch:
    """Raises `ValueError` if it is none."""
    size, digest, keys = text.split(".")
    sketch = Sketch(int(size), digest, np.frombuffer(a2b_base64(keys, strict_mode=True), _KEY))
    if not 0 < len(sketch.keys) <= sketch.size:
        raise ValueError(f"{len(sketch.keys)} keys cannot be of {sketch.size} arms")
    return sketch


def _summary(arms: Sequence[str]) -> tuple[str, Keys]:
    keys = np.fromiter(arm_keys(arms), _KEY, len(arms))
    keys.sort()
    return f"{len(keys)}.{zlib.crc32(keys.data):08x}.", keys


_remembered_summary = lru_cache(_MOST_CACHED)(_summary)


def _base64(keys: Keys) -> str:
    return b2a_base64(keys.data, newline=False).decode()
