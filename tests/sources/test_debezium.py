"""Debezium's events in a table, in each spelling, whichever partition is read first and however batches fall."""

import gc
import json
import random
import sqlite3
import traceback
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.cdc.unchanged import fill_unchanged
from lakewright.sources.kafka.source import KafkaSource
from lakewright.sources.source import SourceContext, Subscription
from tests.sources.events import ORDER, TOAST, Connector, array, decimal, field

FLAG = "_lakewright_unavailable"
ONE_BY_ONE = {"max_batch_rows": 1}


def export(orders, rows, **settings):
    pq.write_table(pa.Table.from_pylist(rows), orders.folder / "export.parquet")
    orders.configure(initial_load={"files": "export.parquet"}, **settings)


def test_the_table_follows_snapshots_inserts_updates_and_deletes(orders, spelt):
    db = spelt()
    for id in (1, 2, 3):
        db.send("r", 500, {"id": id, "title": "snapshot"})
    db.send("u", 400, {"id": 1, "title": "open across the snapshot"})
    db.send("d", 600, {"id": 2})
    db.send("c", 550, {"id": 5, "title": 'lower than the "last",\nof another key'})
    orders.ingest()
    assert orders.rows("id", "title", "_lakewright_position") == [
        (1, "open across the snapshot", 400),
        (3, "snapshot", 0),
        (5, 'lower than the "last",\nof another key', 550),
    ]


def test_a_batch_of_tombstones_only_moves_the_checkpoint(orders, db):
    orders.configure(source=ONE_BY_ONE)
    orders.topic.send(None, key={"id": 9})
    db.send("c", 10, {"id": 3})
    db.send("d", 20, {"id": 3})
    db.send("c", 30, {"id": 6})
    assert len(orders.ingest()) == 5
    assert (orders.rows("id"), orders.offsets) == ([(6,)], [5, 0, 0])


def test_a_tombstone_deletes_its_key_if_compaction_has_taken_the_delete(orders, spelt):
    db = spelt()
    db.send("c", 10, {"id": 3, "title": "a"})
    db.send("c", 11, {"id": 6, "title": "b"})
    orders.ingest()
    db.send("d", 20, {"id": 3})
    orders.topic.compact_away(0, 2)
    orders.ingest()
    assert orders.rows("id") == [(6,)]
    db.send("c", 30, {"id": 3, "title": "again"})
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "again"), (6, "b")]


def test_changes_that_are_sent_again_undo_nothing(orders, db):
    db.send("c", 10, {"id": 1, "title": "a"})
    db.send("c", 11, {"id": 2, "title": "a"})
    db.send("u", 20, {"id": 1, "title": "b"})
    db.send("d", 21, {"id": 2})
    orders.ingest()
    orders.table.maintenance.compact()
    db.send("c", 10, {"id": 1, "title": "a"})
    db.send("c", 11, {"id": 2, "title": "a"})
    orders.ingest()
    assert orders.rows("id", "title") == [(1, "b")]


def test_a_key_that_went_to_another_partition_with_schemas_keeps_its_order(orders, db, source):
    orders.configure(source=source)
    db.send("r", 500, {"id": 1, "title": "snapshot"}, partition=2)
    Connector(orders.topic, "schema").send("u", 400, {"id": 1, "title": "changed"}, partition=0)
    orders.ingest()
    assert orders.rows("title") == [("changed",)]


@pytest.mark.parametrize("lsn", [900, None], ids=["blocking", "incremental"])
def test_a_later_snapshot_replaces_rows_and_yields_to_a_transaction_open_across_it(orders, db, source, lsn):
    orders.configure(source=source)
    db.send("c", 100, {"id": 3, "title": "stale"})
    db.send("c", 200, {"id": 6, "title": "stale"})
    db.send("d", 300, {"id": 9})
    for id in (3, 6, 9, 12):
        db.send("r", lsn, {"id": id, "title": "snapshot"})
    db.send("u", 250, {"id": 6, "title": "open"})
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "snapshot"), (6, "open"), (9, "snapshot"), (12, "snapshot")]


