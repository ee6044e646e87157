"""The ways in which schema registries' producers name a message's schema."""

import io
import json
import uuid
import zlib

import fastavro
import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.serialization import MessageField, SerializationContext

from lakewright.errors import ConfigError, DataError, StorageError
from lakewright.ingest.quarantine.replay import replay_quarantine
from tests.catalog.glue import RefusalError, running_glue
from tests.sources.events import Connector


def record(name="Order", **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": kind} for n, kind in fields.items()]}


ORDER = record(id="long", qty="long")


def with_header(registry, framed, field):
    """Return the bare record, and the header that Confluent's serializer writes for it."""
    guid = registry.entries[int.from_bytes(framed[1:5]) - 1]["guid"]
    context = SerializationContext("topic", field, [])
    return header_schema_id_serializer(framed[5:], context, SchemaId("AVRO", None, guid)), context.headers


def test_the_subject_picks_the_schema_among_contexts(orders, topic, registry):
    registry.register(record("Price", cents="long"), "price")
    registry.register(record(qty="long", id="long"), "other-value")
    registry.register(record("Price", euros="long"), ":.shop:price")
    frame = registry.register(record(id="long", price="Price"), f":.shop:{topic.name}-value", references=["price"])
    topic.send(frame({"id": 1, "price": {"euros": 5}}))
    orders.configure("avro", {"schema_registry": registry.url})

    orders.ingest()

    assert orders.rows("id", "price") == [(1, {"euros": 5})]


def test_a_key_has_a_subject_of_its_own(orders, topic, registry):
    for number in range(2):
        registry.register(record(other="long"), f"other-{number}")
    subjects = iter(f":.shop:{topic.name}-{part}" for part in ("value", "key"))
    register, registry.register = registry.register, lambda schema, *_: register(schema, next(subjects))
    connector = Connector(topic, "avro", registry)
    orders.configure("debezium", {"schema_registry": registry.url})
    for id in (3, 6):
        connector.send("c", 10 + id, {"id": id})
    orders.ingest()

    connector.send("d", 20, {"id": 3})
    topic.compact_away(0, 2)
    orders.ingest()

    assert (orders.rows("id"), orders.quarantined()) == ([(6,)], [])


def test_an_id_in_a_header_wins_over_bytes_that_look_like_one(orders, topic, registry):
    frame = registry.register(record(a="long", b="long", c="long", d="long", e="long", id="long"))
    row = {"a": 0, "b": 0, "c": 0, "d": 0, "e": -1}  # which begins as the framing of schema 1 does
    topic.send(frame(row | {"id": 1}))
    for id in (2, 3):
        value, headers = with_header(registry, frame(row | {"id": id}), MessageField.VALUE)
        topic.send(value, headers=[("other", b"x"), *headers])
    orders.configure("avro", {"schema_registry": registry.url}, {"transform": "SELECT nullif(id, 3) id, e FROM source"})

    orders.ingest()
    assert orders.rows("id", "e") == [(1, -1), (2, -1)]

    orders.configure("avro", {"schema_registry": registry.url}, {"transform": "SELECT id, e FROM source"})
    replay_quarantine(orders.config)
    assert orders.rows("id") == [(1,), (2,), (3,)]


def test_debezium_with_ids_in_headers(orders, topic, registry):
    connector, send = Connector(topic, "avro", registry), topic.send

    def send_with_headers(value, partition, key):
        key, headers = with_header(registry, key, MessageField.KEY)
        value, more = with_header(registry, value, MessageField.VALUE) if value else (None, [])
        send(value, partition, key, headers + more)

    topic.send = send_with_headers
    orders.configure("debezium", {"schema_registry": registry.url})
    for id in (3, 6, 9):
        connector.send("c", 10 + id, {"id": id, "title": "a"})
    orders.ingest()
    connector.send("d", 20, {"id": 3})
    connector.send("d", 21, {"id": 6})
    topic.compact_away(0, 3)
    orders.ingest()

    assert (orders.rows("id", "title"), orders.quarantined()) == ([(9, "a")], [])


def glue_framed(version, body, packed=False):
    return bytes([3, 5 * packed]) + uuid.UUID(version).bytes + (zlib.compress(body) if packed else body)


class Glue:
    """moto's Glue Schema Registry."""

    def __init__(self, server):
        self.server, self.packs = server, False

    def version(self, kind, definition):
        given = {"SchemaName": uuid.uuid4().hex, "DataFormat": kind, "SchemaDefinition": definition}
        return self.server.client.create_schema(**given, Compatibility="NONE")["SchemaVersionId"]

    def register(self, schema, subject=None):
        """Returns a function that frames a record of this schema. Every second one is compressed."""
        version = self.version("AVRO", json.dumps(schema))

        def frame(row):
            fastavro.schemaless_writer(body := io.BytesIO(), schema, row)
            self.packs = not self.packs
            return glue_framed(version, body.getvalue(), self.packs)

        return frame


@pytest.fixture
def glue(monkeypatch):
    with running_glue() as server:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_GLUE"):
            monkeypatch.setenv(name, server.endpoint)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "dummy")
        yield Glue(server)


