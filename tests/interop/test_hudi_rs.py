"""The `hudi` package, which shares no code with Hudi on Spark or with us, reads our tables."""

import pyarrow as pa
import pytest
from hudi import HudiReadOptions, HudiTable

import lakewright as lw
from tests.interop.life import COLUMNS, FINAL_ROWS, VERSIONS, life, widening
from tests.support.tables import TABLE_TYPES, create_orders, state, typed_rows

pytestmark = pytest.mark.parametrize("version", VERSIONS)


def read(table, columns, view="snapshot"):
    options = {"hoodie.read.use.read_optimized.mode": str(view == "read_optimized").lower()}
    batches = HudiTable(table.location).read(HudiReadOptions().with_hudi_options(options))
    return sorted((tuple(row[name] for name in columns) for each in batches for row in each.to_pylist()), key=repr)


@pytest.mark.slow
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_it_agrees_after_every_write_and_service(tmp_path, version, type):
    table = create_orders(tmp_path, type, version=version)
    for step in life(table):
        assert read(table, COLUMNS, "read_optimized") == state(table, COLUMNS, view="read_optimized"), step
        if (version, type, step) == (6, "merge_on_read", "upsert during a compaction"):
            # Version 6 names such logs after the pending compaction, and hudi-rs passes over them.
            assert ("a", 7) in read(table, ["id", "seq"])
        else:
            assert read(table, COLUMNS) == state(table, COLUMNS), step
    assert read(table, COLUMNS) == FINAL_ROWS


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_it_reads_a_widened_column_from_old_and_new_files(tmp_path, version, type):
    for table in widening(tmp_path / "stock", type=type, version=version):
        assert read(table, ["id", "qty"]) == [("p", 5_000_000_000), ("q", 2)]
        assert {each.schema.field("qty").type for each in HudiTable(table.location).read()} == {pa.int64()}


def test_it_reads_every_type_but_a_time_with_no_zone(tmp_path, version):
    first, second = (typed_rows([0, 1, 2], seq, shift=seq).drop_columns("wall_clock") for seq in (1, 2))
    table = lw.Table.create(
        tmp_path / "types", first.schema, key="id", ordering="seq", type="merge_on_read", version=version
    )
    table.upsert(first)
    table.upsert(second.slice(1))
    assert repr(read(table, first.column_names)) == repr(state(table, first.column_names))