@pytest.mark.parametrize("places", [[(7, 95), (7, 410)], [(999_999, 4_000_000_000), (1_000_000, 4)]])
def test_binlog_positions_compare_as_numbers(orders, spelt, source, places):
    db = spelt(source=source)
    events = [
        ({"file": f"mysql-bin.{file:06}", "pos": pos}, title) for (file, pos), title in zip(places, "ab", strict=True)
    ]
    for place, title in [*events, events[0]]:
        db.send("u", place, {"id": 1, "title": title})
    orders.ingest()
    assert orders.rows("title") == [("b",)]


def test_rows_of_one_position_keep_their_order(orders, db):
    for title in "abc":
        db.send("u", {"file": "binlog.000001", "pos": 4}, {"id": 1, "title": title})
    orders.ingest()
    assert orders.rows("title") == [("c",)]


CREATED = [field("id", "int64"), field("created", "int64", "io.debezium.time.MicroTimestamp"), field("title", "string")]


@pytest.mark.parametrize("ordering", [{}, {"ordering": "created"}], ids=["position", "own ordering"])
def test_a_delete_with_zeros_beside_its_key_finds_its_row(orders, spelt, ordering):
    db = spelt(CREATED, partition_by="day(created)", columns={"created": "timestamp"}, **ordering)
    db.send("c", 100, {"id": 4, "created": 1740898805123456, "title": "a"})
    orders.ingest()
    db.send("d", 200, {"id": 4, "created": 0, "title": ""})
    orders.ingest()
    assert orders.rows("id") == []
    assert {each.partition for each in orders.table.file_slices()} == {"created_day=2025-03-02"}


def test_a_delete_passes_a_filter_on_a_column_that_it_has_only_a_default_for(orders, db):
    orders.configure(source={"transform": "SELECT id, upper(title) AS title FROM source WHERE region = 'eu'"})
    db.send("c", 10, {"id": 1, "title": "a", "region": "eu"})
    db.send("c", 11, {"id": 2, "title": "b", "region": "eu"})
    db.send("d", 20, {"id": 1, "title": "", "region": "the default"})
    orders.ingest()
    assert orders.rows("id", "title") == [(2, "B")]


def test_keys_that_are_unique_only_in_a_partition_need_the_whole_deleted_row(orders, db):
    orders.configure(partition_by="region", key_scope="partition")
    for id in (1, 2):
        db.send("c", id, {"id": id, "title": "a", "region": "eu"})
    db.send("d", 20, {"id": 1, "title": "a", "region": "eu"})
    orders.ingest()
    assert orders.rows("id") == [(2,)]
    db.send("d", 30, {"id": 2, "title": "", "region": ""})
    with pytest.raises(lw.DataError, match="REPLICA IDENTITY FULL"):
        orders.ingest()


LARGE = [*ORDER, field("blob", "bytes"), array("words", "string"), array("numbers", "int32")]
STORED = {"body": "long", "blob": b"\0\xff", "words": ["a", None], "numbers": [1, 2]}
LEFT_OUT = {"body": TOAST, "blob": TOAST.encode(), "words": [TOAST], "numbers": list(TOAST.encode())}


@pytest.mark.parametrize("version", [6, 9])
def test_unchanged_large_values_are_kept_through_updates_moves_and_key_changes(orders, spelt, source, version):
    db = spelt(LARGE, source=source, partition_by="region", columns={"blob": "binary"}, version=version)
    db.send("c", 10, {"id": 1, "title": "a", "region": "eu", **STORED})
    db.send("u", 20, {"id": 1, "title": "b", "region": "us", **LEFT_OUT})
    db.change_key(30, 1, {"id": 3, "title": "c", "region": "us", **LEFT_OUT})
    db.send("u", 40, {"id": 3, "title": "d", "region": "us", **LEFT_OUT, "numbers": None})
    orders.ingest()
    assert orders.rows("id") == [(3,)]
    assert orders.row(3) == {"id": 3, "title": "d", "region": "us", **STORED, "numbers": None}
    assert FLAG not in orders.table.schema.names


