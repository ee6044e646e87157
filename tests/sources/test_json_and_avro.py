"""Messages that are rows: JSON objects, and Avro records with a schema registry."""

import base64
import socket
import traceback
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

import lakewright as lw
from lakewright.ingest.quarantine.replay import replay_quarantine
from tests.s3.server import free_port


def record(name="Order", **fields):
    members = [
        kind | {"name": field} if "default" in kind else {"name": field, "type": kind} for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "fields": members}


@pytest.fixture
def json_orders(orders):
    orders.configure("json")
    return orders


@pytest.fixture
def avro_orders(orders, registry):
    orders.configure("avro", {"schema_registry": registry.url})
    return orders


def test_json_messages_give_the_rows_that_a_file_would(json_orders, topic):
    topic.send(b'{\n  "id": 1, "Zip Code": "01234", "at": "2026-03-01T15:30:00+05:30", "tags": [{"n": 1}]\n}')
    topic.send(None, key=b"1")
    topic.send(b'{"id": 2, "serial": 12345678901234567890, "exact": 0.12345678901234567}')
    json_orders.ingest()
    assert json_orders.rows("id", "Zip_Code", "at", "tags", "serial", "exact") == [
        (1, "01234", datetime(2026, 3, 1, 10, tzinfo=UTC), [{"n": 1}], None, None),
        (2, None, None, None, "12345678901234567890", Decimal("0.12345678901234567")),
    ]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"", "not valid JSON"),
        (b'{"id": 7}{"id": 8}', "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"id": 7, "note": "\xed\xa0\x80"}', "not UTF-8"),
        (b'{"id": 7, "ID": 8}', "same column"),
        (b'{"id": "seven"}', "'id'"),
        (b'{"id": 7, "address": 5}', "'address'"),
        (b'{"id": 7, "a": %b}' % (b"[" * 100_000 + b"]" * 100_000), "32 deep"),
        (b'{"id": 7, "a": "%b"}' % (b"x" * 2**24), "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_json_message_is_set_aside_and_its_neighbours_are_stored(json_orders, topic, message, reason):
    topic.send({"id": 1, "address": {"city": "a"}})
    json_orders.ingest()
    for value in ({"id": 2, "address": {"city": "[{" * 40}}, message, {"id": 3, "address": {"city": "é"}}):
        topic.send(value)
    json_orders.ingest()
    [rejected] = json_orders.quarantined()
    assert (reason in rejected.reason, rejected.raw == message) == (True, True), rejected.reason
    assert (json_orders.rows("id"), json_orders.offsets) == ([(1,), (2,), (3,)], [4, 0, 0])


def test_a_topic_that_is_mostly_bad_stops_the_source(json_orders, topic):
    topic.send({"id": 1})
    json_orders.ingest()
    for _ in range(20):
        topic.send(b"id,title")
    with pytest.raises(lw.DataError, match=r"offset 1.*not valid JSON"):
        json_orders.ingest()
    assert json_orders.offsets == [1, 0, 0]


def test_a_new_table_says_why_no_message_is_a_row(json_orders, topic):
    topic.send(b"id,title")
    with pytest.raises(lw.DataError, match="not valid JSON"):
        json_orders.ingest()


def test_a_replayed_message_does_not_overwrite_a_later_one(orders, topic):
    orders.configure("json", columns={"count": "int64"})
    for id, count in ((1, 1), (2, "1,000"), (3, "2,000")):
        topic.send({"id": id, "count": count})
    orders.ingest()
    topic.send({"id": 3, "count": 5})
    orders.ingest()
    query = "SELECT id, replace(count, ',', '')::BIGINT AS count FROM source"
    orders.configure("json", source={"transform": query, "columns": {"count": "string"}}, columns={"count": "int64"})
    replay_quarantine(orders.config)
    assert (orders.rows("id", "count"), orders.quarantined()) == ([(1, 1), (2, 1000), (3, 5)], [])


@pytest.mark.parametrize("first", ["same batch", "stored", "compacted", "deleted"])
def test_a_key_in_two_partitions_stops_a_table_that_has_only_offsets_to_go_by(orders, topic, first):
    settings = {"format": "json", "delete_marker": "gone"}
    orders.configure(**settings)
    topic.send({"id": "k-7", "title": "a"}, partition=2)
    if first != "same batch":
        orders.ingest()
        topic.send({"id": "k-7", "title": "a", "gone": first == "deleted"}, partition=2)
        orders.ingest()
    if first == "compacted":
        orders.table.maintenance.compact()
    topic.first = 2
    topic.send({"id": "k-7", "title": "b"}, partition=1)
    with pytest.raises(lw.DataError, match="a key is in partition 2 and in partition 1") as refusal:
        orders.ingest()
    assert refusal.value.values == "key 'k-7'"

    orders.configure(kafka={"keys_may_move": True}, **settings)
    orders.ingest()
    assert orders.rows("title") == [("b",)]


def test_with_an_ordering_column_a_key_may_be_in_any_partition(orders, topic):
    orders.configure("json", ordering="seq")
    topic.send({"id": 1, "seq": 2}, partition=0)
    topic.send({"id": 1, "seq": 1}, partition=1)
    orders.ingest()
    assert orders.rows("seq") == [(2,)]


@pytest.mark.parametrize("tier", [{"type": ["null", "boolean"], "default": None}, {"type": "boolean", "default": True}])
def test_each_avro_message_is_decoded_by_its_own_schema(avro_orders, topic, registry, tier):
    old = registry.register(record(id="long", name_="string"))
    new = registry.register(record(tier=tier, name_="string", id="long"))
    topic.send(old({"id": 1, "name_": "a"}))
    topic.send(new({"id": 2, "name_": "first", "tier": True}))
    topic.send(old({"id": 2, "name_": "second"}))
    topic.send(new({"id": 3, "name_": "c", "tier": False}))
    avro_orders.ingest()
    assert avro_orders.rows("id", "name_", "tier") == [(1, "a", None), (2, "second", True), (3, "c", False)]
    assert registry.requests == ["/schemas/ids/1", "/schemas/ids/2"]


def test_avro_types_are_stored_as_what_they_mean(avro_orders, topic, registry):
    registry.register(record("shop.Point", x="double"), "shop/point")
    moment = datetime(2025, 6, 15, 15, 6, 40, 123000, tzinfo=UTC)
    columns = {
        "id": ("int", 1, 1),
        "at": ({"type": "long", "logicalType": "timestamp-millis"}, 1750000000123, moment),
        "wall": (
            {"type": "long", "logicalType": "local-timestamp-micros"},
            1750000000123000,
            moment.replace(tzinfo=None),
        ),
        "day": ({"type": "int", "logicalType": "date"}, date(1, 1, 1), date(1, 1, 1)),
        "clock": ({"type": "int", "logicalType": "time-millis"}, time(0, 0, 1), 1_000_000),
        "price": ({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}, *[Decimal("-1.50")] * 2),
        "wide": (
            {"type": "fixed", "name": "Wide", "size": 20, "logicalType": "decimal", "precision": 30, "scale": 1},
            *[Decimal("-12.5")] * 2,
        ),
        "state": (["null", {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}], "PAID", "PAID"),
        "again": (["State", "null"], "NEW", "NEW"),
        "counts": ({"type": "map", "values": "long"}, {"a": 1}, [("a", 1)]),
        "route": ({"type": "array", "items": "shop.Point"}, [{"x": 1.5}], [{"x": 1.5}]),
        "either": (["null", "long", "string"], "text", {"member0": None, "member1": "text"}),
    }
    frame = registry.register(record(**{name: kind for name, (kind, *_) in columns.items()}), references=["shop/point"])
    topic.send(frame({name: sent for name, (_, sent, _) in columns.items()}))
    avro_orders.ingest()
    assert avro_orders.row(1) == {name: stored for name, (*_, stored) in columns.items()}


def test_damaged_avro_never_shifts_the_records_after_it(avro_orders, topic, registry):
    frame = registry.register(record(id="long", tags={"type": "array", "items": "string"}))
    endless = registry.register(record("Node", id="long", next=["null", "Node"]))
    good = [frame({"id": id, "tags": ["a" * id]}) for id in range(8)]
    bad = [good[5][:-1], good[5] + b"\0", good[0][:6] + b"\xfe" * 7 + b"\x01", b"\0\0\0\0\x63\0", b"{}"]
    bad.append(endless({"id": 9, "next": None}))
    for message in (each for pair in zip(good, [*bad, None, None], strict=True) for each in pair):
        topic.send(message)
    avro_orders.ingest()
    assert avro_orders.rows("id", "tags") == [(id, ["a" * id]) for id in range(8)]
    assert [rejected.raw for rejected in avro_orders.quarantined()] == bad


@pytest.mark.parametrize("login", ["settings", "url", "token"])
def test_the_registry_is_given_a_login_that_no_error_shows(orders, topic, registry, login):
    topic.send(registry.register(record(id="long"))({"id": 1}))
    settings = {
        "settings": {"url": registry.url, "username": "me", "password": "s3cr/t"},
        "url": registry.url.replace("//", "//me:s3cr%2Ft@"),
        "token": {"url": registry.url, "token": "s3cr/t"},
    }
    orders.configure("avro", {"schema_registry": settings[login]})
    with pytest.raises(lw.ConfigError, match="refused the login") as refusal:
        orders.ingest()
    assert "s3cr" not in f"{refusal.value}{orders.config}"
    registry.authorization = "Bearer s3cr/t" if login == "token" else f"Basic {base64.b64encode(b'me:s3cr/t').decode()}"
    orders.ingest()
    assert orders.rows("id") == [(1,)]


def test_a_token_that_http_forbids_is_not_quoted(orders, topic, registry):
    topic.send(registry.register(record(id="long"))({"id": 1}))
    orders.configure("avro", {"schema_registry": {"url": registry.url, "token": "s3cret\nmore"}})
    with pytest.raises(lw.ConfigError, match="a character that HTTP forbids") as refusal:
        orders.ingest()
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value, limit=0))


