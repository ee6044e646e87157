"""With no plug-in, Spark reads what late loads, unchanged values, key changes and truncates made of a table."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakewright.sources.kafka.cluster import Cluster
from tests.sources.events import TOAST, Connector
from tests.sources.topics import Follower, MemoryTopic
from tests.spark.sample import full
from tests.support.tables import canonical

pytestmark = pytest.mark.spark


@pytest.mark.parametrize("settings", [{}, pytest.param({"merge": "commit_time"}, marks=full)], ids=str)
def test_a_debezium_table_with_a_late_load(spark, tmp_path, monkeypatch, settings):
    topic = MemoryTopic()
    monkeypatch.setattr(Cluster, "join", lambda _: topic)
    orders, db = Follower(tmp_path, topic), Connector(topic)
    export = [{"id": id, "title": "loaded", "body": "loaded", "region": "eu"} for id in range(1, 6)]
    pq.write_table(pa.Table.from_pylist(export), tmp_path / "export.parquet")
    orders.configure(initial_load={"files": "export.parquet"}, partition_by="region", **settings)

    def both_read(*expected):
        assert orders.rows("id", "title", "body") == list(expected)
        table = orders.table
        assert canonical(spark.read(table.location, meta=True), table.schema) == canonical(table.scan().to_arrow())

    db.send("r", 50, {"id": 1, "title": "tied", "body": "long", "region": "eu"})
    db.send("u", 60, {"id": 2, "title": "changed", "body": TOAST, "region": "eu"})
    db.send("d", 70, {"id": 3})
    orders.ingest()
    orders.load()
    db.change_key(80, 4, {"id": 6, "title": "moved", "body": TOAST, "region": "us"})
    orders.ingest()
    both_read((1, "tied", "long"), (2, "changed", "loaded"), (5, "loaded", "loaded"), (6, "moved", "loaded"))

    db.send("c", 110, {"id": 1, "title": "after", "body": "b", "region": "eu"})
    orders.ingest()
    db.send("t", 100, partition=0)
    db.send("c", 120, {"id": 5, "title": "after", "body": "b", "region": "eu"})
    orders.ingest()
    db.send("c", 90, {"id": 8, "title": "before", "body": "b", "region": "eu"}, partition=0)
    orders.ingest()
    both_read((1, "after", "b"), (5, "after", "b"))