def test_with_no_earlier_row_a_large_value_is_null_and_flagged_until_it_comes(orders, spelt):
    db = spelt()
    db.send("u", 20, {"id": 1, "title": "b", "body": TOAST})
    orders.ingest()
    db.send("u", 30, {"id": 1, "title": "c", "body": TOAST})
    orders.ingest()
    assert orders.rows("title", "body", FLAG) == [("c", None, ["body"])]
    db.send("u", 40, {"id": 1, "title": "d", "body": "new"})
    orders.ingest()
    assert orders.rows("title", "body", FLAG) == [("d", "new", None)]


@pytest.mark.parametrize("merge", [{}, {"merge": "commit_time"}], ids=["position", "commit_time"])
def test_a_late_load_brings_a_flagged_value_and_nothing_else(orders, db, merge):
    export(orders, [{"id": id, "title": "old", "Body": "loaded"} for id in (1, 2, 3)], **merge)
    db.send("u", 20, {"id": 1, "title": "new", "body": TOAST})
    db.send("d", 30, {"id": 2})
    orders.ingest()
    orders.load()
    assert orders.rows("id", "title", "Body", FLAG) == [(1, "new", "loaded", None), (3, "old", "loaded", None)]


def test_a_transform_that_works_on_a_left_out_value_stops_the_source(orders, db):
    db.send("c", 10, {"id": 1, "title": "a", "body": "long"})
    db.send("u", 20, {"id": 1, "title": "b", "body": TOAST})
    for query in ("SELECT id, length(body) AS size FROM source", "SELECT * RENAME (body AS text) FROM source"):
        orders.configure(source={"transform": query})
        with pytest.raises(lw.ConfigError, match="'body'"):
            orders.ingest()
    orders.configure(source={"transform": "SELECT id, upper(title) AS title, body FROM source"})
    orders.ingest()
    assert orders.rows("title", "body") == [("B", "long")]


def test_half_a_key_change_waits_for_its_other_half_but_not_for_ever(orders, db):
    newkey, oldkey = [("__debezium.newkey", b"{}")], [("__debezium.oldkey", b"{}")]
    db.send("c", 10, {"id": 1, "body": "long"})
    db.send("c", 11, {"id": 4, "body": "long"})
    db.send("d", 15, {"id": 4}, headers=newkey)  # an hour old, so its insert is lost
    db.send("d", 20, {"id": 1}, headers=newkey, fresh=True)
    orders.ingest()
    assert (orders.rows("id"), orders.ingest()) == ([(1,)], [])
    db.send("c", 20, {"id": 2, "body": TOAST}, headers=oldkey, fresh=True)
    orders.ingest()
    assert orders.rows("id", "body") == [(2, "long")]


@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_truncate_removes_older_rows_whichever_partition_is_read_first(orders, db, source, first):
    orders.configure(source=source, partition_by="region")
    orders.topic.first = first
    for id in (1, 2, 3):
        db.send("r", 50, {"id": id, "title": "before", "region": "eu"})
    db.send("c", 90, {"id": 5, "title": "before", "region": "us"})
    db.send("t", 100, partition=1)
    db.send("c", 110, {"id": 3, "title": "after", "region": "us"})
    db.send("c", 120, {"id": 4, "title": "after", "region": "us"})
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "after"), (4, "after")]
    assert list(orders.table.checkpoints()) == ["cdc"]


@pytest.mark.parametrize(
    "settings", [{}, {"merge": "commit_time"}, {"ordering": "title", "columns": {"title": "string"}}]
)
@pytest.mark.parametrize("load_first", [True, False])
def test_a_truncate_removes_a_load_that_came_before_and_keeps_out_a_late_one(orders, db, settings, load_first):
    export(orders, [{"id": 1, "title": "a"}], **settings)
    if load_first:
        orders.load()
    db.send("t", 100, partition=1)
    db.send("c", 110, {"id": 2, "title": "b"})
    orders.ingest()
    orders.table.maintenance.compact()
    orders.load()
    assert orders.rows("id") == [(2,)]


