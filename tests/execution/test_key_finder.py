import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lakewright.execution import hashing

TEXTS = st.lists(st.text("ab\0", max_size=20))


def assert_finds(keys, column):
    rows, positions = hashing.KeyFinder(pa.array(keys, pa.string())).find(pa.array(["cut off", *column])[1:])
    assert list(zip(rows, positions, strict=True)) == [
        (n, keys.index(text)) for n, text in enumerate(column) if text in keys
    ]


@given(TEXTS.map(set).map(sorted), TEXTS)
def test_it_finds_exactly_the_keys(keys, others):
    assert_finds(keys, others + keys[::2])


@given(st.integers(0, 26), st.lists(st.binary(min_size=26, max_size=26), min_size=1, max_size=5))
def test_a_hash_does_not_depend_on_the_other_values(length, values):
    even = [value[:length] for value in values]
    beside_another = hashing.hash_text(pa.array([*even, b"x" * 40]))[:-1]
    assert hashing.hash_text(pa.array(even)).tolist() == beside_another.tolist()


def test_the_hash_is_the_one_that_key_files_store():
    assert hashing.hash_text(pa.array(["7", "ord-0000000000042"])).tolist() == [
        6896045816581670248,
        15331130569035486809,
    ]


def test_many_keys_are_found_among_many_others():
    numbers = np.random.default_rng(1).permutation(100_000)
    rows, positions = hashing.KeyFinder(pa.array(numbers[::3]).cast(pa.string())).find(
        pa.array(numbers).cast(pa.string())
    )
    assert (rows.tolist(), positions.tolist()) == (list(range(0, 100_000, 3)), list(range(33_334)))


def test_keys_with_one_hash_are_still_told_apart(monkeypatch):
    monkeypatch.setattr(hashing, "hash_text", lambda column: np.zeros(len(column), np.uint64))
    assert_finds(["a"], ["b", "a"])
    assert_finds(["a", "b"], ["b", "c", "a"])
