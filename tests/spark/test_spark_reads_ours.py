"""Hudi on Spark gets our rows from our tables."""

from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from tests.spark.sample import full, sampling
from tests.support.faults import run_and_kill_before_commit
from tests.support.tables import STORED_TYPES, TABLE_TYPES, batch, canonical, create_orders, order, state, typed_rows

pytestmark = pytest.mark.spark


def assert_spark_agrees(spark, table, views=("snapshot", "read_optimized"), as_of=()):
    for scan in [*({"view": view} for view in views), *({"as_of": commit.requested} for commit in as_of)]:
        ours = table.scan(**scan).to_arrow()
        assert canonical(spark.read(table.location, **scan), ours.schema) == canonical(ours), scan


@sampling("type", TABLE_TYPES, "merge_on_read")
def test_every_column_type_before_and_after_compaction_and_cleaning(spark, tmp_path, type):
    first = typed_rows(range(6), seq=1)
    table = lw.Table.create(tmp_path / "typed", first.schema, key="id", ordering="seq", type=type)
    load = table.bulk_insert(first)
    update = table.upsert(typed_rows([0, 1, 2, 6], seq=2, shift=1))
    table.delete(pa.table({"id": [3]}))
    expected = pa.concat_tables([typed_rows([0, 1, 2, 6], seq=2, shift=1), typed_rows([4, 5], seq=1)])
    assert canonical(spark.read(table.location), STORED_TYPES) == canonical(expected, STORED_TYPES)
    assert_spark_agrees(spark, table, as_of=[load, update])

    table.maintenance.compact()
    assert_spark_agrees(spark, table, as_of=[load, update])

    retained = table.upsert(typed_rows([0, 4], seq=3, shift=2))
    table.upsert(typed_rows([1, 5], seq=4))
    assert table.maintenance.clean(retain_commits=2).files > 0
    assert_spark_agrees(spark, table, as_of=[retained])


@sampling("merge", ["event_time", "commit_time"], "event_time")
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_late_rows_moves_deletes_and_revivals(spark, tmp_path, type, merge):
    table = create_orders(tmp_path, type, merge=merge)
    commits = [
        table.bulk_insert(batch(*(order(key, 10) for key in "abcdefg"), order("h", 10, region="us"))),
        table.upsert(
            batch(order("a", 30), order("b", 20, region="us"), order("c", 20, deleted=True), order("d", 10, "tie"))
        ),
        table.upsert(batch(order("a", 20), order("b", 15), order("c", 15), order("e", 5, deleted=True), order("i", 1))),
        table.delete(pa.table({"id": ["f", "g", "unknown"]})),
        table.upsert(batch(order("b", 40), order("c", 25), order("f", 5), order("g", 10))),
    ]
    assert_spark_agrees(spark, table, as_of=commits[1:4])
    table.maintenance.compact()
    table.upsert(batch(order("f", 6), order("h", 11, region=None)))
    table.maintenance.clean(retain_commits=1)
    assert_spark_agrees(spark, table)


ORDERINGS = {
    "int": [pa.array([-5, -7, 0, 3], pa.int32())],
    "float": [pa.array([1.5, 0.5, 2.5, 3.5], pa.float32())],
    "double": [pa.array([1.5, -0.5, 2.5, 1e300])],
    "text": [pa.array(["m", "a", "n", "ö"])],
    "date": [pa.array([date(2026, 3, day) for day in (2, 1, 3, 4)])],
    "timestamp": [pa.array([datetime(2026, 3, day, tzinfo=UTC) for day in (2, 1, 3, 4)])],
    "wall_clock": [pa.array([2, 1, 3, 4], pa.timestamp("us"))],
    "decimal": [pa.array([Decimal(text) for text in ("-1.50", "-2.25", "-1.25", "700.00")])],
    "wide_decimal": [pa.array([Decimal(10**30 + n) for n in (2, 1, 3, 4)], pa.decimal128(38, 0))],
    "several": [pa.array([1, 1, 1, 2]), pa.array(["m", "a", "n", "a"])],
    "date_and_int": [pa.array([date(2026, 3, 1)] * 4), pa.array([-5, -7, 0, 3], pa.int32())],
}


@sampling("kind", ORDERINGS, "int", "timestamp", "several")
def test_logged_deletes_and_late_rows_for_every_ordering_type(spark, tmp_path, kind):
    stored, older, newer, newest = range(4)
    names = [f"o{number}" for number in range(len(ORDERINGS[kind]))]

    def rows(ids, version):
        return pa.table(
            {"id": ids, **{n: c.take([version] * len(ids)) for n, c in zip(names, ORDERINGS[kind], strict=True)}}
        )

    table = lw.Table.create(tmp_path / "t", rows([1], stored).schema, key="id", ordering=names, type="merge_on_read")
    table.bulk_insert(rows([1, 2, 3, 4, 5, 6], stored))
    table.upsert(rows([1, 5], older))
    table.upsert(rows([6], newer))
    table.delete(rows([2, 3, 6], newer))
    table.delete(pa.table({"id": [4]}))
    table.upsert(rows([3, 5], newest))

    expected = pa.concat_tables([rows([1], stored), rows([3, 5], newest)])
    assert canonical(table.scan().to_arrow()) == canonical(expected, table.schema)
    assert_spark_agrees(spark, table, views=["snapshot"])


