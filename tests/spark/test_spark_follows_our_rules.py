"""With no plug-in, Spark reads the rows of every merge rule, schema change and layout, and routes keys as we do."""

import random
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakewright as lw
from tests.spark.sample import full, sampling
from tests.support.model import RULES, ModelledTable, play, spelt
from tests.support.tables import TABLE_TYPES, batch, canonical, create_orders, order, state

pytestmark = pytest.mark.spark


@pytest.mark.parametrize(
    ("rule", "layout"), [*((rule, "table") for rule in RULES), ("event_time", "buckets"), ("partial", "partition")]
)
@sampling("type", TABLE_TYPES, "merge_on_read")
def test_random_histories(spark, tmp_path, type, rule, layout):
    model, rng = ModelledTable(tmp_path / "t", rule, type, layout), random.Random(f"{type} {rule} {layout}")
    for step in range(1, 31):
        play(model, rng, step // 2)
        if step % 10 == 0:
            assert spelt(spark.read(model.table.location)) == model.expected()


@sampling("type", TABLE_TYPES, "merge_on_read")
def test_widened_columns_and_added_ones_at_any_depth(spark, tmp_path, type):
    def rows(ids, number, real, **more):
        inner = pa.struct({"n": pa.int32(), **more})
        values = [{"n": 7, **dict.fromkeys(more, "new")}] * len(ids)
        columns = {
            "n": pa.array([7] * len(ids), number),
            "x": pa.array([0.1] * len(ids), real),
            "price": pa.array([Decimal("42.5")] * len(ids), pa.decimal128(20, 4) if more else pa.decimal128(10, 2)),
            "s": pa.array(values, inner),
        }
        return pa.table(
            {
                "id": ids,
                "p": [id % 2 for id in ids],
                **columns,
                "all": pa.array([values[:1]] * len(ids), pa.list_(inner)),
            }
        )

    table = lw.Table.create(
        tmp_path / "t", rows([0], pa.int32(), pa.float32()).schema, key="id", partition_by="p", type=type
    )
    table.upsert(rows([1, 2, 3, 4, 6], pa.int32(), pa.float32()))
    table.upsert(rows([1, 4], pa.int32(), pa.float32()))
    table.upsert(rows([2], pa.int64(), pa.float64(), added=pa.string()).append_column("tier", [["gold"]]))
    for _ in ("before compaction", "after"):
        assert canonical(spark.read(table.location), table.schema) == canonical(table.scan().to_arrow())
        table.maintenance.compact()


@pytest.mark.parametrize("key", [pytest.param(["id"], marks=full), ["id", "status"]], ids=str)
def test_spark_routes_keys_to_the_same_buckets(spark, tmp_path, key):
    keys = ["z", "\uff21", "\U0001f600", "a:b", "a,b", *map(str, range(20))]
    table = create_orders(tmp_path, key=key, buckets=7)
    table.upsert(batch(*(order(name, 1) for name in keys)))
    spark.write(table.location, batch(*(order(name, 2) for name in [*keys, "sparks"])))
    table.upsert(batch(order("sparks", 3)))
    assert state(table) == sorted([*((name, 2) for name in keys), ("sparks", 3)], key=repr)
    assert canonical(spark.read(table.location), table.schema) == canonical(table.scan().to_arrow())


@full
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_sparks_bloom_index_finds_keys_that_java_sorts_differently(spark, tmp_path, type):
    keys = ["z", "\uff21", "\U0001f600"]
    table = create_orders(tmp_path, type)
    properties = Path(table.location, ".hoodie/hoodie.properties")
    # Spark refuses an index other than the one that the table names.
    properties.write_text(properties.read_text().replace("GLOBAL_SIMPLE", "GLOBAL_BLOOM"))
    table.upsert(batch(*(order(name, 1) for name in keys)))
    spark.write(table.location, batch(*(order(name, 2) for name in keys), *(order(name * 2, 2) for name in keys)))
    table.upsert(batch(*(order(name * 2, 3) for name in keys)))
    expected = batch(*(order(name, 2) for name in keys), *(order(name * 2, 3) for name in keys))
    assert (
        canonical(spark.read(table.location), table.schema) == canonical(table.scan().to_arrow()) == canonical(expected)
    )


TIMES = {
    "day": {"key": "id", "partition_by": "day(at)"},
    "hour and region": {"key": "id", "partition_by": ["region", "hour(at)"]},
    "month of a date, composite key": {"key": ["id", "region"], "partition_by": "month(on)"},
}


@sampling("layout", TIMES, "hour and region")
@sampling("type", TABLE_TYPES, "copy_on_write")
def test_partitions_by_time(spark, tmp_path, type, layout):
    def rows(seq):
        at = [datetime(2026, 3, 1, 23, 59, 0, 5, tzinfo=UTC), datetime(1999, 12, 31, tzinfo=UTC)]
        return pa.table(
            {"id": [1, 2], "region": ["eu", "us"], "at": at, "on": [time.date() for time in at], "seq": [seq] * 2}
        )

    table = lw.Table.create(tmp_path / "t", rows(1).schema, ordering="seq", type=type, **TIMES[layout])
    undated = pa.table({"id": [3], "region": ["eu"], "at": [None], "on": [None], "seq": [1]}, rows(1).schema)
    table.upsert(pa.concat_tables([rows(1), undated]))
    table.upsert(rows(2))
    stored = spark.read(table.location)
    stored = stored.select([*table.schema.names, *table.contract.derived_columns])
    assert canonical(stored, table.schema) == canonical(pa.concat_tables([rows(2), undated]))
    late = spark.read(table.location, where="at >= TIMESTAMP '2026-03-01 23:00' AND on = DATE '2026-03-01'")
    assert late["id"].to_pylist() == [1]

    partitions = [each.partition for each in table.file_slices()]
    spark.write(table.location, stored.filter(pc.less(stored["id"], 3)).set_column(4, "seq", [[3, 3]]))
    assert [each.partition for each in table.file_slices()] == partitions
    assert canonical(table.scan().to_arrow()) == canonical(pa.concat_tables([rows(3), undated]))


@full
@pytest.mark.parametrize(
    "values",
    [
        pa.array([1.0, -2.5, 1e20, None]),
        pa.array([0.1, None], pa.float32()),
        pa.array(["__HIVE_DEFAULT_PARTITION__", None]),
        pa.array([Decimal("1.50"), Decimal("-0.01"), None]),
        pa.array([datetime(2026, 3, 1, 10, 0, 0, 5, tzinfo=UTC), datetime(2026, 3, 1, tzinfo=UTC), None]),
    ],
    ids=lambda values: str(values.type),
)
def test_partition_values_of_other_types(spark, tmp_path, values):
    rows = pa.table({"id": range(len(values)), "p": values})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", partition_by="p", type="merge_on_read")
    table.upsert(rows)
    table.upsert(rows[:1])
    assert canonical(spark.read(table.location), table.schema) == canonical(rows)


@full
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_spark_reads_an_overwrite_that_moves_a_key_and_writes_after_it(spark, tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(
        batch(order("a", 5), order("b", 5, region="us"), order("c", 5, region="us"), order("d", 5, region="in"))
    )
    table.insert_overwrite(batch(order("b", 1)))
    table.delete_partitions(["region=in"])
    assert canonical(spark.read(table.location), table.schema) == canonical(
        batch(order("b", 1), order("c", 5, region="us"))
    )
    spark.write(table.location, batch(order("c", 6, region="us"), order("d", 1, region="in")))
    assert state(table) == [("b", 1), ("c", 6), ("d", 1)]