def test_a_truncate_never_removes_another_sources_rows(orders, db):
    others = {"other": {"kafka": {"bootstrap_servers": "127.0.0.1:1", "topic": "b"}, "format": "debezium"}}
    db.send("c", 10, {"id": 1})
    db.send("t", 100, partition=1)
    orders.configure(others=others)
    with pytest.raises(lw.ConfigError, match="truncates: ignore"):
        orders.ingest()
    orders.configure(kafka={"truncates": "ignore"})
    orders.ingest()
    assert orders.rows("id") == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_history_ends_as_the_database_does(orders, db, seed):
    chance, rows, lsn = random.Random(seed), {}, 0
    orders.configure(
        source={"max_batch_rows": chance.choice([4, 9, 25])}, type=["copy_on_write", "merge_on_read"][seed % 2]
    )
    for lsn in range(1, 70):
        id, other, title = chance.randrange(8), chance.randrange(8), str(lsn)
        if chance.random() < 0.02:
            db.send("t", lsn, partition=chance.randrange(3))
            rows.clear()
        elif id not in rows or chance.random() < 0.15:
            db.send("u" if id in rows else "c", lsn, {"id": id, "title": title, "body": f"body {lsn}"})
            rows[id] = (title, f"body {lsn}")
        elif other not in rows:
            db.change_key(lsn, id, {"id": other, "title": title, "body": TOAST})
            rows[other] = (title, rows.pop(id)[1])
        elif chance.random() < 0.3:
            db.send("d", lsn, {"id": id})
            del rows[id]
        else:
            db.send("u", lsn, {"id": id, "title": title, "body": TOAST})
            rows[id] = (title, rows[id][1])
        if lsn % 23 == 0:
            orders.topic.first = chance.randrange(3)
            orders.ingest()
            assert orders.rows("id", "title", "body") == sorted((id, *row) for id, row in rows.items())


_TIME, _MOMENT = "io.debezium.time.", datetime(2025, 3, 2, 7, 0, 5, 123456, tzinfo=UTC)
_VARIABLE = ("struct", "io.debezium.data.VariableScaleDecimal")
_PARTS = [field("scale", "int32"), field("value", "bytes")]
# Each column: its field, the type to declare without a schema, then what is sent and what is stored.
TYPES = [
    (decimal("price", 12, 2), "decimal(12,2)", b"\x01\xe2\x40", Decimal("1234.56")),
    (decimal("debt", 38, 0), "decimal(38,0)", (1 - 10**38).to_bytes(16, signed=True), Decimal(1 - 10**38)),
    (field("ratio", *_VARIABLE, fields=_PARTS), None, {"scale": 9, "value": b"\x83"}, "-0.000000125"),
    (field("vast", *_VARIABLE, fields=_PARTS), None, {"scale": 1, "value": (10**90 + 5).to_bytes(40)}, f"{10**89}.5"),
    (field("day", "int32", f"{_TIME}Date"), "date", 20149, date(2025, 3, 2)),
    (field("never", "int32", f"{_TIME}Date"), "date", 2146033979, date.max),
    (field("micros", "int64", f"{_TIME}MicroTimestamp"), "timestamp", 1740898805123456, _MOMENT),
    (field("endless", "int64", f"{_TIME}MicroTimestamp"), "timestamp", 2**63 - 1, datetime.max.replace(tzinfo=UTC)),
    (field("zoned", "string", f"{_TIME}ZonedTimestamp"), None, "2025-03-02T07:00:05.123456Z", _MOMENT),
    (field("always", "string", f"{_TIME}ZonedTimestamp"), "timestamp", "-infinity", datetime.min.replace(tzinfo=UTC)),
    (field("document", "string", "io.debezium.data.Json"), None, '{"a": "é"}', '{"a": "é"}'),
    (field("uuid", "string", "io.debezium.data.Uuid"), None, *["191d50d4-57ff-4709-9400-304132c9d4ea"] * 2),
    (field("code", "string"), None, "01234", "01234"),
    (field("looks_like_a_day", "string"), None, "01/03/2026", "01/03/2026"),
    (field("blob", "bytes"), "binary", b"\0\xff", b"\0\xff"),
    (field("real", "double"), None, 1.5, 1.5),
    (field("flag", "boolean"), None, False, False),
    (array("days", "int32", f"{_TIME}Date"), "list<date>", [20149, None], [date(2025, 3, 2), None]),
    (array("grid", "int32"), "list<int32>", [None, None], [None, None]),
]  # fmt: skip


