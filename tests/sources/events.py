"""Debezium's change events, as its converters spell them: JSON with or without a schema, or Avro."""

import base64
import json

TOAST = "__debezium_unavailable_value"
SPELLINGS = ["bare", "schema", "avro"]

_AVRO = {"int16": "int", "int32": "int", "int64": "long"}


def field(name, type, logical=None, **more):
    return {"field": name, "type": type, "optional": True, **({"name": logical} if logical else {}), **more}


def array(name, type, logical=None):
    return field(name, "array", items=field("", type, logical))


def decimal(name, precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return field(name, "bytes", "org.apache.kafka.connect.data.Decimal", parameters=parameters)


ORDER = [field("id", "int64"), field("title", "string"), field("body", "string"), field("region", "string")]
_SOURCE = [
    *(field(name, "int64") for name in ("lsn", "pos", "ts_ms", "txId", "server_id")),
    *(field(name, "string") for name in ("file", "snapshot", "sequence", "gtid", "scn", "change_lsn", "name")),
]
NOON = 1_740_916_800_000


def wal(lsn, second, last_commit=None, transaction=None):
    """The `source` of a change in PostgreSQL, committed so many seconds after noon."""
    sequence = json.dumps([str(last_commit or lsn), str(lsn)], separators=(",", ":"))
    return {"lsn": lsn, "ts_ms": NOON + 1000 * second, "sequence": sequence, "txId": transaction or 700 + second}


def binlog(server, file, pos, second, serial=None):
    gtid = serial and f"3e11fa47-71ca-11e1-9e33-c80aa942956{server}:{serial}"
    return {"server_id": server, "file": f"binlog.{file:06}", "pos": pos, "ts_ms": NOON + 1000 * second, "gtid": gtid}


def _as_avro(schema, path):
    kind = {"type": _AVRO.get(schema["type"], schema["type"])}
    if schema["type"] == "struct":
        fields = [
            {"name": f["field"], "type": _as_avro(f, f"{path}_{f['field']}"), "default": f.get("default")}
            for f in schema["fields"]
        ]
        kind = {"type": "record", "name": path, "fields": fields}
    if schema["type"] == "array":
        kind["items"] = _as_avro(schema["items"], f"{path}_item")
    kind |= {f"connect.{name}": schema[name] for name in ("name", "parameters") if name in schema}
    return ["null", kind] if schema.get("optional") else kind


class Connector:
    """Sends to a `MemoryTopic`. A key's partition is its `id` modulo their number."""

    def __init__(self, topic, spelling="bare", registry=None, columns=ORDER, key_size=1):
        self.topic, self.spelling, self.registry = topic, spelling, registry
        images = [field(name, "struct", fields=columns) for name in ("before", "after")]
        envelope = [*images, field("source", "struct", fields=_SOURCE), field("op", "string")]
        self.value = self._converter({"type": "struct", "fields": envelope}, "Envelope")
        self.key = self._converter({"type": "struct", "fields": columns[:key_size]}, "Key")
        self._columns, self._key_names = columns, [each["field"] for each in columns[:key_size]]

    def send(self, op, source, row=None, partition=None, before=None, **options):
        """`source` is a position in PostgreSQL's log, or the event's own `source`."""
        source = source if isinstance(source, dict) else {"lsn": source, "snapshot": None}
        value = {
            "before": row if op == "d" else before,
            "after": None if op == "d" else row,
            "source": source,
            "op": op,
        }
        key = row and self.key({name: row[name] for name in self._key_names})
        partition = row["id"] % len(self.topic.logs) if partition is None else partition
        self.topic.send(self.value(value), partition, key, **options)
        if op == "d":
            self.topic.send(None, partition, key, **options)

    def send_flat(self, id, row):
        """Send a bare row, or with None what stands for its delete."""
        value = self._converter({"type": "struct", "fields": self._columns}, "Value")
        is_null = row is None and self.spelling != "schema"
        self.topic.send(
            None if is_null else value(row and {"id": id, **row}), id % len(self.topic.logs), self.key({"id": id})
        )

    def change_key(self, lsn, old, row, **options):
        self.send("d", lsn, {"id": old}, headers=[("__debezium.newkey", b"{}")], **options)
        self.send("c", lsn, row, headers=[("__debezium.oldkey", b"{}")], **options)

    def _converter(self, schema, name):
        if self.spelling == "avro":
            return self.registry.register(_as_avro(schema, name), name)

        def convert(payload):
            message = {"schema": schema, "payload": payload} if self.spelling == "schema" else payload
            return json.dumps(message, default=lambda raw: base64.b64encode(raw).decode()).encode()

        return convert
