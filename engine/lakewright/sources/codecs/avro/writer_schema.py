"""This module splits a writer's Avro schema into how its bytes are laid out and what they mean."""

import json
from collections.abc import Sequence
from typing import Any

from lakewright.schema.types import MAX_DECIMAL_DIGITS, MAX_NESTING
from lakewright.sources.codecs.logical_types import WireType
from lakewright.sources.codecs.messages import DecodeError

_MAX_TYPES = 100_000
_SAME_IN_CONNECT = ("null", "boolean", "float", "double", "string", "bytes")
_PRIMITIVES = {"int": "int32", "long": "int64"} | {name: name for name in _SAME_IN_CONNECT}

# The layout, which is an Avro schema with every type inline and no logical ones, and the meaning.
WriterSchema = tuple[Any, WireType]


def parse_schema(texts: Sequence[str]) -> WriterSchema:
    """The last text is the schema, and the others define names that it uses. Raise DecodeError for a bad one."""
    parser = _Parser()
    try:
        layout, kind = [parser.parse(json.loads(text), "", 0) for text in texts][-1]
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
        raise DecodeError(f"its Avro schema is malformed ({error!r:.80})") from None
    if kind.plain != "struct" or not kind.fields:
        raise DecodeError("its Avro schema is not that of a record with fields")
    return layout, kind


class _Parser:
    def __init__(self) -> None:
        self._named: dict[str, tuple[Any, str]] = {}
        self._count = 0

    def parse(self, avro: Any, namespace: str, depth: int) -> WriterSchema:
        # A name can stand for a type that is made of names, so a short text can describe a vast schema.
        self._count += 1
        if depth > MAX_NESTING or self._count > _MAX_TYPES:
            raise DecodeError(f"its Avro schema is recursive, nests over {MAX_NESTING} deep or has too many types")
        if isinstance(avro, list):
            return self._union(avro, namespace, depth)
        if isinstance(avro, str):
            if avro in _PRIMITIVES:
                return avro, WireType(_PRIMITIVES[avro])
            return self.parse(*(self._named.get(f"{namespace}.{avro}") or self._named[avro]), depth)
        plain, own_name = avro["type"], f"type{self._count}"
        if plain in ("record", "enum", "fixed"):
            outer, _, name = avro["name"].rpartition(".")
            namespace = outer or avro.get("namespace", namespace) or ""
            self._named[f"{namespace}.{name}".lstrip(".")] = (avro, namespace)
        if plain == "record":
            fields = {each["name"]: self.parse(each["type"], namespace, depth + 1) for each in avro["fields"]}
            members = [{"name": f"f{number}", "type": layout} for number, (layout, _) in enumerate(fields.values())]
            kinds, filled = {name: kind for name, (_, kind) in fields.items()}, filter(_is_filled, avro["fields"])
            names = frozenset(each["name"] for each in filled)
            kind = WireType("struct", avro.get("connect.name", ""), fields=kinds, filled=names)
            return {"type": plain, "name": own_name, "fields": members}, kind
        if plain in ("array", "map"):
            part = "items" if plain == "array" else "values"
            layout, item = self.parse(avro[part], namespace, depth + 1)
            if plain == "array" and _takes_no_bytes(layout):  # a few bytes could then stand for endless items
                raise DecodeError("its Avro schema has an array of items that hold nothing")
            return {"type": plain, part: layout}, WireType(plain, item=item)
        if plain == "enum":
            return {"type": plain, "name": own_name, "symbols": avro["symbols"]}, WireType("string")
        if plain == "fixed":
            is_uuid = (avro.get("logicalType"), avro["size"]) == ("uuid", 16)
            kind = WireType("fixed", "uuid") if is_uuid else _scalar("bytes", avro)
            return {"type": plain, "name": own_name, "size": int(avro["size"])}, kind
        if isinstance(plain, str) and plain in _PRIMITIVES:
            return plain, _scalar(_PRIMITIVES[plain], avro)
        return self.parse(plain, namespace, depth)

    def _union(self, branches: list[Any], namespace: str, depth: int) -> WriterSchema:
        parsed = [self.parse(branch, namespace, depth) for branch in branches]
        layouts, kinds = [layout for layout, _ in parsed], [kind for _, kind in parsed]
        if len(kinds) == 2 and layouts.count("null") == 1:
            return layouts, kinds[1 - layouts.index("null")]
        return layouts, WireType("union", fields={str(number): kind for number, kind in enumerate(kinds)})


def _scalar(plain: str, avro: dict[str, Any]) -> WireType:
    parameters = avro.get("connect.parameters") or {}
    # Connect's converter writes a precision of 64 where it knows of none.
    precision = parameters.get("connect.decimal.precision", None if parameters else avro.get("precision"))
    name = avro.get("connect.name") or avro.get("logicalType", "")
    scale = avro.get("scale", parameters.get("scale", 0))
    return WireType(plain, str(name), int(scale), int(precision or MAX_DECIMAL_DIGITS))


def _is_filled(field: dict[str, Any]) -> bool:
    return field.get("default") is not None or not (isinstance(field["type"], list) and "null" in field["type"])


def _takes_no_bytes(layout: Any) -> bool:
    if not isinstance(layout, dict):
        return bool(layout == "null")
    if layout["type"] == "record":
        return all(_takes_no_bytes(field["type"]) for field in layout["fields"])
    return bool(layout.get("size") == 0)
