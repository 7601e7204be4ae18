"""Arrays as few bytes: each field is stored as its distance from the field's least value.

A constant field takes no space, so a format can carry fields that most users never fill.
"""

import numpy as np

from bandit_worker.columns.kernel import BLOCK_ROWS, Bytes, Ints, as_bytes, kernel
from bandit_worker.columns.memory import load_word, store_word

_ROWS_AS_ONE = 16
_PADDING = 8  # values are moved as whole words


def pack(matrix: Ints) -> memoryview:
    """Each column's base (8 bytes) and width (8 bytes), then the rows."""
    if not len(matrix):  # as most of a message's tables are
        return memoryview(bytes(16 * matrix.shape[1] + _PADDING))
    frame = np.zeros((2, matrix.shape[1]), np.int64)
    extremes = np.empty((2, _ROWS_AS_ONE * matrix.shape[1]), np.int64)
    row_bytes = _measure(matrix.ravel(), extremes[0], extremes[1], frame)
    packed = np.empty(frame.nbytes + len(matrix) * row_bytes + _PADDING, np.uint8)
    _pack(matrix, frame, np.empty(matrix.shape[1], np.int64), packed)
    return packed.data


def unpack(data: bytes, rows: int, columns: int) -> Ints:
    frame = np.frombuffer(data, np.int64, 2 * columns).reshape(2, columns)
    widths, packed = frame[1].tolist(), as_bytes(data)[frame.nbytes :]
    if min(widths) < 0 or max(widths) > 8 or rows * sum(widths) + _PADDING != len(packed):
        raise ValueError("a table's size does not match its header")
    matrix = np.empty((rows, columns), np.int64)
    if rows:
        _unpack(packed, frame, matrix)
    return matrix


@kernel
def _measure(values: Ints, least: Ints, most: Ints, frame: Ints) -> int:
    """Returns the size of a packed row. It takes several rows as one, which vector instructions can fill."""
    columns = frame.shape[1]
    for at in range(len(least)):
        least[at] = most[at] = values[at % columns]
    for start in range(0, len(values), len(least)):
        some = values[start : start + len(least)]
        for at in range(len(some)):
            least[at], most[at] = min(least[at], some[at]), max(most[at], some[at])
    row_bytes = 0
    for column in range(columns):
        for at in range(column, len(least), columns):
            least[column], most[column] = min(least[column], least[at]), max(most[column], most[at])
        frame[0, column], span, width = least[column], most[column] - least[column], 0
        while width < 8 and span >> (8 * width):
            width += 1
        frame[1, column] = width
        row_bytes += width
    return row_bytes


@kernel
def _pack(matrix: Ints, frame: Ints, varying: Ints, packed: Bytes) -> None:
    columns, count = matrix.shape[1], 0
    for column in range(columns):
        store_word(packed, 8 * column, frame[0, column])
        store_word(packed, 8 * (columns + column), frame[1, column])
        varying[count] = column
        count += frame[1, column] > 0
    at = 16 * columns
    for row in range(len(matrix)):
        for index in range(count):
            which = np.uint64(varying[index])  # spares the check for a negative index
            store_word(packed, at, matrix[row, which] - frame[0, which])
            at += frame[1, which]
    store_word(packed, at, 0)


@kernel
def _unpack(packed: Bytes, frame: Ints, matrix: Ints) -> None:
    row_bytes = (len(packed) - _PADDING) // max(len(matrix), 1)
    for start in range(0, len(matrix), BLOCK_ROWS):
        block, at = matrix[start : start + BLOCK_ROWS], start * row_bytes
        for column in range(matrix.shape[1]):
            base, width = frame[0, column], frame[1, column]
            mask = -1 if width == 8 else (1 << (8 * width)) - 1
            for row in range(len(block)):
                block[row, column] = base + (load_word(packed, at + row * row_bytes) & mask)
            at += width
