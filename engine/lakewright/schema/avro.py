"""A table's schema as Avro JSON, the form in which Hudi records it."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyarrow import types

from lakewright.errors import UnsupportedTableError

_PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "bytes": pa.binary(),
}
_LOGICAL = {
    ("int", "date"): pa.date32(),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
}
_AVRO_OF: dict[pa.DataType, Any] = {
    **{kind: name for name, kind in _PRIMITIVES.items()},
    **{kind: {"type": name, "logicalType": logical} for (name, logical), kind in _LOGICAL.items()},
}


def avro_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", text)


def to_avro(schema: pa.Schema, table_name: str) -> str:
    """Nested records are named as Spark names them, because Avro matches a union's records by name."""
    name = avro_name(table_name)
    return json.dumps(_record(schema, f"{name}_record", f"hoodie.{name}"), separators=(",", ":"))


def _record(fields: Iterable[pa.Field], name: str, namespace: str) -> dict[str, Any]:
    members = [
        {"name": field.name, "type": _value(field, field.name, f"{namespace}.{name}")}
        | ({"default": None} if field.nullable else {})
        for field in fields
    ]
    return {"type": "record", "name": name, "namespace": namespace, "fields": members}


def _value(field: pa.Field, name: str, namespace: str) -> Any:
    kind = field.type
    avro: Any
    if types.is_struct(kind):
        avro = _record(kind, name, namespace)
    elif types.is_map(kind):
        avro = {"type": "map", "values": _value(kind.item_field, name, namespace)}
    elif types.is_list(kind):
        avro = {"type": "array", "items": _value(kind.value_field, name, namespace)}
    elif types.is_decimal(kind):
        avro = {
            "type": "fixed",
            "name": "fixed",
            "namespace": f"{namespace}.{name}",
            "size": math.ceil(((10**kind.precision - 1).bit_length() + 1) / 8),
            "logicalType": "decimal",
            "precision": kind.precision,
            "scale": kind.scale,
        }
    else:
        avro = _AVRO_OF[kind]
    return ["null", avro] if field.nullable else avro


def from_avro(text: str) -> pa.Schema:
    return pa.schema(_field("", json.loads(text)).type)


def _field(name: str, avro: Any) -> pa.Field:
    branches = avro if isinstance(avro, list) else [avro]
    values = [branch for branch in branches if branch != "null"]
    if len(values) != 1:
        raise UnsupportedTableError(f"Column {name!r} is an Avro union of several types, which we cannot read.")
    return pa.field(name, _type(name, values[0]), nullable=len(branches) > 1)


def _type(name: str, avro: Any) -> pa.DataType:
    match avro if isinstance(avro, dict) else {"type": avro}:
        case {"type": "record", "fields": fields}:
            return pa.struct([_field(field["name"], field["type"]) for field in fields])
        case {"type": "array", "items": items}:
            return pa.list_(_field(name, items).with_name("element"))
        case {"type": "map", "values": values}:
            return pa.map_(pa.string(), _field(name, values).with_name("value"))
        case {"logicalType": "decimal", "precision": precision, **rest}:
            return pa.decimal128(precision, rest.get("scale", 0))
        case {"type": base, "logicalType": logical} if (base, logical) in _LOGICAL:
            return _LOGICAL[base, logical]
        case {"type": base, **rest} if base in _PRIMITIVES and "logicalType" not in rest:
            return _PRIMITIVES[base]
    raise UnsupportedTableError(f"Column {name!r} has the Avro type {json.dumps(avro)}, which we cannot read.")
