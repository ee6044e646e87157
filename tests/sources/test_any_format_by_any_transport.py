"""The formats that usually travel one way also travel the other."""

import io
from datetime import date
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakewright.errors import DataError
from lakewright.ingest.quarantine.replay import replay_quarantine
from tests.ingest.conftest import Shop

SCHEMA = {
    "type": "record",
    "name": "Order",
    "fields": [
        {"name": "id", "type": "long"},
        {"name": "seq", "type": "long"},
        {"name": "day", "type": ["null", {"type": "int", "logicalType": "date"}]},
        {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
    ],
}
ROWS = [(key, 1, date(2026, 3, 1) if key % 2 else None, Decimal("-1.50")) for key in range(300)]


def avro_file(rows, codec="null"):
    records = (dict(zip(("id", "seq", "day", "price"), row, strict=True)) for row in rows)
    fastavro.writer(file := io.BytesIO(), SCHEMA, records, codec=codec, sync_interval=200)
    return file.getvalue()


def dms(operation, second, **data):
    metadata = {"record-type": "data", "operation": operation, "timestamp": f"2026-03-01T10:00:{second:02}.000000Z"}
    return {"data": data, "metadata": metadata}


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard"])
def test_an_avro_file_keeps_its_types(tmp_path, codec):
    shop = Shop(tmp_path)
    shop.put("changes/a.avro", avro_file(ROWS, codec))
    shop.put("changes/empty.avro", avro_file([], codec))
    shop.ingest()
    assert shop.rows() == ROWS


def test_an_avro_file_that_is_cut_short_is_refused(tmp_path):
    shop = Shop(tmp_path)
    shop.put("changes/a.avro", avro_file(ROWS)[:-30])
    with pytest.raises(DataError, match=r"a\.avro: not a whole Avro file"):
        shop.ingest()


def test_csv_messages_give_the_rows_that_a_file_would(orders, topic):
    orders.configure("csv")
    bad = [b"id,v\n7,a\n8\n", b'id,v\n9,"open', b"10,headless"]
    for message in (b'id,v\r\n1,"a,\nb"\r\n2,""\r\n', b"v,id\nx,3", *bad, b"id,v\n4,\n5,e\n3,y\n"):
        topic.send(message)
    orders.ingest()
    assert orders.rows("id", "v") == [(1, "a,\nb"), (2, ""), (3, "y"), (4, None), (5, "e")]
    assert [rejected.raw for rejected in orders.quarantined()] == bad


def test_csv_messages_with_no_header_have_the_declared_columns(orders, topic):
    orders.configure("csv", source={"columns": {"id": "int64", "state": "string"}, "delimiter": ";"})
    for message in (b"1;ID", b"id;state\n2;NO"):
        topic.send(message)
    orders.ingest()
    assert orders.rows("id", "state") == [(1, "ID"), (2, "NO")]


def test_a_bad_row_of_a_message_of_many_is_quarantined_and_replayed_alone(orders, topic):
    table = {"merge": "partial", "strategies": {"n": "increment"}, "columns": {"n": "int64", "size": "int64"}}
    orders.configure("csv", **table)
    topic.send(b"id,n,size\n1,1,big\n2,1,5\n3,1,small\n")
    orders.ingest()
    assert [rejected.position[-5:] for rejected in orders.quarantined()] == ["row 1", "row 3"]
    orders.configure("csv", source={"null_values": "small"}, **table)
    replay_quarantine(orders.config)
    assert orders.rows("id", "n") == [(2, 1), (3, 1)]
    assert [rejected.position[-5:] for rejected in orders.quarantined()] == ["row 1"]


def test_a_parquet_message_may_hold_many_rows(orders, topic):
    orders.configure("parquet")
    pq.write_table(pa.table({"id": [1, 2, 1], "v": ["a", "b", "c"]}), file := io.BytesIO())
    topic.send(file.getvalue())
    topic.send(b"PAR1")
    orders.ingest()
    assert orders.rows("id", "v") == [(1, "c"), (2, "b")]
    assert [rejected.raw for rejected in orders.quarantined()] == [b"PAR1"]


def test_messages_of_dms_are_ordered_by_their_times_and_a_load_comes_first(orders, topic):
    orders.configure("dms")
    control = {"control": {}, "metadata": {"record-type": "control", "operation": "create-table"}}
    truncate = {"control": {}, "metadata": {"record-type": "control", "operation": "truncate-table"}}
    changes = [dms("update", 5, id=1, v="new"), dms("update", 4, id=1, v="late"), dms("delete", 6, id=2)]
    loads = [dms("load", 9, id=key, v="loaded") for key in (1, 2, 3)]
    for message in (control, *changes, *loads, truncate, {"id": 4}, b"{"):
        topic.send(message)
    orders.ingest()
    assert orders.rows("id", "v") == [(1, "new"), (3, "loaded")]
    assert [rejected.reason[:16] for rejected in orders.quarantined()] == [
        "it truncates the",
        "it is not a reco",
        "it is not valid ",
    ]
