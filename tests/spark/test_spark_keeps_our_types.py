"""Every type that we store in versions 6 and 8 survives Spark's reads, upserts and compactions, on their releases."""

from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.spark.judge import RELEASES, Judge
from tests.spark.sample import full
from tests.support.tables import STORED_TYPES, TABLE_TYPES, canonical, typed_rows

pytestmark = [pytest.mark.spark, full]

# Spark 3 needs the first three for any date before 1582, and Hudi the last for any null in a list.
SETTINGS = {
    "spark.sql.avro.datetimeRebaseModeInRead": "CORRECTED",
    "spark.sql.avro.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
    "spark.hadoop.parquet.avro.write-old-list-structure": "false",
}
NO_COMPACTION = {"hoodie.compact.inline": "false"}
COMPACT = {"hoodie.compact.inline": "true", "hoodie.compact.inline.max.delta.commits": "1"}
STORED = STORED_TYPES.remove(STORED_TYPES.get_field_index("wall_clock"))


@pytest.fixture(scope="module", params=["0.15.0", "1.0.2"])
def old_spark(request, tmp_path_factory):
    """Not the shared one, as Hadoop's setting counts only from the start."""
    with Judge(tmp_path_factory.mktemp("old_spark"), request.param, SETTINGS) as judge:
        yield judge


class Turns:
    """A table that both engines write, beside each key's last row."""

    def __init__(self, spark, folder, type, schema):
        settings = {"version": RELEASES[spark.release].table_version, "outside_writers": "take_turns"}
        self.table = lw.Table.create(folder, schema, key="id", ordering="seq", type=type, **settings)
        self.spark, self._last = spark, {}

    def we_write(self, rows):
        self.table.upsert(rows)
        self._note(rows)

    def spark_writes(self, rows, options):
        has_logs = self.table.contract.type == "merge_on_read"
        self.spark.write(self.table.location, rows.cast(self.table.schema), options=options if has_logs else {})
        self._note(rows)

    def assert_both_read(self):
        schema = self.table.schema
        expected = canonical(pa.concat_tables(row.cast(schema) for row in self._last.values()))
        assert canonical(self.table.scan().to_arrow(), schema) == expected, "our read"
        assert canonical(self.spark.read(self.table.location), schema) == expected, "Spark's read"

    def _note(self, rows):
        self._last |= {key: rows.slice(number, 1) for number, key in enumerate(rows["id"].to_pylist())}


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_every_column_type(old_spark, tmp_path, type):
    def rows(ids, seq):
        return typed_rows(ids, seq, shift=seq).drop_columns("wall_clock")

    turns = Turns(old_spark, tmp_path / "typed", type, rows([0], 0).schema)
    turns.we_write(rows(range(12), 0))
    turns.we_write(rows([0, 1, 2], 1))
    turns.assert_both_read()

    turns.spark_writes(rows([3, 4, 5], 2), COMPACT)
    turns.we_write(rows([6, 7, 8], 4))
    turns.spark_writes(rows([0, 7, 11], 5), NO_COMPACTION)
    turns.assert_both_read()

    turns.table.maintenance.compact()
    turns.assert_both_read()
    assert turns.table.schema == lw.Table.create(tmp_path / "fresh", STORED, key="id").schema


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_widened_columns_over_older_files_and_logs(old_spark, tmp_path, type):
    narrow = {"count": pa.scalar(1, pa.int32()), "weight": pa.scalar(1.5, pa.float32()), "price": Decimal("1.25")}
    wide = {"count": 2**40, "weight": 1e300, "price": pa.scalar(Decimal("2.5"), pa.decimal128(20, 3))}

    def rows(ids, seq, values):
        return pa.table(
            {name: pa.repeat(value, len(ids)) for name, value in {"seq": seq, **values}.items()}
        ).add_column(0, "id", [ids])

    turns = Turns(old_spark, tmp_path / "widened", type, rows([0], 0, narrow).schema)
    turns.we_write(rows([0, 1, 2, 3], 0, narrow))
    turns.we_write(rows([1], 1, narrow))
    turns.we_write(rows([2], 2, wide))
    turns.assert_both_read()

    turns.spark_writes(rows([3], 3, wide), COMPACT)
    turns.assert_both_read()
