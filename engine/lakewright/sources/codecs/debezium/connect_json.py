"""This module decodes what Kafka Connect's JSON converter writes, by the schema that comes with it or without one."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import ConfigError
from lakewright.execution.batches import Positions, as_mask
from lakewright.schema.cast import null_mask
from lakewright.schema.names import fold
from lakewright.schema.types import MAX_DECIMAL_DIGITS, MAX_NESTING
from lakewright.sources.codecs import json_text, logical_types
from lakewright.sources.codecs.json_text import MAX_FIELDS, NOT_JSON, all_match
from lakewright.sources.codecs.logical_types import WireType, as_struct, to_decimal, to_digits, to_logical
from lakewright.sources.codecs.messages import DecodeError, Problems, grouped, refuse, take_values

_PLAIN = {
    **dict.fromkeys(["int8", "int16", "int32"], pa.int32()),
    **dict.fromkeys(["float", "float32"], pa.float32()),
    **dict.fromkeys(["double", "float64"], pa.float64()),
    "int64": pa.int64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
}
_WITH_SCHEMA = r'^\s*\{\s*"(schema|payload)"\s*:'
_SCHEMA_FIRST, _THEN_PAYLOAD = re.compile(r'\s*\{\s*"schema"\s*:\s*'), re.compile(r'\s*,\s*"payload"\s*:')
_MOST_PREFIXES = 8
_VARIABLE_SCALE = r'^\{"scale":-?\d+,"value":"[A-Za-z0-9+/=]+"\}$'
_ZONED = r'^"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,6})?Z"$'
# As milliseconds the first lies after the year 9999, and from the second on it may be nanoseconds.
_SURELY_MICROS = (254 * 10**12, 10**18)


def group_by_schema(
    texts: pa.Array, indexes: Positions, problems: Problems
) -> Iterator[tuple[WireType | None, Positions, pa.Array, str]]:
    """Yield the messages that share a schema, or have none, and the pointer to their payloads in those texts."""
    wrapped = as_mask(pc.match_substring_regex(texts, _WITH_SCHEMA))
    if not wrapped.all():
        yield None, indexes[~wrapped], take_values(texts, np.flatnonzero(~wrapped)), ""
    for schema, places, rests in _split_schemas(texts, wrapped):
        try:
            if rests is None:
                raise DecodeError(NOT_JSON)
            kind = None if schema is None else _parse_schema(schema)
        except ValueError as error:
            refuse(indexes, places, error, problems)
        else:
            yield kind, indexes[places], rests, "/payload"


def payloads_at(root: str, texts: pa.Array, indexes: Positions, problems: Problems) -> tuple[Positions, pa.Array]:
    """Return what each text has at the pointer `root`, which is empty for the whole text."""
    if not (root and len(texts)):
        return indexes, texts
    is_json, [payloads] = json_text.extract(texts, [root])
    refuse(indexes, ~is_json, NOT_JSON, problems)
    return indexes[is_json], payloads


def _split_schemas(texts: pa.Array, left: np.ndarray) -> Iterator[tuple[str | None, Positions, pa.Array | None]]:
    # A schema is most of a message, and thousands begin with the same one. Comparing it is cheaper than parsing it.
    left = left.copy()
    for _ in range(_MOST_PREFIXES):
        if not left.any() or not (found := _schema_prefix(texts[int(left.argmax())].as_py())):
            break
        head, schema = found
        places = np.flatnonzero(left & as_mask(pc.starts_with(texts, head)))
        rest = pc.binary_replace_slice(texts.view(pa.large_binary()), 0, len(head), b'{"payload":')
        left[places] = False
        yield schema, places, take_values(rest, places).cast(pa.large_string())
    if len(places := np.flatnonzero(left)):
        is_json, [schemas] = json_text.extract(take_values(texts, places), ["/schema"])
        yield None, places[~is_json], None
        distinct = pc.dictionary_encode(schemas, null_encoding="encode")
        for code, some in grouped(distinct.indices.to_numpy()):
            yield distinct.dictionary[code].as_py(), places[is_json][some], texts.take(places[is_json][some])


def _schema_prefix(message: str) -> tuple[bytes, str | None] | None:
    """Return all that comes before the payload, and the schema in it."""
    if not (before := _SCHEMA_FIRST.match(message)):
        return None
    try:
        schema, end = json.JSONDecoder().raw_decode(message, before.end())
    except (ValueError, RecursionError):
        return None
    after = _THEN_PAYLOAD.match(message, end)
    return after and (message[: after.end()].encode(), None if schema is None else message[before.end() : end])


@lru_cache(maxsize=256)
def _parse_schema(schema: str) -> WireType:
    try:
        return _wire_type(json.loads(schema), 0)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DecodeError(f"its schema is not one of Kafka Connect's ({error!r:.80})") from None


def _wire_type(schema: Any, depth: int) -> WireType:
    plain, parameters = schema["type"], schema.get("parameters") or {}
    if depth > MAX_NESTING or len(schema.get("fields") or ()) > MAX_FIELDS:
        raise DecodeError(f"its schema nests over {MAX_NESTING} deep, or has over {MAX_FIELDS:,} fields in a struct")
    if plain not in (*_PLAIN, "bytes", "struct", "array", "map"):
        raise KeyError(plain)
    item = {"array": "items", "map": "values"}.get(plain)
    return WireType(
        plain,
        str(schema.get("name") or ""),
        int(parameters.get("scale", 0)),
        int(parameters.get("connect.decimal.precision", MAX_DECIMAL_DIGITS)),
        {str(each["field"]): _wire_type(each, depth + 1) for each in schema["fields"]} if plain == "struct" else {},
        _wire_type(schema[item], depth + 1) if item else None,
        frozenset(
            each["field"] for each in schema.get("fields") or () if "default" in each or not each.get("optional")
        ),
    )


def decode_typed(texts: pa.Array, kind: WireType) -> pa.Array:
    """Decode JSON texts as values of `kind`. Raise DecodeError if one is not."""
    if kind.plain == "bytes" and kind.name.endswith(".Decimal") and not _are_quoted(texts):
        # The converter's `decimal.format=NUMERIC`. Such a number has been through a double.
        if pc.any(pc.match_substring_regex(texts, r"[1-9](\.?\d){14}\.?\d*[1-9]")).as_py():
            raise DecodeError("a decimal of over 15 digits is exact only with the converter's decimal.format=BASE64")
        return texts.cast(pa.decimal128(min(kind.precision, MAX_DECIMAL_DIGITS), kind.scale))
    return to_logical(_plain(texts, kind), kind)


def _plain(texts: pa.Array, kind: WireType) -> pa.Array:
    if kind.plain == "struct":
        given, absent = json_text.members(texts), pa.nulls(len(texts), pa.string())
        if not (children := [_plain(given.get(name, absent), inner) for name, inner in kind.fields.items()]):
            return pa.nulls(len(texts), pa.struct([]))
        return pa.StructArray.from_arrays(children, list(kind.fields), mask=null_mask(texts))
    if kind.item:
        as_collections = json_text.as_lists if kind.plain == "array" else json_text.as_maps
        return as_collections(texts, partial(_plain, kind=kind.item))
    if kind.plain == "bytes":
        return _from_base64(texts)
    if kind.plain == "string" or types.is_floating(_PLAIN[kind.plain]):  # NaN and Infinity are in quotes
        texts = json_text.unquoted(texts)
    return texts.cast(_PLAIN[kind.plain])


def decode_untyped(texts: pa.Array, wanted: pa.DataType | None, depth: int = 0) -> pa.Array:
    """Decode JSON texts that have no schema. `wanted` is the column's type, by which a number may be a date."""
    if depth > MAX_NESTING:
        raise DecodeError(f"it nests over {MAX_NESTING} deep")
    if texts.null_count == len(texts):
        return pa.nulls(len(texts))
    present, wanted = texts.drop_null(), wanted or pa.null()
    first = present[0].as_py()[0]
    if first == "{" and all_match(present, _VARIABLE_SCALE):
        parts = json_text.members(texts)
        return to_digits(_from_base64(parts["value"]), parts["scale"].cast(pa.int32()).fill_null(0).to_numpy())
    if types.is_string(wanted):
        return json_text.unquoted(texts)
    if first == "[":
        item_type = wanted.value_type if types.is_list(wanted) else None
        return json_text.as_lists(texts, lambda items: decode_untyped(items, item_type, depth + 1))
    if first == "{" and types.is_map(wanted):
        return json_text.as_maps(texts, lambda items: decode_untyped(items, wanted.item_type, depth + 1))
    if first == "{":
        known = {fold(field.name): field.type for field in wanted} if types.is_struct(wanted) else {}
        fields = json_text.members(texts)
        return as_struct(texts, fields, lambda name, values: decode_untyped(values, known.get(fold(name)), depth + 1))
    return _scalars(texts, present, wanted)