PARTITIONS = {
    "text": pa.array(["north/east", "north", "5%", "<a>", "a b+c", "日本", "..", "x=y", "%41", "007", None]),
    "integer": pa.array([-1, 2**40, None]),
    "date": pa.array([date(2026, 3, 1), date(1, 1, 1), None]),
    "boolean": pa.array([True, False, None]),
}


@sampling("kind", PARTITIONS, "text")
def test_partition_values_come_back_exactly(spark, tmp_path, kind):
    rows = pa.table({"id": range(len(PARTITIONS[kind])), "p": PARTITIONS[kind], "v": ["old"] * len(PARTITIONS[kind])})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", partition_by="p", type="merge_on_read")
    table.bulk_insert(rows)
    table.upsert(rows.set_column(2, "v", pa.repeat("new", rows.num_rows)))
    assert_spark_agrees(spark, table)


@full
def test_spark_reads_an_empty_partition_value_as_null_since_no_folder_can_spell_it(spark, tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1, region="")))
    assert state(table, ["region"]) == [("",)]
    assert spark.read(table.location)["region"].to_pylist() == [None]


KEYS = {
    "composite": {"key": ["name", "number", "day", "at", "amount", "flag"], "partition_by": "p"},
    "one field, two partition fields": {"key": "number", "partition_by": ["p", "day"]},
    "composite, no partitions": {"key": ["name", "number"]},
    "timestamp": {"key": "at"},
}


@sampling("type", TABLE_TYPES, "merge_on_read")
@sampling("keys", KEYS, "composite")
def test_spark_spells_keys_as_we_do_so_its_upsert_doubles_nothing(spark, tmp_path, keys, type):
    def rows(seq):
        return pa.table(
            {
                "name": ["a:b,c", ""],
                "number": [7, -1],
                "day": [date(2026, 3, 1), date(1999, 12, 31)],
                "at": [datetime(2026, 3, 1, 10, 0, 0, 5, tzinfo=UTC), datetime(1960, 1, 1, tzinfo=UTC)],
                "amount": [Decimal("1.50"), Decimal("-20.00")],
                "flag": [True, False],
                "p": ["x/y", None],
                "seq": [seq, seq],
            }
        )

    table = lw.Table.create(tmp_path / "t", rows(1).schema, ordering="seq", type=type, **KEYS[keys])
    table.bulk_insert(rows(1))
    spark.write(table.location, rows(2))
    assert canonical(spark.read(table.location), table.schema) == canonical(rows(2), table.schema)


@full
def test_spark_executes_the_compaction_that_we_planned(spark, tmp_path):
    table = create_orders(tmp_path)
    table.bulk_insert(batch(order("a", 1), order("b", 1)))
    table.upsert(batch(order("a", 2), order("b", 2, deleted=True)))

    def fail():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        table.maintenance.compact(before_commit=fail)
    table.upsert(batch(order("a", 3)))
    assert_spark_agrees(spark, table)

    spark.sql(f"CALL run_compaction(op => 'run', path => '{table.location}')")
    assert state(table, view="read_optimized") == [("a", 2)]
    assert state(table) == [("a", 3)]
    assert_spark_agrees(spark, table)


def test_spark_ignores_a_killed_write_and_accepts_our_rollback_and_cleaning(spark, tmp_path):
    table = create_orders(tmp_path)
    table.bulk_insert(batch(order("a", 1), order("b", 1)))
    run_and_kill_before_commit(table, "table.upsert(batch(order('d', 9), order('c', 9, region='us')))")
    table.upsert(batch(order("b", 1)))
    table.upsert(batch(order("b", 2)))
    assert_spark_agrees(spark, table)

    table.maintenance.compact()
    report = table.maintenance.clean(retain_commits=1)
    assert (len(report.rolled_back), report.files) == (1, 3)
    # Archiving makes Spark decode every one of our timeline files.
    archive = {"hoodie.keep.min.commits": "2", "hoodie.keep.max.commits": "3", "hoodie.clean.commits.retained": "1"}
    for seq in (3, 4, 5):
        spark.write(table.location, batch(order("a", seq)), options={**archive, "hoodie.commits.archival.batch": "1"})
    assert list(Path(table.location, ".hoodie/timeline/history").glob("*.parquet"))
    assert canonical(spark.read(table.location), table.schema) == canonical(batch(order("a", 5), order("b", 2)))


@full
def test_spark_reads_an_empty_table_and_one_whose_rows_are_all_deleted(spark, tmp_path):
    table = create_orders(tmp_path)
    assert spark.read(table.location).num_rows == 0
    table.upsert(batch())
    table.upsert(batch(order("a", 1)))
    table.delete(pa.table({"id": ["a"]}))
    table.maintenance.compact()
    assert_spark_agrees(spark, table)
    assert table.scan().count() == 0
