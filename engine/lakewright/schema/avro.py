"""This module converts between a table's Arrow schema and Avro JSON, the form in which Hudi records it."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyarrow import types

from lakewright.errors import UnsupportedTableError
from lakewright.schema.types import MAX_DECIMAL_DIGITS

_MAX_NESTING, _MAX_TYPES = 64, 200_000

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
    # Only other engines' tables have the rest.
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "timestamp-nanos"): pa.timestamp("ns", "UTC"),
    ("long", "local-timestamp-nanos"): pa.timestamp("ns"),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
}
_AVRO_OF: dict[pa.DataType, Any] = {kind: name for name, kind in _PRIMITIVES.items()}
_AVRO_OF |= {kind: {"type": name, "logicalType": logical} for (name, logical), kind in _LOGICAL.items()}


def avro_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", text)


def to_avro(schema: pa.Schema, table_name: str) -> str:
    """Return Avro JSON. Nested records are named as Spark names them, because Avro matches a union's by name."""
    name = avro_name(table_name)
    return json.dumps(_avro_record(schema, f"{name}_record", f"hoodie.{name}"), separators=(",", ":"))


@lru_cache(maxsize=16)
def evolved_avro(recorded: str, schema: pa.Schema, left_out: tuple[str, ...] = ()) -> str:
    """Return `schema` as Avro that keeps the names and types of `recorded`. No column of `left_out` is added."""
    before, avro = from_avro(recorded), json.loads(recorded)
    after = pa.schema(field for field in schema if field.name in before.names or field.name not in left_out)
    text = json.dumps(_evolve_type(avro, pa.field("", pa.struct(before)), pa.field("", pa.struct(after)), ""))
    with suppress(ValueError):
        if from_avro(text) == after:
            return text
    # A record that changed was also used by name elsewhere.
    return json.dumps(_avro_record(after, avro["name"], avro.get("namespace", "")))


def _evolve_type(avro: Any, before: pa.Field, after: pa.Field, namespace: str) -> Any:
    if before.type == after.type:
        return avro
    if isinstance(avro, list):
        return [each if each == "null" else _evolve_type(each, before, after, namespace) for each in avro]
    match avro:
        case {"type": "record", "name": name, "fields": fields}:
            full_name = name if "." in name else ".".join(filter(None, [avro.get("namespace", namespace), name]))
            recorded_fields = {field["name"]: field for field in fields}
            members = _avro_record(after.type, "", "")["fields"]
            for position, field in enumerate(after.type):
                if old := recorded_fields.get(field.name):
                    old_field = before.type.field(field.name)
                    members[position] = old | {"type": _evolve_type(old["type"], old_field, field, full_name)}
                else:
                    members[position]["type"] = _avro_type(field, field.name, full_name)
            return avro | {"fields": members}
        case {"type": "array", "items": items}:
            element = after.type.value_field.with_name(after.name)
            return avro | {"items": _evolve_type(items, before.type.value_field, element, namespace)}
        case {"type": "map", "values": values}:
            value = after.type.item_field.with_name(after.name)
            return avro | {"values": _evolve_type(values, before.type.item_field, value, namespace)}
    return _avro_type(after.with_nullable(False), after.name, namespace)


def _avro_record(fields: Iterable[pa.Field], name: str, namespace: str) -> dict[str, Any]:
    members = []
    for field in fields:
        default = {"default": None} if field.nullable else {}
        members.append({"name": field.name, "type": _avro_type(field, field.name, f"{namespace}.{name}"), **default})
    return {"type": "record", "name": name, "namespace": namespace, "fields": members}


def _avro_type(field: pa.Field, name: str, namespace: str) -> Any:
    kind = field.type
    avro: Any
    if types.is_struct(kind):
        avro = _avro_record(kind, name, namespace)
    elif types.is_map(kind):
        avro = {"type": "map", "values": _avro_type(kind.item_field, name, namespace)}
    elif types.is_list(kind):
        avro = {"type": "array", "items": _avro_type(kind.value_field, name, namespace)}
    elif types.is_decimal(kind):
        size = math.ceil(((10**kind.precision - 1).bit_length() + 1) / 8)
        avro = {"type": "fixed", "name": "fixed", "namespace": f"{namespace}.{name}", "size": size}
        avro |= {"logicalType": "decimal", "precision": kind.precision, "scale": kind.scale}
    else:
        avro = _AVRO_OF[kind]
    return ["null", avro] if field.nullable else avro