@pytest.mark.parametrize("fault", ["down", "silent", "trickling", "failing", "another service"])
def test_a_registry_that_does_not_answer_stops_the_source_and_sets_nothing_aside(avro_orders, topic, registry, fault):
    frame = registry.register(record(id="long"))
    topic.send(frame({"id": 1}))
    avro_orders.ingest()
    topic.send(frame({"id": 2}))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = {"down": free_port(), "silent": silent.getsockname()[1]}.get(fault, registry.server_port)
        registry.status = 503 if fault == "failing" else None
        registry.trickles_for = 5 if fault == "trickling" else 0
        url = f"http://me:s3cret@127.0.0.1:{port}" if fault != "another service" else f"{registry.url}/other"
        avro_orders.configure("avro", {"schema_registry": url, "timeout": "1s"})
        with pytest.raises(lw.LakewrightError, match=f"127.0.0.1:{port}.* does not answer") as error:
            avro_orders.ingest()
    assert "s3cret" not in str(error.value)
    assert (avro_orders.offsets, avro_orders.quarantined()) == ([1, 0, 0], [])


def test_a_message_whose_schema_is_vast_is_quarantined(avro_orders, topic, registry):
    plain, vast = (registry.register(record(id="long") | {"doc": "x" * size}) for size in (1, 5 * 2**20))
    topic.send(plain({"id": 1}))
    topic.send(vast({"id": 2}))
    avro_orders.ingest()
    assert [each.reason for each in avro_orders.quarantined()] == ["its schema has over 4 MiB"]


def test_settings_that_would_break_reading_once_are_refused(orders):
    orders.configure(kafka={"properties": {"isolation.level": "read_uncommitted", "sasl.password": "s3cret"}})
    with pytest.raises(lw.ConfigError, match=r"isolation\.level is set by the source") as error:
        orders.ingest()
    assert "s3cret" not in str(error.value)


def test_an_empty_message_is_no_tombstone(json_orders):
    for value in ({"id": 1}, b"", None, {"id": 2}):
        json_orders.topic.send(value)
    json_orders.ingest()
    assert (json_orders.rows("id"), [each.raw for each in json_orders.quarantined()]) == ([(1,), (2,)], [b""])
