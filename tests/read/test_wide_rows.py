"""A file's size says little of how large its rows are, so batches go by the rows as they are decoded."""

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.format import parquet
from tests.support.foreign import foreign_table
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state


def test_another_engines_row_group_of_repeated_texts_comes_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 2**20)
    schema = pa.schema({"id": pa.int64(), "seq": pa.int64(), "note": pa.string()})
    stored = [(str(id), "", {"id": id, "seq": 1, "note": "x" * 2000}) for id in range(8000)]
    sizes = [rows.num_rows for rows in lw.Table.open(foreign_table(tmp_path, schema, stored)).scan().to_reader()]
    assert sum(sizes) == 8000
    assert max(sizes[1:]) < 600


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_one_groups_changes_may_outgrow_the_budget(tmp_path, type):
    table = create_orders(tmp_path, type, memory_budget=2**18)
    table.upsert(batch(*(order(f"k{n:03}", 2, "a" * 2000) for n in range(200))))
    commit = table.upsert(
        batch(*(order(f"k{n:03}", 1 if n < 10 else 3, "b" * 2000, deleted=n >= 190) for n in range(200)))
    )

    expected = [(f"k{n:03}", 2 if n < 10 else 3) for n in range(190)]
    assert (state(table), commit.summary.rows_deleted) == (expected, 10)
    table.maintenance.compact_logs()
    table.maintenance.compact()
    assert state(table, view="read_optimized") == expected
