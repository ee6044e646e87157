"""What Debezium's messages do not say stops the source, or fails a check."""

import base64
import sqlite3
import time
from contextlib import closing
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.ingest.positions import move_source
from tests.sources.events import ORDER, Connector, binlog, field, wal

SHOP = {"database": {"url": "sqlite:///shop.db", "table": "orders"}}


def run_sql(orders, script):
    with closing(sqlite3.connect(orders.folder / "shop.db")) as connection:
        connection.executescript(script)


@pytest.mark.parametrize(("hours", "rows"), [(-1, [(1, "loaded")]), (1, [(1, "snapshot"), (2, "snapshot")])])
def test_of_a_load_and_the_first_snapshot_the_newer_stays(orders, db, hours, rows):
    run_sql(orders, "CREATE TABLE orders (id int PRIMARY KEY, title text); INSERT INTO orders VALUES (1, 'loaded')")
    orders.configure(initial_load=SHOP)
    orders.load()
    for id in (1, 2):
        db.send("r", {"lsn": 50, "ts_ms": int(time.time() + 3600 * hours) * 1000}, {"id": id, "title": "snapshot"})
    orders.ingest()
    assert orders.rows("id", "title") == rows


def test_a_snapshot_from_a_moment_before_the_load_is_older_than_it(orders, db):
    run_sql(orders, "CREATE TABLE orders (id int PRIMARY KEY, title text); INSERT INTO orders VALUES (1, 'loaded')")
    orders.configure(initial_load=SHOP)
    db.send("r", {"lsn": 50, "ts_ms": int(time.time() * 1000 - 2) | 1}, {"id": 1, "title": "snapshot"})
    orders.load()
    orders.ingest()
    assert orders.rows("title") == [("loaded",)]


@pytest.mark.parametrize(("again", "checks"), [(wal(500, 60), []), (wal(900, 60), ["log_gaps"])])
def test_a_snapshot_that_begins_again_before_any_change_fails_a_check(orders, db, again, checks):
    db.send("r", wal(500, 0), {"id": 3})
    orders.ingest()
    db.send("r", again, {"id": 6})
    orders.ingest()
    assert list(orders.failing()) == checks


@pytest.mark.parametrize("at_once", [True, False])
def test_a_column_that_is_added_with_a_default_fails_a_check_until_the_rows_are_checked(orders, spelt, at_once):
    spelt(ORDER[:1]).send("r", 50, {"id": 3})
    if not at_once:
        orders.ingest()
    db = spelt([ORDER[0], field("tier", "int32", optional=False, default=5)])
    db.send("c", 60, {"id": 6, "tier": 5})
    orders.ingest()
    assert "gained 'tier'" in orders.failing()["log_gaps"]
    db.send("r", None, {"id": 3, "tier": 5})
    orders.ingest()
    move_source(orders.config, None, "checked")
    db.send("c", 70, {"id": 9, "tier": 5})
    orders.ingest()
    assert (orders.rows("tier"), orders.failing()) == ([(5,)] * 3, {})


def test_a_column_that_has_no_default_or_was_only_empty_fails_no_check(orders):
    Connector(orders.topic).send("c", 10, {"id": 3, "title": None})
    orders.ingest()
    Connector(orders.topic).send("c", 20, {"id": 6, "title": "a"})
    Connector(orders.topic, "schema").send("c", 30, {"id": 9, "title": "b", "body": "c", "region": "eu"})
    orders.ingest()
    assert orders.failing() == {}


def test_a_generated_column_that_only_the_snapshot_has_fails_a_check(orders, spelt):
    spelt(ORDER[:3]).send("r", 50, {"id": 3, "title": "a", "body": "A"})
    spelt(ORDER[:2]).send("c", 60, {"id": 6, "title": "b"})
    orders.ingest()
    assert ["body" in cause for cause in orders.failing().values()] == [True]


@pytest.mark.parametrize(
    ("op", "place", "settings", "cause"),
    [
        ("r", wal(900, 2), {}, "second snapshot"),
        ("u", wal(100, 2), {}, "restore"),
        ("u", wal(900, 2), {"key": "title"}, "REPLICA IDENTITY FULL"),
        ("u", wal(900, 2), {"key": "title", "source": {"trust_key": True}}, None),
    ],
)
def test_rows_that_may_be_left_over_fail_a_check(orders, db, op, place, settings, cause):
    orders.configure(**settings)
    db.send("c", wal(500, 1), {"id": 3, "title": "a"})
    db.send(op, place, {"id": 3, "title": "b"})
    orders.ingest()
    assert cause in orders.failing()["log_gaps"] if cause else orders.failing() == {}


