"""What both kinds of catalog hold after commits and services."""

import json
from datetime import date, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.catalog.lake import Lake, orders
from tests.support.foreign import LOCAL_INDEX, foreign_table

NULL = "__HIVE_DEFAULT_PARTITION__"
META = {
    f"_hoodie_{name}": "string" for name in ("commit_time", "commit_seqno", "record_key", "partition_path", "file_name")
}


@pytest.fixture(params=["glue", pytest.param("hive", marks=pytest.mark.spark)])
def catalog(request):
    return request.getfixturevalue(request.param)


def regions(catalog, name="orders"):
    return sorted(value for (value,) in catalog.table(name).partitions)


def test_a_merge_on_read_table_is_registered_under_hudis_three_names(lake, catalog):
    lake.configure("Shop.orders", type="merge_on_read")
    (batch,) = lake.ingest(orders("eu", "us", Amount=pa.array([Decimal("1.50")] * 2, pa.decimal128(9, 2))))

    assert catalog.names() == ["shop_orders", "shop_orders_ro", "shop_orders_rt"]
    real_time = "org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat", "false"
    views = {"": real_time, "_rt": real_time, "_ro": ("org.apache.hudi.hadoop.HoodieParquetInputFormat", "true")}
    for suffix, view in views.items():
        table = catalog.table(f"shop_orders{suffix}")
        assert (table.input_format, table.serde_parameters["hoodie.query.as.ro.table"]) == view
        assert table.location == table.serde_parameters["path"] == lake.location
        assert (table.columns, table.keys) == (
            META | {"id": "string", "seq": "bigint", "amount": "decimal(9,2)"},
            {"region": "string"},
        )
        assert table.partitions == {(each,): f"{lake.location}/region={each}" for each in ("eu", "us")}
        assert (table.parameters["EXTERNAL"], table.parameters["spark.sql.sources.provider"]) == ("TRUE", "hudi")
        assert table.parameters["last_commit_time_sync"] == batch.instant.requested
        fields = json.loads(table.parameters["spark.sql.sources.schema.part.0"])["fields"]
        assert [field["name"] for field in fields[-2:]] == ["Amount", "region"]
    assert not any(entry.changed for entry in lake.sync().entries)


def test_a_wide_table_with_no_partitions_has_one_name_and_its_schema_in_parts(lake, catalog):
    lake.configure(partition_by=None)
    lake.ingest(orders("eu", **{f"column_{number}": [number] for number in range(80)}))

    assert catalog.names() == ["orders"]
    table = catalog.table("orders")
    parts = [value for name, value in sorted(table.parameters.items()) if ".schema.part." in name]
    assert (table.keys, table.parameters["spark.sql.sources.schema.numParts"]) == ({}, "2")
    assert max(map(len, parts)) == 4000
    assert [field["name"] for field in json.loads("".join(parts))["fields"]] == list(table.columns)


@pytest.mark.slow
def test_null_and_awkward_values_name_their_own_folders(lake, catalog, caplog):
    lake.configure(readers=["trino"])
    lake.ingest(orders("north", None))
    assert r"null partition value: trino will give that value as the text \N" in caplog.text
    lake.ingest(orders("north/east", "5%", "<a>", "é 日", NULL))

    folders = {"north": "north", NULL: NULL, "north/east": "north%2Feast", "5%": "5%25", "<a>": "<a>", "é 日": "é 日"}
    folders[f"%5F{NULL[1:]}"] = f"%5F{NULL[1:]}"
    assert catalog.table("orders").partitions == {(v,): f"{lake.location}/region={f}" for v, f in folders.items()}
    assert not lake.sync().entries[0].changed

    lake.table.delete_partitions(["region=north%2Feast", "region=5%25", f"region={NULL}"])
    lake.ingest(orders("north", seq=2))
    assert regions(catalog) == sorted({*folders} - {"north/east", "5%", NULL})


def test_partitions_by_a_date_and_a_part_of_a_time_have_typed_keys(lake, catalog):
    lake.configure(partition_by=["due", "month(created)"])
    lake.ingest(orders("eu", "us", due=[date(2026, 3, 1), None], created=[date(2026, 2, 9)] * 2))

    table = catalog.table("orders")
    assert (table.keys, table.columns["created"]) == ({"due": "date", "created_month": "string"}, "date")
    assert sorted(table.partitions) == [("2026-03-01", "2026-02"), (NULL, "2026-02")]


@pytest.mark.parametrize(
    "options",
    [
        {"hoodie.datasource.write.slash.separated.date.partitioning": "true"},
        {"hoodie.table.keygenerator.type": "CUSTOM", "hoodie.keygen.timebased.output.dateformat": "yyyy/MM/dd"},
    ],
)
def test_an_adopted_tables_folders_of_a_day_are_that_date(lake, catalog, options):
    schema = pa.schema({"id": pa.string(), "seq": pa.int64(), "due": pa.date32()})
    stored = [("a", "2026/03/01", {"id": "a", "seq": 1, "due": date(2026, 3, 1)})]
    adoption = lw.adopt(
        foreign_table(lake.folder / "lake", schema, stored, options, partition_by="due"), options=LOCAL_INDEX
    )
    lake.configure(**adoption.entry.settings)

    lake.sync()

    assert list(catalog.table("orders").partitions) == [("2026-03-01",)]