GLUE = {"schema_registry": "glue", "aws": {"region": "us-east-1"}}


@pytest.mark.slow
def test_avro_in_glues_framing(orders, topic, glue):
    frame, protobuf = glue.register(ORDER), glue.version("PROTOBUF", 'syntax = "proto3"; message A { int32 a = 1; }')
    good = [frame({"id": id, "qty": 10 * id}) for id in (1, 2, 3)]
    bad = [glue_framed(str(uuid.uuid4()), b"\2\2"), glue_framed(protobuf, b"\b\1"), good[0][:-3], b"\0\0\0\0\1\2\2"]
    for value in (*good, *bad):
        topic.send(value)
    orders.configure("avro", GLUE)

    orders.ingest()

    assert orders.rows("id", "qty") == [(1, 10), (2, 20), (3, 30)]
    reasons = ("has no schema version", "PROTOBUF, not Avro", "does not begin", "Confluent's registry")
    assert [text in row.reason for text, row in zip(reasons, orders.quarantined(), strict=True)] == [True] * 4
    assert [row.raw for row in orders.quarantined()] == bad


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["avro", "bare"])
def test_debezium_in_glues_framing(orders, topic, glue, spelling):
    connector = Connector(topic, spelling, glue)
    if spelling == "bare":
        version = glue.version("JSON", '{"type": "object"}')
        connector.key = connector.value = lambda value: glue_framed(version, json.dumps(value).encode(), packed=True)
    orders.configure("debezium", GLUE)
    for id in (3, 6, 9):
        connector.send("c", 10 + id, {"id": id, "title": "a"})
    orders.ingest()
    connector.send("d", 20, {"id": 3})
    connector.send("d", 21, {"id": 6})
    topic.compact_away(0, 3)
    orders.ingest()

    assert (orders.rows("id", "title"), orders.quarantined()) == ([(9, "a")], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "error", "text"),
    [("AccessDeniedException", ConfigError, "glue:GetSchemaVersion"), ("ThrottlingException", StorageError, "again")],
)
def test_a_glue_that_refuses_stops_the_source_and_loses_nothing(orders, topic, glue, code, error, text):
    def refuse(operation, request):
        raise RefusalError(code)

    topic.send(glue.register(ORDER)({"id": 1, "qty": 1}))
    orders.configure("avro", GLUE)
    glue.server.interfere = refuse
    with pytest.raises(error, match=text):
        orders.ingest()

    glue.server.reset()
    orders.ingest()
    assert orders.rows("id") == [(1,)]


def test_json_in_glues_framing_needs_no_registry(orders, topic):
    version = str(uuid.uuid4())
    topic.send(glue_framed(version, b'{"id": 1}'))
    topic.send(glue_framed(version, b'{"id": 2}', packed=True))
    topic.send({"id": 3})
    topic.send(glue_framed(version, b'{"id": 4}' + b" " * 2**24, packed=True))
    orders.configure("json")

    orders.ingest()

    assert orders.rows("id") == [(1,), (2,), (3,)]
    assert ["the limit is 16 MiB" in row.reason for row in orders.quarantined()] == [True]


@pytest.mark.slow
def test_messages_that_unpack_past_the_limit_stop_until_batches_are_smaller(orders, topic, monkeypatch):
    monkeypatch.setattr("lakewright.sources.kafka.framing._MOST_UNPACKED_BYTES", 2**20)
    for id in range(4):
        topic.send(glue_framed(str(uuid.uuid4()), b'{"id": %d}' % id + b" " * 400_000, packed=True))
    orders.configure("json")
    with pytest.raises(DataError, match=r"3 messages unpack to over 1 MiB\. Set `max_batch_rows` below that"):
        orders.ingest()

    orders.configure("json", source={"max_batch_rows": 2})
    orders.ingest()
    assert len(orders.rows("id")) == 4