def _scalars(texts: pa.Array, present: pa.Array, wanted: pa.DataType) -> pa.Array:
    if types.is_floating(wanted):
        return json_text.unquoted(texts).cast(wanted)
    if types.is_boolean(wanted) or present[0].as_py() in ("true", "false"):
        return texts.cast(pa.bool_())
    if types.is_binary(wanted):
        return _from_base64(texts)
    if _are_quoted(present):
        if types.is_decimal(wanted):
            return _quoted_decimals(texts, wanted)
        if types.is_timestamp(wanted) or types.is_null(wanted):
            finite = present.filter(pc.invert(pc.is_in(present, pa.array(['"infinity"', '"-infinity"']))))
            if all_match(finite, _ZONED) and (len(finite) or types.is_timestamp(wanted)):
                return logical_types.instants(json_text.unquoted(texts))
        if not (types.is_null(wanted) and all_match(present, '^"(NaN|-?Infinity)"$')):
            return json_text.unquoted(texts)
    if types.is_decimal(wanted):
        return texts
    try:
        integers = texts.cast(pa.int64())
    except pa.ArrowInvalid:
        if not all_match(present, r'^(-?\d+[.eE].*|-?\d{1,15}|"(NaN|-?Infinity)")$'):
            raise DecodeError("its values are not all of one JSON type, or one is too large a number") from None
        return json_text.unquoted(texts).cast(pa.float64())
    if types.is_date(wanted):
        return logical_types.dates(integers)
    if types.is_timestamp(wanted):
        return _epoch_times(integers, wanted)
    fits = wanted == pa.int32() and -(2**31) <= pc.min(integers).as_py() <= pc.max(integers).as_py() < 2**31
    return integers.cast(wanted) if fits else integers