def test_logical_types_are_stored_as_what_they_mean(orders, spelt):
    declared = {
        each["field"]: kind for each, kind, *_ in TYPES if kind and not (spelt.has_schema and kind != "timestamp")
    }
    db = spelt([ORDER[0], *(each for each, *_ in TYPES)], columns=declared)
    db.send("c", 10, {"id": 1} | {each["field"]: sent for each, _, sent, _ in TYPES})
    db.send("c", 20, {"id": 2})
    orders.ingest()
    assert orders.row(1) == {"id": 1} | {each["field"]: stored for each, _, _, stored in TYPES}
    assert set(orders.row(2).values()) == {2, None}


def test_milliseconds_are_never_taken_for_microseconds(orders, spelt):
    fields, settings = [ORDER[0], field("at", "int64", f"{_TIME}Timestamp")], {"columns": {"at": "timestamp"}}
    spelt(fields, **settings).send("c", 10, {"id": 1, "at": 1740898805123})
    if not spelt.has_schema:
        with pytest.raises(lw.ConfigError, match=r"'at'.*epoch_ms"):
            orders.ingest()
        orders.configure(source={"time_formats": {"at": "epoch_ms"}}, **settings)
    orders.ingest()
    assert orders.row(1)["at"] == _MOMENT.replace(microsecond=123000)


def test_without_schemas_the_loads_types_say_what_numbers_and_base64_mean(orders, db):
    with closing(sqlite3.connect(orders.folder / "shop.db")) as connection:  # it confirms the scale
        connection.execute("CREATE TABLE orders (id int PRIMARY KEY, price decimal(6,2), day date)")
    verify = {"database": {"url": "sqlite:///shop.db", "table": "orders"}}
    export(orders, [{"id": 1, "price": Decimal("9999.99"), "day": date(2020, 1, 1)}], verify=verify)
    db.send("c", 10, {"id": 2, "price": "AeJA", "day": 20149})
    orders.ingest()
    db.send("c", 20, {"id": 3, "price": "12.50", "day": 0})
    orders.ingest()
    assert orders.rows("price", "day") == [(Decimal("12.50"), date(1970, 1, 1)), (Decimal("1234.56"), date(2025, 3, 2))]


def test_an_added_column_shares_a_batch_with_older_messages(orders, spelt):
    spelt().send("c", 10, {"id": 3, "title": "a"})
    orders.ingest()
    old, new = spelt(), spelt([*ORDER, field("tier", "int32")])
    old.send("c", 20, {"id": 6, "title": "b"})
    new.send("c", 30, {"id": 9, "title": "c", "tier": 7})
    orders.ingest()
    assert orders.rows("id", "tier") == [(3, None), (6, None), (9, 7)]