def test_altered_columns_reach_the_catalog_and_a_retyped_partition_key_is_reported(lake, catalog):
    lake.ingest(orders(1, 2, note=["a", "b"], qty=[1, 2], fax=["5", "6"]))
    lake.configure(renamed={"note": "remark"}, dropped=["fax"], columns={"qty": "string"})
    lake.ingest()
    table = catalog.table("orders")
    assert table.columns == META | {"id": "string", "seq": "bigint", "remark": "string", "qty": "string"}
    assert (table.partition_columns, lake.check()[0].passed) == ({("1",): table.columns, ("2",): table.columns}, True)

    lake.configure(columns={"region": "string"})
    lake.ingest()
    assert "partition key region is bigint in the catalog" in lake.check()[0].cause
    catalog.drop("orders")
    assert (lake.sync().unmet, catalog.table("orders").keys) == (None, {"region": "string"})


def test_columns_that_are_added_or_widened_reach_the_table_and_its_old_partitions(lake, catalog):
    lake.ingest(orders("p", "q", qty=pa.array([1, 2], pa.int32()), place=[{"city": "Oslo"}] * 2))
    catalog.annotate("orders", "qty", "Pieces", {"owner": "sales"})
    lake.configure(columns={"qty": "int64"})
    lake.ingest(orders("p", seq=2, qty=[5_000_000_000], place=[{"city": "Oslo", "zip": "0150"}], tags=[["new"]]))

    table = catalog.table("orders")
    # As it comes, Hive refuses any change to a struct. That must show, and hold up nothing else.
    is_refused = catalog.settings["type"] == "hive"
    place = "struct<city:string>" if is_refused else "struct<city:string,zip:string>"
    changed = {"qty": "bigint", "place": place, "tags": "array<string>"}
    assert table.columns == META | {"id": "string", "seq": "bigint"} | changed
    assert table.partition_columns == {("p",): table.columns, ("q",): table.columns}
    assert (catalog.comments("orders"), table.parameters["owner"]) == ({"qty": "Pieces"}, "sales")

    lake.ingest(orders("r"))
    lake.ingest(orders("r", seq=2))
    assert regions(catalog) == ["p", "q", "r"]
    assert ("disallow.incompatible.col.type.changes" in lake.check()[0].cause) == is_refused
    catalog.drop("orders")
    assert (lake.sync().unmet, lake.check()[0].passed) == (None, True)


def test_services_drop_partitions_from_the_catalog_and_a_restore_brings_them_back(lake, catalog):
    lake.configure(partition_by="due")
    days = [date(2001, 1, 1), date(2999, 1, 1)]
    (first,) = lake.ingest(orders("old", "new", due=days))
    with lake.open() as project:
        project.upkeep("orders").run("expire", ttl=timedelta(days=30), by="date")
        assert regions(catalog) == ["2999-01-01"]
        assert any((lake.folder / "lake/orders/due=2001-01-01").glob("*.parquet"))

        project.upkeep("orders").restore(first.instant.requested, lambda preview: True)
        assert regions(catalog) == ["2001-01-01", "2999-01-01"]


def test_a_name_that_points_elsewhere_is_never_overwritten(lake, catalog, tmp_path):
    other = Lake(tmp_path / "other", catalog.settings | {"table": "orders_rt"})
    other.ingest(orders("theirs"))
    before = catalog.table("orders_rt")
    lake.configure(type="merge_on_read")

    assert len(lake.ingest(orders("eu"))) == 1
    with pytest.raises(lw.CatalogError, match=r"orders_rt points to .*other/lake/orders, not to .* left alone"):
        lake.sync()
    assert (catalog.names(), catalog.table("orders_rt")) == (["orders_rt"], before)


def test_a_table_that_was_dropped_from_the_catalog_comes_back_with_all_its_partitions(lake, catalog):
    lake.ingest(orders("eu", "us"))
    catalog.drop("orders")
    lake.ingest(orders("asia"))
    assert regions(catalog) == ["asia", "eu", "us"]


@pytest.mark.slow
def test_many_partitions_go_in_batches(lake, catalog):
    names = [f"r{number:03}" for number in range(110)]
    lake.ingest(orders("eu"))
    lake.ingest(orders(*names))
    assert regions(catalog) == ["eu", *names]

    lake.table.delete_partitions([f"region={name}" for name in names[:105]])
    (entry,) = lake.sync(compare=False).entries
    assert (entry.partitions_dropped, regions(catalog)) == (105, ["eu", *names[105:]])