def test_a_failover_of_mysql_fails_no_check(orders, db):
    db.send("c", binlog(1, 412, 100, 1), {"id": 3})
    db.send("u", binlog(2, 2, 100, 2), {"id": 3})
    orders.ingest()
    assert orders.failing() == {}


@pytest.mark.parametrize("raw", [b"\x00\xff", b"abc"])
def test_bytes_in_hex_stop_the_source_until_that_is_declared(orders, spelt, raw):
    fields, columns = [ORDER[0], field("photo", "string")], {"photo": "binary"}
    spelt(fields, columns=columns).send("c", 10, {"id": 1, "photo": raw.hex()})
    with pytest.raises(lw.ConfigError, match=r"'photo'.*binary_encoding: hex"):
        orders.ingest()
    spelt(fields, columns=columns, source={"binary_encoding": "hex"})
    orders.ingest()
    assert orders.rows("photo") == [(raw,)]


def unscaled(number):
    return base64.b64encode(number.to_bytes(3)).decode()


def test_without_schemas_a_scale_that_grows_in_the_database_stops_the_source(orders, db):
    run_sql(orders, "CREATE TABLE orders (id int PRIMARY KEY, price decimal(12,2)); INSERT INTO orders VALUES (1, 1)")
    orders.configure(initial_load=SHOP)
    orders.load()
    db.send("c", 10, {"id": 2, "price": unscaled(712)})
    orders.ingest()
    run_sql(orders, "DROP TABLE orders; CREATE TABLE orders (id int PRIMARY KEY, price decimal(14,4))")
    db.send("c", 20, {"id": 3, "price": unscaled(71234)})
    with pytest.raises(lw.ConfigError, match=r"'price' has the scale 4 .*decimal\(14,4\)"):
        orders.ingest()
    orders.configure(initial_load=SHOP, columns={"price": "decimal(14,4)"})
    orders.ingest()
    assert orders.rows("price") == [(1,), (Decimal("7.12"),), (Decimal("7.1234"),)]


def test_without_schemas_or_a_database_a_scale_must_be_declared(orders, db):
    pq.write_table(pa.table({"id": [1], "price": [Decimal("9999.99")]}), orders.folder / "export.parquet")
    orders.configure(initial_load={"files": "export.parquet"})
    orders.load()
    db.send("c", 10, {"id": 2, "price": unscaled(71234)})
    with pytest.raises(lw.ConfigError, match=r"'price'.*declare it"):
        orders.ingest()


@pytest.mark.parametrize("name", ["due", "shipped", "x"])
def test_without_schemas_days_near_the_present_stop_the_source_whatever_their_name(orders, db, name):
    db.send("c", 10, {"id": 1, name: 20149})
    with pytest.raises(lw.ConfigError, match=f"'{name}' holds numbers that look like a date"):
        orders.ingest()
    orders.configure(columns={name: "date"})
    orders.ingest()
    assert orders.rows(name) == [(date(2025, 3, 2),)]


def test_an_integer_that_becomes_text_keeps_the_exact_texts(orders, spelt):
    spelt([ORDER[0], field("phone", "int64")]).send("c", 10, {"id": 0, "phone": 4755512})
    orders.ingest()
    db, texts = spelt([ORDER[0], field("phone", "string")]), ["+4755512", "12E3", "N/A"]
    for id, text in enumerate(texts, 1):
        db.send("c", 10 + id, {"id": id, "phone": text})
    orders.ingest()
    assert [phone for _, phone in orders.rows("id", "phone")] == ["4755512", *texts]


def test_without_schemas_a_price_that_could_be_a_code_stops_the_source(orders, db):
    db.send("c", 10, {"id": 1, "code": unscaled(71234), "cost": "free", "fee": "1250", "unit_price": unscaled(71234)})
    with pytest.raises(lw.ConfigError, match="'unit_price' holds what looks like base64"):
        orders.ingest()
    orders.configure(columns={"unit_price": "decimal(14,4)"})
    orders.ingest()
    assert orders.rows("code", "cost", "fee", "unit_price") == [("ARZC", "free", "1250", Decimal("7.1234"))]
