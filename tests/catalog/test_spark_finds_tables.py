"""Spark finds our tables by name through a real Hive metastore, and Hudi's own sync registers them as we do."""

import json

import pyarrow as pa
import pytest

from tests.catalog.lake import orders
from tests.catalog.metastore import HiveDatabase
from tests.spark.judge import Judge
from tests.support.tables import TABLE_TYPES, typed_rows

pytestmark = [pytest.mark.spark, pytest.mark.spark_full]


@pytest.fixture
def catalog(hive):
    return hive


@pytest.fixture(scope="module")
def spark(metastore_port, tmp_path_factory):
    settings = {
        "spark.sql.catalogImplementation": "hive",
        "spark.hadoop.hive.metastore.uris": f"thrift://127.0.0.1:{metastore_port}",
        "spark.hadoop.parquet.avro.write-old-list-structure": "false",  # our rows have nulls in lists
    }
    with Judge(tmp_path_factory.mktemp("spark"), settings=settings) as judge:
        yield judge


@pytest.mark.parametrize("version", [6, 8, 9])
def test_each_name_gives_its_view(spark, lake, hive, version):
    lake.configure(type="merge_on_read", version=version)
    lake.ingest(orders("eu", "north/east", None, Qty=pa.array([1, 2, 3], pa.int32())))
    lake.configure(type="merge_on_read", columns={"Qty": "int64"})
    lake.ingest(orders("eu", seq=2, Qty=[5_000_000_000], note=["more"]))

    def rows(name):
        return spark.sql(f"SELECT region, Qty, note FROM {hive.name}.{name} ORDER BY Qty")

    untouched = [["north/east", "2", "None"], ["None", "3", "None"]]
    assert rows("orders") == rows("orders_rt") == [*untouched, ["eu", "5000000000", "more"]]
    assert rows("orders_ro") == [["eu", "1", "None"], *untouched]


def test_every_type_reads_by_name_as_it_does_by_path(spark, lake, hive):
    lake.configure(partition_by=None)
    lake.ingest(typed_rows([0, 1, 2], 1))
    spark.sql(f"CREATE TEMPORARY VIEW by_path USING hudi OPTIONS (path '{lake.table.location}')")
    query = "SELECT to_json(struct(*)) FROM {} ORDER BY id"

    by_name = spark.sql(query.format(f"{hive.name}.orders"))
    assert len(by_name) == 3
    assert by_name == spark.sql(query.format("by_path"))


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_hudis_own_sync_registers_the_same_and_ours_takes_its_entries_over(spark, lake, hive, type):
    theirs = HiveDatabase(hive.port)
    lake.configure(type=type)
    lake.ingest(typed_rows([0, 1, 2], 1).append_column("region", pa.array(["eu", "north/east", None])))
    sync = {
        "enable": "true",
        "mode": "hms",
        "metastore.uris": hive.settings["uri"],
        "database": theirs.name,
        "table": "orders",
        "support_timestamp": "true",
    }
    options = {f"hoodie.datasource.hive_sync.{name}": value for name, value in sync.items()}
    spark.write(lake.table.location, lake.table.scan(partitions=["region=eu"]).to_arrow(), options=options)

    assert theirs.names() == hive.names()
    for name in hive.names():
        ours, hudis = hive.table(name), theirs.table(name)
        assert (ours.location, ours.keys, ours.input_format) == (hudis.location, hudis.keys, hudis.input_format)
        assert ours.columns == {name: kind.replace(" ", "").replace("`", "") for name, kind in hudis.columns.items()}
        assert sorted(ours.partitions.values()) == sorted(hudis.partitions.values())
        assert ours.serde_parameters == hudis.serde_parameters | {"path": lake.location}
        assert hudis.parameters.keys() - ours.parameters.keys() <= {"spark.sql.create.version", "hudi_writer_version"}
        assert spark_fields(ours) == spark_fields(hudis)

    lake.configure(type=type, catalog={"database": theirs.name})
    for entry in lake.sync().entries:
        assert not any([entry.created, entry.columns_retyped, entry.partitions_added, entry.partitions_dropped])


def spark_fields(table):
    parts = (value for name, value in sorted(table.parameters.items()) if ".schema.part." in name)
    return [(field["name"], field["type"]) for field in json.loads("".join(parts))["fields"]]
