"""Arrays as few bytes: each field is stored as its distance from the field's least value.

A constant field takes no space, so a format can carry fields that most users never fill.
"""

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, as_bytes, kernel
from bandit_worker.columns.memory import load_word, store_word

_PADDING = 8  # values are moved as whole words


def pack(matrix: Ints) -> bytes:
    """Each column's base (8 bytes) and width (8 bytes), then the rows."""
    columns = matrix.shape[1]
    frame = np.zeros((2, columns), np.int64)
    _measure(matrix, frame)
    packed = np.zeros(len(matrix) * int(frame[1].sum()) + _PADDING, np.uint8)
    _pack(matrix, frame, packed)
    return frame.tobytes() + packed.data


def unpack(data: bytes, rows: int, columns: int) -> Ints:
    frame = np.frombuffer(data, np.int64, 2 * columns).reshape(2, columns)
    widths, packed = frame[1].tolist(), as_bytes(data)[frame.nbytes :]
    if min(widths) < 0 or max(widths) > 8 or rows * sum(widths) + _PADDING != len(packed):
        raise ValueError("a table's size does not match its header")
    matrix = np.empty((rows, columns), np.int64)
    _unpack(packed, frame, matrix)
    return matrix


@kernel
def _measure(matrix: Ints, frame: Ints) -> None:
    if not len(matrix):
        return
    for column in range(matrix.shape[1]):
        frame[0, column] = frame[1, column] = matrix[0, column]
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            frame[0, column] = min(frame[0, column], matrix[row, column])
            frame[1, column] = max(frame[1, column], matrix[row, column])
    for column in range(matrix.shape[1]):
        span, width = frame[1, column] - frame[0, column], 0
        while width < 8 and span >> (8 * width):
            width += 1
        frame[1, column] = width


@kernel
def _pack(matrix: Ints, frame: Ints, packed: Bytes) -> None:
    at = 0
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            store_word(packed, at, matrix[row, column] - frame[0, column])
            at += frame[1, column]


@kernel
def _unpack(packed: Bytes, frame: Ints, matrix: Ints) -> None:
    at = 0
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            width = frame[1, column]
            mask = -1 if width == 8 else (1 << (8 * width)) - 1
            matrix[row, column] = frame[0, column] + (load_word(packed, at) & mask)
            at += width
