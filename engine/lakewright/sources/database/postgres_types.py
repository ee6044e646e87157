"""This module says how each of PostgreSQL's types is selected, and how it then becomes what Debezium sends.

The server's processor is the scarce one, so a value comes in binary where it can, and is converted here.
"""

import binascii
import json
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from lakewright.execution.batches import offsets_and_bytes
from lakewright.schema.cast import null_mask, offsets_of
from lakewright.schema.times import INSTANT
from lakewright.schema.types import MAX_DECIMAL_DIGITS
from lakewright.sources.database import geometry
from lakewright.sources.database.columns import Column, Convert, binary_array, packed_bits
from lakewright.text import get_logger

_log = get_logger(__name__)

# This is the type's own output, which is what the log carries. A cast to text differs for some, such as inet.
_PRINTED = "CASE WHEN {0} IS DISTINCT FROM NULL THEN concat({0}) END"
# Debezium counts a month as 30.4375 days. PostgreSQL counts those of whole years so, and the others as 30.
_INTERVAL = "((extract(epoch FROM {0}) + extract(month FROM {0}) * 37800) * 1000000)::bigint"
_ZONED_TIME = "(CASE WHEN extract(timezone FROM {0}) = 0 THEN {0} ELSE {0} AT TIME ZONE 'UTC' END)::text"
# The infinities become the ends of the years 1 to 9999.
_FINITE = "CASE {0} WHEN 'infinity' THEN '9999-12-31 23:59:59.999999' WHEN '-infinity' THEN '0001-01-01' ELSE {0} END"
_NOT_NUMBERS = ("NaN", "Infinity", "-Infinity")
_UUID_GROUPS = ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32))


class PostgresType(NamedTuple):
    """This is a column's type, or that of its elements, with its domains resolved. A `modifier` is an `atttypmod`."""

    name: str
    modifier: int
    is_array: bool
    has_domain: bool


class _Reading(NamedTuple):
    type: pa.DataType
    sql: str = "{0}"
    convert: Convert | None = None


def postgres_column(name: str, identifier: str, declared: PostgresType, as_text: bool) -> Column:
    """Decide how to fetch a column. With `as_text`, the user wants the database's own spelling."""
    kind, sql, convert = _reading(name, declared)
    if as_text and (declared.is_array or kind != pa.string() or declared.name == "hstore"):
        kind, sql, convert = _Reading(pa.string(), "{0}::numeric::text" if _is_money(declared) else "{0}::text")
    elif declared.is_array:
        if sql != "{0}" or declared.has_domain:
            element = sql.format(_as_base_type("e.v", declared))
            sql = f"CASE WHEN {{0}} IS NOT NULL THEN ARRAY(SELECT {element} FROM (SELECT unnest({{0}})) e(v)) END"
        kind, convert = pa.list_(kind), convert and partial(_of_elements, convert)
    else:
        identifier = _as_base_type(identifier, declared)
    return Column(name, kind, kind, sa.literal_column(sql.format(identifier)), convert)


def _as_base_type(value: str, declared: PostgresType) -> str:
    return f"({value}::{declared.name})" if declared.has_domain and declared.name in _READINGS else value


def _is_money(declared: PostgresType) -> bool:
    return declared.name == "money" and not declared.is_array


def _reading(column: str, declared: PostgresType) -> _Reading:
    if declared.name in ("bit", "varbit"):
        if declared.modifier == 1:
            return _Reading(pa.bool_(), "nullif({0}::text, '') = '1'")
        return _Reading(pa.binary(), "ltrim({0}::text, '0')", packed_bits)
    if declared.name != "numeric":
        return _READINGS.get(declared.name) or _Reading(pa.string(), _PRINTED)
    if declared.modifier < 0:
        return _Reading(pa.string(), "{0}::text", lambda texts: _without_trailing_zeros(_numbers(column, texts)))
    digits, scale = divmod(declared.modifier - 4, 2**16)  # a negative scale is left as a large one
    kind = pa.decimal128(digits, scale) if scale <= digits <= MAX_DECIMAL_DIGITS else pa.string()
    return _Reading(kind, "{0}::text", partial(_numbers, column))


