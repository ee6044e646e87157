"""A table's key may differ from its database's, and a database's key may be deferred or change."""

import random

import pytest

import lakewright as lw
from tests.sources.events import NOON, ORDER, TOAST, binlog, field, wal

WITH_SKU = [*ORDER, field("sku", "string")]


@pytest.mark.parametrize("at", [lambda n: wal(100 * n, n), lambda n: binlog(1, 1, 100 * n, n)], ids=["wal", "binlog"])
def test_an_update_whose_before_shows_another_key_moves_the_row(orders, spelt, source, at):
    db = spelt(WITH_SKU, key="sku", source=source)
    a, b = ({"id": 1, "sku": sku, "title": "t", "body": "long", "region": None} for sku in "AB")
    db.send("c", at(1), a)
    db.send("u", at(2), b | {"body": TOAST}, before=a | {"body": TOAST})
    db.send("u", at(3), b | {"title": "u", "body": TOAST}, before=b)
    orders.ingest()
    assert orders.rows("sku", "title", "body") == [("B", "u", "long")]


@pytest.mark.parametrize(
    "settings",
    [
        {"key": "code", "source": {"transform": "SELECT id, upper(region) AS code, title FROM source"}},
        {"partition_by": "region", "key_scope": "partition"},
    ],
    ids=["a key that a transform makes", "a partition that is part of the key"],
)
def test_whatever_the_key_is_made_of_may_move(orders, db, settings):
    orders.configure(**settings)
    rows = [{"id": 1, "region": region, "title": title} for region, title in (("eu", "a"), ("us", "b"), ("us", "c"))]
    for number, row in enumerate(rows, 1):
        db.send("u", wal(100 * number, number), row, before=rows[max(0, number - 2)])
        orders.ingest()
    assert orders.rows("title") == [("c",)]


def test_an_update_moves_the_row_even_if_the_key_is_the_messages_own(orders, spelt):
    db, row = spelt(), {"id": 3, "title": "a", "body": "long", "region": None}
    db.send("c", wal(100, 1), row)
    db.send("u", wal(200, 2), row | {"id": 6}, before=row)
    orders.ingest()
    assert orders.rows("id") == [(6,)]


def test_two_rows_may_swap_the_tables_key_in_one_transaction(orders, db):
    orders.configure(key="sku")
    rows = {(id, sku): {"id": id, "sku": sku} for id in (1, 2) for sku in "AB"}
    db.send("c", wal(10, 1), rows[1, "A"])
    db.send("c", wal(20, 2), rows[2, "B"])
    db.send("u", wal(30, 3), rows[1, "B"], before=rows[1, "A"])
    db.send("u", wal(40, 3, last_commit=30), rows[2, "A"], before=rows[2, "B"])
    orders.ingest()
    assert orders.rows("sku", "id") == [("A", 2), ("B", 1)]


def test_mysqls_placeholder_keeps_the_stored_value_and_is_never_given_another_rows(orders, spelt):
    db = spelt()
    for id in (1, 2, 3):
        db.send("c", binlog(1, 1, 100 + id, 1), {"id": id, "title": "a", "body": f"of {id}"})
    db.send("u", binlog(1, 1, 200, 2), {"id": 3, "title": "b", "body": TOAST})
    for id in (1, 2):
        db.change_key(binlog(1, 1, 300, 3), id, {"id": id + 10, "title": "b", "body": TOAST})
    orders.ingest()
    assert orders.rows("id", "body", "_lakewright_unavailable") == [
        (3, "of 3", None),
        (11, None, ["body"]),
        (12, None, ["body"]),
    ]


def shift(db, ids, second):
    """Send `SET id = id + 1`, for rows whose title is the key that they began with."""
    for step, (id, title) in enumerate(ids.items()):
        db.change_key(wal(100 * second + step, second, 100 * second), id, {"id": id + 1, "title": title})


@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("kind", ["copy_on_write", "merge_on_read"])
def test_a_deferrable_key_may_be_held_twice_within_a_transaction(orders, db, source, first, kind):
    orders.configure(source=source, type=kind)
    orders.topic.first = first
    for id in (1, 2):
        db.send("r", wal(50, 0), {"id": id, "title": str(id)})
    shift(db, {1: "1", 2: "2"}, second=1)
    orders.ingest()
    assert orders.rows("id", "title") == [(2, "1"), (3, "2")]
    shift(db, {1: "1", 2: "2"}, second=1)
    orders.ingest()
    assert orders.rows("id", "title") == [(2, "1"), (3, "2")]
    db.send("d", wal(200, 2), {"id": 2})
    orders.ingest()
    assert orders.rows("id") == [(3,)]


