from itertools import product

import mmh3
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bandit_worker.columns.grouping import GREATEST, LEAST, SUM, SUM_FLOATS, Splitter, combine
from bandit_worker.columns.hashing import hash_bytes
from bandit_worker.columns.kernel import as_bytes, table_type
from bandit_worker.columns.memory import copy_bytes, is_ascii, same_bytes
from bandit_worker.columns.numbering import Numbering
from bandit_worker.columns.packing import pack, unpack
from bandit_worker.columns.slices import runs


@given(st.binary(max_size=80), st.binary(max_size=9), st.integers(0, 2**32 - 1))
def test_the_hash_is_murmur3(data, after, seed):
    assert hash_bytes(as_bytes(b"x" + data + after), 1, len(data), seed) == mmh3.hash64(data, seed)


@given(arrays(np.int64, st.tuples(st.integers(0, 20), st.integers(1, 5))))
def test_packing_loses_nothing(matrix):
    assert np.array_equal(unpack(pack(matrix), *matrix.shape), matrix)


def test_a_constant_column_takes_no_space():
    assert len(pack(np.full((10_000, 3), 2**40))) == len(pack(np.full((1, 3), 2**40)))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-9, 9))))
def test_combine_and_split_agree_with_plain_python(rows):
    table = np.array(
        [(key, *[value] * 4) for key, value in rows],
        table_type("key", "sum", "least", "most", floats=("float",)),
    )
    splitter = Splitter(table.dtype, "key", 3)
    for piece in (table[:2], table[:0], table[2:]):
        splitter.add(piece)
    assert [part.tolist() for part in splitter.parts()] == [
        [row for row in table.tolist() if row[0] % 3 == n] for n in range(3)
    ]
    groups = {key: [value for other, value in rows if other == key] for key, _ in rows}
    expected = [(key, sum(values), min(values), max(values), sum(values)) for key, values in groups.items()]
    assert combine(table, np.array([SUM, LEAST, GREATEST, SUM_FLOATS])).tolist() == expected


def test_keys_are_numbered_in_order_of_first_appearance():
    rng, numbering, expected = np.random.default_rng(0), Numbering(), {}
    for size in (0, 3, 5000, 70, 20_000):
        keys = rng.integers(-size, size + 1, size) << 40
        assert numbering.number(keys).tolist() == [
            expected.setdefault(k, len(expected)) for k in keys.tolist()
        ]
    assert numbering.keys.tolist() == list(expected)


def test_runs_fill_up_to_either_limit_and_an_oversized_item_stands_alone():
    sizes = np.array([4, 6, 1, 25, 1, 1, 1, 1])
    found = [sizes[run].tolist() for run in runs(sizes, most_bytes=10, most_items=3)]
    assert found == [[4, 6], [1], [25], [1, 1, 1], [1]]


def test_texts_of_every_short_length_are_copied_and_checked_within_their_bounds():
    for start, size in product(range(10), range(45)):
        source = np.full(start + size + 3, 0xFF, np.uint8)
        source[start : start + size] = np.arange(size) + 1
        target = np.zeros(size + 4, np.uint8)
        copy_bytes(target, 2, source, start, size)
        assert target.tolist() == [0, 0, *range(1, size + 1), 0, 0]
        assert is_ascii(source, start, start + size)
        for at in range(start, start + size):
            source[at] ^= 0x80
            assert not is_ascii(source, start, start + size)
            source[at] ^= 0x80


def test_bytes_are_compared_alike_at_every_size_and_distance_from_the_end():
    text = bytes(range(1, 30))
    for size, spare in product(range(20), range(10)):
        one = as_bytes(b"x" + text[:size] + b"y" * spare)
        for changed in range(size + 1):  # the last is past the end, so it does not count
            other = bytearray(text[: size + 1])
            other[changed] ^= 0x80
            for tail in (0, 9):
                assert same_bytes(one, 1, as_bytes(bytes(other + b"z" * tail)), 0, size) == (changed == size)