def _epoch_times(ticks: pa.Array, wanted: pa.DataType) -> pa.Array:
    sizes = np.abs(ticks.drop_null().to_numpy().astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < logical_types.INFINITE_TICKS)]
    if len(sizes) and not _SURELY_MICROS[0] <= sizes.max() < _SURELY_MICROS[1]:
        remedy = "Give it under the source's `time_formats`: epoch_ms, epoch_us or epoch_ns."
        raise ConfigError(f"its messages have no schema to tell the unit of its times. {remedy}")
    return logical_types.timestamps(10**6, wanted, ticks)


def _quoted_decimals(texts: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Decode base64. The digits that `decimal.handling.mode=string` sends are left for the column's parser."""
    present = texts.drop_null()
    if all_match(present, r'^"-?\d+(\.\d+)?"$'):
        if not all_match(present, r'^"(\d{4})+"$'):
            return json_text.unquoted(texts)
        if not wanted.scale:
            raise DecodeError("a value may be digits or base64, and the message has no schema to tell")
    return to_decimal(_from_base64(texts), wanted.precision, wanted.scale)


def _from_base64(texts: pa.Array) -> pa.Array:
    json_text.require(texts, '"', "base64 text")
    return json_text.evaluate(json_text.unquoted(texts), "from_base64(j)")[0]


def _are_quoted(texts: pa.Array) -> bool:
    return bool(pc.all(pc.starts_with(texts, '"'), min_count=0).as_py())