def _of_elements(convert: Convert, lists: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(offsets_of(lists), convert(lists.flatten()), mask=null_mask(lists))


def _numbers(column: str, texts: pa.Array) -> pa.Array:
    if not (count := (is_no_number := pc.is_in(texts, pa.array(_NOT_NUMBERS))).true_count):
        return texts
    _log.warning(
        "Column %r holds NaN or an infinity %d times. No decimal does, so those are null, as Debezium sends them. "
        "To keep them, read a view that casts the column to text.",
        *(column, count),
    )
    return pc.if_else(is_no_number, None, texts)


def _without_trailing_zeros(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring(texts, "."), pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), "."), texts)


def _uuids(raw: pa.Array) -> pa.Array:
    offsets, data = offsets_and_bytes(raw)
    digits = np.frombuffer(binascii.hexlify(data.data), np.uint8).reshape(-1, 32)
    spelt = np.full((len(digits), 36), ord("-"), np.uint8)
    for dashes, (start, stop) in enumerate(_UUID_GROUPS):
        spelt[:, start + dashes : stop + dashes] = digits[:, start:stop]
    return binary_array(offsets // 16 * 36, spelt, raw).view(pa.string())


def _hstores(texts: pa.Array) -> pa.Array:
    """Debezium writes an hstore as JSON, with its keys in the order of Java's HashMap. Arrow cannot sort by that."""

    def bucket(buckets: int, key: str) -> int:
        code = 0
        for unit in memoryview(key.encode("utf-16-le")).cast("H"):
            code = (code * 31 + unit) % 2**32
        return (code ^ code >> 16) % buckets

    def spelt(text: str) -> str:
        pairs, buckets = json.loads(text), 16
        while len(pairs) > buckets * 0.75:
            buckets *= 2
        ordered = {key: pairs[key] for key in sorted(pairs, key=partial(bucket, buckets))}
        return json.dumps(ordered, separators=(",", ":"), ensure_ascii=False)

    distinct = texts.dictionary_encode()
    return pa.array(map(spelt, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)


_READINGS = {
    "bool": _Reading(pa.bool_()),
    "int2": _Reading(pa.int32()),
    "int4": _Reading(pa.int32()),
    "int8": _Reading(pa.int64()),
    "oid": _Reading(pa.int64(), "{0}::bigint"),
    "float4": _Reading(pa.float32()),
    "float8": _Reading(pa.float64()),
    "money": _Reading(pa.decimal128(MAX_DECIMAL_DIGITS, 2), "{0}::numeric::text"),
    **dict.fromkeys(("text", "varchar", "bpchar"), _Reading(pa.string())),
    "bytea": _Reading(pa.binary()),
    "uuid": _Reading(pa.string(), "uuid_send({0})", _uuids),
    "hstore": _Reading(pa.string(), "{0}::json::text", _hstores),
    "date": _Reading(pa.date32(), _FINITE),
    "timestamp": _Reading(pa.timestamp("us"), _FINITE),
    "timestamptz": _Reading(INSTANT, _FINITE),
    "time": _Reading(pa.int64()),
    "timetz": _Reading(pa.string(), _ZONED_TIME, partial(pc.replace_substring, pattern="+00", replacement="Z")),
    "interval": _Reading(pa.int64(), _INTERVAL),
    "point": _Reading(geometry.POINT, _PRINTED, geometry.points),
    "line": _Reading(geometry.LINE, _PRINTED, geometry.lines),
    "circle": _Reading(geometry.CIRCLE, _PRINTED, geometry.circles),
    "lseg": _Reading(geometry.GEOMETRY, _PRINTED, geometry.segments),
    "path": _Reading(geometry.GEOMETRY, _PRINTED, geometry.paths),
    "box": _Reading(geometry.GEOMETRY, _PRINTED, geometry.boxes),
    "polygon": _Reading(geometry.GEOMETRY, _PRINTED, geometry.polygons),
}
