"""Messages that Debezium's ExtractNewRecordState has flattened are changes, and never pass for plain rows."""

import pytest

import lakewright as lw
from tests.sources.events import ORDER, TOAST, field


def test_a_tombstone_deletes_and_a_placeholder_keeps_the_value(orders, spelt, source):
    db = spelt(source=source)
    for id in (3, 6, 9):
        db.send_flat(id, {"title": "a", "body": "long", "region": "eu"})
    db.send_flat(3, {"title": "b", "body": TOAST, "region": "eu"})
    db.send_flat(6, None)
    db.send_flat(9, None)
    db.send_flat(9, {"title": "again", "body": None, "region": "eu"})
    orders.ingest()
    assert orders.rows("id", "title", "body") == [(3, "b", "long"), (9, "again", None)]


def test_the_fields_that_the_transform_adds_delete_and_order(orders, spelt):
    db = spelt([*ORDER[:2], field("__deleted", "string"), field("__op", "string"), field("__lsn", "int64")])
    for id, op, lsn in [(3, "r", 50), (3, "u", 40), (3, "u", 60), (6, "c", 70), (6, "d", 80), (3, "u", 40)]:
        db.send_flat(id, {"title": str(lsn), "__deleted": str(op == "d").lower(), "__op": op, "__lsn": lsn})
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "60")]
    assert {"__deleted", "__op"}.isdisjoint(orders.table.schema.names)


def test_a_topic_may_change_between_envelopes_and_bare_rows(orders, db):
    db.send("c", 1000, {"id": 3, "title": "a"})
    db.send_flat(3, {"title": "b"})
    orders.ingest()
    assert orders.rows("title") == [("b",)]
    db.send("u", 1100, {"id": 3, "title": "c"})
    orders.ingest()
    assert orders.rows("title") == [("c",)]


def test_a_tombstone_with_no_key_is_set_aside(orders, db):
    orders.configure(source={"max_bad_share": 1})
    db.send_flat(3, {"title": "a"})
    orders.topic.send(None)
    orders.ingest()
    assert ["no key" in each.reason for each in orders.quarantined()] == [True]


@pytest.mark.parametrize(
    ("change", "sign", "rows"),
    [
        (None, "is a tombstone", []),
        ({"body": None, "__deleted": "true"}, "has the field __deleted", []),
        ({"body": TOAST}, "has Debezium's placeholder", [(3, "long")]),
    ],
)
def test_as_plain_json_they_stop_the_source_until_they_are_read_as_changes(orders, db, change, sign, rows):
    orders.configure("json")
    db.send_flat(3, {"body": "long"})
    orders.ingest()
    db.send_flat(3, change)
    with pytest.raises(lw.ConfigError, match=f"offset 1 {sign}.*`format: debezium`.*commit_time"):
        orders.ingest()
    orders.configure(merge="commit_time", ordering=[])
    db.send_flat(6, {"body": "other"})
    orders.ingest()
    assert orders.rows("id", "body") == [*rows, (6, "other")]


@pytest.mark.parametrize(
    ("change", "source"),
    [
        (None, {"tombstones": "ignore"}),
        ({"body": "a", "__deleted": "true"}, {"transform": "SELECT * EXCLUDE (__deleted) FROM source"}),
    ],
)
def test_plain_rows_may_keep_what_was_deleted(orders, db, change, source):
    orders.configure("json", source=source)
    db.send_flat(3, {"body": "a", **({"__deleted": "false"} if change else {})})
    db.send_flat(3, change)
    orders.ingest()
    assert orders.rows("id", "body") == [(3, "a")]