def test_a_schema_may_follow_its_payload_or_be_null(orders):
    message = json.loads(Connector(orders.topic, "schema", columns=CREATED).value(None))
    for id, schema in ((1, message["schema"]), (2, None)):
        payload = {"after": {"id": id, "created": 1740898805123456}, "source": {"lsn": id}, "op": "c"}
        orders.topic.send({"payload": payload, "schema": schema})
        orders.ingest()
    assert orders.rows("id", "created") == [(id, _MOMENT.replace(tzinfo=None)) for id in (1, 2)]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"{nope", "not valid JSON"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"\0\0\0\0\1x", "schema_registry"),
        ({"id": 7}, "not a Debezium change event"),
        ({"op": "c", "after": None, "source": {"lsn": 5}}, "not a Debezium change event"),
        ({"op": "c", "after": {"id": 7}, "source": {"lsn": "soon"}}, "neither"),
        ({"op": "c", "after": {"id": None}, "source": {"lsn": 5}}, "'id' is null"),
        ({"op": "c", "after": {"id": "seven"}, "source": {"lsn": 5}}, "'id'"),
        ({"schema": {"type": "odd"}, "payload": {}}, "not one of Kafka Connect's"),
        (b'{"op":"c","source":{"lsn":5},"after":{"id":7,"a":%b}}' % (b"[" * 100_000 + b"]" * 100_000), "32 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_set_aside_whole_and_its_neighbours_are_stored(orders, db, message, reason):
    db.send("c", 1, {"id": 3})
    orders.ingest()
    db.send("c", 2, {"id": 6})
    orders.topic.send(message)
    db.send("c", 9, {"id": 9})
    orders.ingest()
    [rejected] = orders.quarantined()
    assert reason in rejected.reason
    assert (rejected.position, rejected.raw) == ("shop.orders, partition 0, offset 2", orders.topic.logs[0][2].value())
    assert orders.rows("id") == [(3,), (6,), (9,)]


@pytest.mark.parametrize(
    ("name", "sent", "meant", "plain"),
    [
        ("price", "AeJA", "decimal(12,2)", "string"),
        ("price", "fQ==", "decimal(12,2)", "string"),
        ("due_date", 20149, "date", "int64"),
        ("createdAt", 1740898805123456, "timestamp", "int64"),
        ("paid_on", 1740898805123, "timestamp", "int64"),
    ],
)
@pytest.mark.parametrize("is_added", [False, True])
def test_without_schemas_an_undeclared_decimal_or_time_stops_the_source(orders, db, name, sent, meant, plain, is_added):
    if is_added:
        db.send("c", 10, {"id": 1})
        orders.ingest()
    db.send("c", 20, {"id": 2, name: sent})
    with pytest.raises(lw.ConfigError, match=rf"'{name}' holds .*look.*`columns`.*{meant.partition('(')[0]}.*{plain}"):
        orders.ingest()
    orders.configure(columns={name: plain})
    orders.ingest()
    assert orders.row(2)[name] == sent


def test_without_schemas_words_and_counts_need_no_declaration(orders, db):
    row = {"id": 20149, "status": "paid", "city": "Oslo", "code": "AB12", "day": 31, "lifetime_value": 20149, "at": 0}
    db.send("c", 10, row)
    orders.ingest()
    assert orders.row(20149) == row


def test_without_schemas_a_column_that_the_load_lacks_is_not_taken_for_text(orders, db):
    export(orders, [{"id": 1}])
    db.send("c", 10, {"id": 2, "price": "AeJA"})
    orders.load()
    with pytest.raises(lw.ConfigError, match="'price'"):
        orders.ingest()


@pytest.mark.parametrize("by", ["a change", "the load"])
def test_under_partial_the_flag_goes_when_the_value_comes(orders, db, by):
    export(orders, [{"id": 1, "body": "long", "region": None}], merge="partial")
    db.send("u", 20, {"id": 1, "title": "b", "body": TOAST, "region": TOAST})
    orders.ingest()
    if by == "the load":
        orders.load()
    else:
        db.send("u", 30, {"id": 1, "title": "b", "body": "long", "region": TOAST})
        orders.ingest()
    assert orders.rows("body", FLAG) == [("long", ["region"])]
    db.send("u", 40, {"id": 1, "title": "c", "body": "new", "region": "eu"})
    orders.ingest()
    assert orders.rows("body", FLAG) == [("new", None)]


def test_a_key_change_takes_nothing_from_a_loaded_row_that_reused_its_old_key(orders, db, source):
    export(orders, [{"id": 1, "body": "another row's"}, {"id": 2, "body": "moved"}], source=source)
    db.change_key(10, 1, {"id": 2, "body": TOAST})
    db.send("c", 20, {"id": 1, "body": "another row's"})
    orders.load()
    orders.ingest()
    assert orders.rows("id", "body") == [(1, "another row's"), (2, "moved")]


def test_large_values_that_outgrow_the_memory_budget_are_filled_in_a_part_at_a_time(orders, db, monkeypatch):
    bodies, sizes = {id: f"{id:02}" * 5_000 for id in range(40)}, []
    orders.configure(memory_budget="256KiB")
    for id, body in bodies.items():
        db.send("c", 1 + id, {"id": id, "body": body})
    orders.ingest()
    for lsn in range(100, 300):
        db.send("u", lsn, {"id": lsn % 40 if lsn < 140 else 0, "body": TOAST})
    db.change_key(300, 7, {"id": 50, "body": TOAST})
    db.change_key(301, 50, {"id": 51, "body": TOAST})
    bodies[51] = bodies.pop(7)

    def measured(*arguments):
        sizes.append((rows := fill_unchanged(*arguments)).nbytes)
        return rows

    monkeypatch.setattr("lakewright.cdc.apply.fill_unchanged", measured)
    assert len(orders.ingest()) == 1
    assert orders.rows("id", "body") == sorted(bodies.items())
    assert max(sizes) < 200_000


def test_topics_that_are_read_at_once_share_their_memory(orders, db, monkeypatch):
    monkeypatch.setattr("lakewright.sources.kafka.source._ROWS", 64)
    for id in range(100):
        db.send("c", 1 + id, {"id": id})
    context, subscription = SourceContext(), Subscription("orders")
    sources = [KafkaSource(orders.config.sources["cdc"], context) for _ in range(9)]

    def size(batch):
        return sum(json.loads(batch.checkpoint.text)["offsets"].values())

    gc.collect()
    held = [source.next_batch(subscription) for source in sources[1:]]
    assert list(map(size, held)) == [64, 22, 7, 2, 1, 1, 1, 1]
    del held
    assert size(sources[0].next_batch(subscription)) == 64


@pytest.mark.parametrize("spelling", ["bare", "schema"])
@pytest.mark.parametrize("column", [field("n", "int64"), decimal("n", 9, 2), array("n", "int64")], ids=range(3))
def test_the_error_for_a_message_that_cannot_be_decoded_quotes_no_value(orders, topic, spelling, column):
    declared = {"int64": "int64", "bytes": "decimal(9,2)", "array": "list<int64>"}[column["type"]]
    orders.configure(source={"max_bad_share": 0}, columns={"n": declared})
    Connector(topic, spelling, columns=[field("id", "int64"), column]).send("c", 10, {"id": 1, "n": "card 4111"})
    with pytest.raises(lw.DataError, match=r"offset 0.*column 'n'") as refusal:
        orders.ingest()
    assert "4111" not in "".join(traceback.format_exception(refusal.value, limit=0))


def test_a_tombstone_is_no_second_delete_when_it_is_decoded_apart_from_the_first(orders, db, monkeypatch):
    monkeypatch.setattr("lakewright.sources.kafka.reading._FIRST_RUN_ROWS", 3)
    db.send("c", 10, {"id": 3})
    db.send("c", 11, {"id": 6})
    db.send("d", 20, {"id": 3})
    assert ([batch.rows for batch in orders.ingest()], orders.rows("id")) == ([3], [(6,)])


def test_a_payload_is_found_wherever_it_stands_beside_its_schema(orders, topic):
    orders.configure(source={"max_bad_share": 1})
    convert = Connector(topic, "schema").value
    sent = [json.loads(convert({"op": "c", "source": {"lsn": id}, "after": {"id": id}})) for id in (1, 2, 3, 4)]
    cut_short = json.dumps(sent[3]).encode()[:-1]
    for value in (sent[0], sent[1] | {"more": {}}, dict(reversed(sent[2].items())), cut_short):
        topic.send(value)
    topic.send(sent[0] | {"payload": None})
    orders.ingest()
    assert orders.rows("id") == [(1,), (2,), (3,)]
    assert [(each.raw, each.reason) for each in orders.quarantined()] == [(cut_short, "it is not valid JSON")]
