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


def test_keys_with_one_hash_are_still_told_apart(monkeypatch):
    monkeypatch.setattr(hashing, "hash_text", lambda column: np.zeros(len(column), np.uint64))
    assert_finds(["a"], ["b", "a"])
    assert_finds(["a", "b"], ["b", "c", "a"])