@lru_cache(maxsize=256)
def from_avro(text: str) -> pa.Schema:
    """Return the Arrow schema of Avro JSON. Raise ValueError if `text` is no record's schema."""
    return pa.schema(_arrow_field("", plain_avro(text)).type)


def plain_avro(text: str) -> dict[str, Any]:
    """Rewrite a schema, for the same bytes, so that each type is an inline dict or a union of one and "null"."""
    try:
        record = _Simplifier().simplify(json.loads(text), "", 0)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its Avro schema is malformed ({error!r})") from error
    if not isinstance(record, dict) or record["type"] != "record":
        raise ValueError("its Avro schema is not a record's")
    return record


class _Simplifier:
    """Inlines named types, and drops what does not affect decoding. It refuses a schema that has no bound."""

    def __init__(self) -> None:
        self._named: dict[str, Any] = {}
        self._type_count = 0

    def simplify(self, avro: Any, column: str, depth: int) -> Any:
        # A name can stand for a type that is itself made of names, so short text can describe a vast schema.
        self._type_count += 1
        if depth > 2 * _MAX_NESTING or self._type_count > _MAX_TYPES:
            raise UnsupportedTableError(
                f"Column {column!r} is recursive, or the schema is more than {_MAX_NESTING} deep or has more than "
                f"{_MAX_TYPES:,} types. Read the table with the engine that wrote it."
            )
        if isinstance(avro, list):
            if len(avro) != 2 or avro.count("null") != 1:
                raise UnsupportedTableError(
                    f"Column {column!r} is an Avro union other than of one type and null, which we cannot read. "
                    "Read the table with the engine that wrote it."
                )
            return [each if each == "null" else self.simplify(each, column, depth + 1) for each in avro]
        if avro in ("null", *_PRIMITIVES):
            return {"type": avro}
        if isinstance(avro, str):
            avro = self._named.get(avro) or self._named[avro.rpartition(".")[2]]
        kind = avro["type"]
        plain = {"type": kind}
        if kind in ("record", "enum", "fixed"):
            full_name = ".".join(filter(None, [avro.get("namespace"), avro["name"]]))
            self._named[avro["name"].rpartition(".")[2]] = self._named[full_name] = avro
            plain["name"] = f"type{self._type_count}"
        if kind == "record":
            fields = ((field["name"], field["type"]) for field in avro["fields"])
            plain["fields"] = [{"name": name, "type": self.simplify(part, name, depth + 1)} for name, part in fields]
        elif kind in ("array", "map"):
            part = "items" if kind == "array" else "values"
            plain[part] = self.simplify(avro[part], column, depth + 1)
        elif kind in ("enum", "fixed"):
            plain |= {key: avro[key] for key in ("symbols", "size") if key in avro}
        elif kind != "null" and kind not in _PRIMITIVES:
            return self.simplify(kind, column, depth + 1)
        # As Avro says, a logical type that is not known is read as its base type.
        if (logical := avro.get("logicalType")) == "decimal":
            plain |= {"logicalType": logical, "precision": int(avro["precision"]), "scale": int(avro.get("scale", 0))}
        elif (kind, logical) in _LOGICAL:
            plain["logicalType"] = logical
        return plain


def _arrow_field(name: str, avro: Any) -> pa.Field:
    if isinstance(avro, list):
        return _arrow_field(name, next(branch for branch in avro if branch != "null")).with_nullable(True)
    return pa.field(name, _arrow_type(avro), nullable=avro["type"] == "null")


def _arrow_type(avro: dict[str, Any]) -> pa.DataType:
    match avro:
        case {"type": "record", "fields": fields}:
            return pa.struct([_arrow_field(field["name"], field["type"]) for field in fields])
        case {"type": "array", "items": items}:
            return pa.list_(_arrow_field("element", items))
        case {"type": "map", "values": values}:
            return pa.map_(pa.string(), _arrow_field("value", values))
        case {"logicalType": "decimal", "precision": precision, "scale": scale}:
            return (pa.decimal128 if precision <= MAX_DECIMAL_DIGITS else pa.decimal256)(precision, scale)
        case {"type": base, "logicalType": logical}:
            return _LOGICAL[base, logical]
    return {**_PRIMITIVES, "enum": pa.string(), "fixed": pa.binary(), "null": pa.null()}[avro["type"]]
