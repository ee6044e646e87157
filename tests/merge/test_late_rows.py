"""Under `partial`, a late row fills nulls and counts, wherever batches are cut."""

import random
from itertools import pairwise

import pyarrow as pa
import pytest

import lakewright as lw

SCHEMA = pa.schema({"id": pa.int64(), "seq": pa.int64(), "name": pa.string(), "n": pa.int64(), "gone": pa.bool_()})


def rows(*versions):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, (1, *each), strict=False)) for each in versions], SCHEMA)


def create(path, schema=SCHEMA, strategies=None, **settings):
    settings |= {"merge": "partial", "strategies": strategies or {"n": "increment"}, "delete_marker": "gone"}
    return lw.Table.create(path, schema, key="id", ordering="seq", **settings)


def read(table):
    return [(row["seq"], row["name"], row["n"]) for row in table.scan().to_arrow().to_pylist()]


@pytest.mark.parametrize("type", ["copy_on_write", "merge_on_read"])
@pytest.mark.parametrize("batches", [[[(2, None, 1), (1, "Ada", 10)]], [[(2, None, 1)], [(1, "Ada", 10)]]])
def test_a_late_row_fills_nulls_and_counts(tmp_path, type, batches):
    table = create(tmp_path, type=type)
    for batch in batches:
        table.upsert(rows(*batch))
    assert read(table) == [(2, "Ada", 11)]


def test_a_late_row_that_adds_nothing_is_no_change(tmp_path):
    table = create(tmp_path)
    first = table.upsert(rows((2, "Ada", 1)))
    assert table.upsert(rows((1, "Bea", None))).summary.rows_ignored == 1
    assert table.changes(since=first.completed).count() == 0


def test_a_delete_and_a_new_row_in_one_batch_keep_older_rows_out(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((1, "Ada", 1), (5, None, None, True), (6, None, 2)))
    table.upsert(rows((4, "Ada", 100)))
    assert read(table) == [(6, None, 2)]


def test_a_row_that_an_overwrite_stored_below_its_tombstone_can_be_updated(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((5, None, None, True)))
    table.insert_overwrite(rows((1, "Ada", 1)))
    table.upsert(rows((2, None, 2)))
    assert read(table) == [(2, "Ada", 3)]


def test_sums_extremes_and_filled_nulls_depend_neither_on_order_nor_on_cuts(tmp_path):
    rng, keys = random.Random(0), range(200)
    schema = pa.schema([*SCHEMA, ("low", pa.int64()), ("high", pa.int64())])
    strategies = {"n": "increment", "low": "min", "high": "max"}
    orders = [rng.sample(range(4), 4) for _ in keys]

    def version(key, seq):
        return {"id": key, "seq": seq, "name": "Ada" if seq == key % 4 else None, "n": seq, "low": seq, "high": -seq}

    for number, cuts in enumerate([[0, 4], [0, 1, 4], range(5)]):
        table = create(tmp_path / str(number), schema, strategies, type="merge_on_read")
        for start, end in pairwise(cuts):
            batch = [version(key, seq) for key in keys for seq in orders[key][start:end]]
            table.upsert(pa.Table.from_pylist(batch, schema))
        merged = {"seq": 3, "name": "Ada", "n": 6, "gone": None, "low": 0, "high": 0}
        assert table.scan().to_arrow().sort_by("id").to_pylist() == [{"id": key, **merged} for key in keys]
