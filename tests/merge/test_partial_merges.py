"""The column-wise merge gives what merging two versions at a time gives."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakewright.format.merge_settings import MergeSettings
from lakewright.merge.precedence import precedence_of
from lakewright.merge.read_merger import ReadMerger
from lakewright.schema.meta import DELETED

SCHEMA = pa.schema({"key": pa.int64(), "ts": pa.int64(), "a": pa.int64(), "b": pa.int64(), DELETED: pa.bool_()})
VALUE = st.none() | st.integers(0, 99)
VERSION = st.tuples(st.integers(0, 1), st.integers(0, 3), VALUE, VALUE, st.sampled_from([False, False, False, True]))


def merge_two(old, new, by_event_time):
    high, low = (old, new) if by_event_time and old["ts"] > new["ts"] else (new, old)
    if high[DELETED] or low[DELETED]:
        return high
    return {name: low[name] if value is None else value for name, value in high.items()}


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(VERSION, min_size=1, max_size=10), st.booleans())
def test_a_winner_fills_its_nulls_as_a_pairwise_merge_would(versions, by_event_time):
    rows = [dict(zip(SCHEMA.names, version, strict=True)) for version in versions]
    expected = {}
    for row in rows:
        expected[row["key"]] = merge_two(expected.get(row["key"], row), row, by_event_time)

    ordering = ("ts",) if by_event_time else ()
    keys = np.array([list(expected).index(row["key"]) for row in rows])
    merged = ReadMerger(precedence_of(ordering), MergeSettings(ordering, ordering, fills="nulls")).merge(
        pa.Table.from_pylist(rows, SCHEMA), keys, len(expected)
    )
    assert merged.to_pylist() == list(expected.values())