def test_key_changes_that_name_no_transaction_may_be_of_one(orders, db):
    for id in (1, 2):
        db.send("c", id, {"id": id, "title": str(id)})
    for id in (1, 2):
        db.change_key(10 * id, id, {"id": id + 1, "title": str(id)})
    orders.ingest()
    assert orders.rows("id", "title") == [(2, "1"), (3, "2")]


def test_oracle_may_hold_a_key_twice_within_a_transaction_that_takes_seconds(orders, db, source):
    orders.configure(source=source)
    for id in (1, 2):
        db.send("r", {"scn": "5", "ts_ms": NOON}, {"id": id, "title": str(id)})
    for id in (1, 2):
        place = {"scn": str(100 + id), "txId": "0a001b00c5030000", "ts_ms": NOON + 1000 * id}
        db.change_key(place, id, {"id": id + 1, "title": str(id)})
    orders.ingest()
    assert orders.rows("id", "title") == [(2, "1"), (3, "2")]
    db.send("d", {"scn": "200", "txId": "0a001b00c6030000", "ts_ms": NOON + 2000}, {"id": 2})
    orders.ingest()
    assert orders.rows("id") == [(3,)]


def test_a_row_may_be_inserted_before_the_one_with_its_key_is_deleted(orders, db):
    db.send("c", wal(50, 0), {"id": 1, "title": "old"})
    orders.ingest()
    db.send("c", wal(100, 1, 100), {"id": 1, "title": "new"})
    db.send("d", wal(101, 1, 100), {"id": 1, "title": "old"})
    orders.ingest()
    assert orders.rows("title") == [("new",)]


def test_a_row_that_changes_its_key_twice_in_a_transaction_leaves_nothing_behind(orders, db, source):
    orders.configure(source=source)
    db.send("r", wal(50, 0), {"id": 1, "title": "1"})
    shift(db, {1: "1", 2: "1"}, second=1)
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "1")]


def test_a_row_may_be_deleted_inserted_and_deleted_in_one_transaction(orders, db, source):
    orders.configure(source=source)
    db.send("r", wal(50, 0), {"id": 1})
    for step, op in enumerate("dcd"):
        db.send(op, wal(100 + step, 1, 100), {"id": 1})
    orders.ingest()
    assert orders.rows("id") == []


def test_a_key_that_gains_a_column_stops_the_source_until_the_table_has_that_key(orders, spelt):
    spelt().send("c", 10, {"id": 1, "title": "a", "body": "first"})
    orders.ingest()
    spelt(key_size=2).send("c", 20, {"id": 1, "title": "b", "body": "second"})
    with pytest.raises(lw.DataError, match=r"offset 1: the database's key is \(id, title\).*lakewright migrate"):
        orders.ingest()
    orders.migrate(lambda **path: spelt(key=["id", "title"], **path))
    orders.ingest()
    assert sorted(orders.rows("title", "body")) == [("a", "first"), ("b", "second")]


def test_a_part_of_the_databases_key_will_do_if_it_is_trusted(orders, spelt):
    spelt(key_size=2, source={"trust_key": True}).send("c", 10, {"id": 1, "title": "a"})
    orders.ingest()
    assert orders.rows("id") == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 8, 13, 23])
def test_random_transactions_on_a_deferrable_key_end_as_the_database_does(orders, db, seed):
    chance, rows = random.Random(seed), {id: str(id) for id in range(0, 9, 2)}
    orders.configure(source={"max_batch_rows": chance.choice([2, 5, 11])})
    for id, title in rows.items():
        db.send("r", wal(50, 0), {"id": id, "title": title})
    for second in range(1, 9):
        old = chance.sample(sorted(rows), chance.randint(1, len(rows)))
        new = chance.sample(sorted(set(range(9)) - (rows.keys() - old)), len(old))
        for step, (id, other) in enumerate(zip(old, new, strict=True)):
            place, row = wal(100 * second + step, second, 100 * second), {"id": other, "title": rows[id]}
            db.send("u", place, row) if id == other else db.change_key(place, id, row)
        rows = {id: rows[id] for id in rows.keys() - old} | {to: rows[id] for id, to in zip(old, new, strict=True)}
        if second % 2 == 0:
            orders.topic.first = chance.randrange(3)
            orders.ingest()
            assert orders.rows("id", "title") == sorted(rows.items())
