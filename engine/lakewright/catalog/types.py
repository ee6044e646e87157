"""Arrow types are named here as Hive names them, and as Spark's JSON schema does."""

import json
from collections.abc import Iterable

import pyarrow as pa
from pyarrow import types

from lakewright.errors import UnsupportedTableError

# Each type has Hive's name, then Spark's.
_PRIMITIVES = {
    pa.bool_(): ("boolean", "boolean"),
    pa.int32(): ("int", "integer"),
    pa.int64(): ("bigint", "long"),
    pa.float32(): ("float", "float"),
    pa.float64(): ("double", "double"),
    pa.string(): ("string", "string"),
    pa.binary(): ("binary", "binary"),
    pa.date32(): ("date", "date"),
}


def hive_type(kind: pa.DataType) -> str:
    if types.is_struct(kind):
        return f"struct<{','.join(f'{field.name}:{hive_type(field.type)}' for field in kind)}>"
    if types.is_map(kind):
        return f"map<string,{hive_type(kind.item_type)}>"
    if types.is_list(kind):
        return f"array<{hive_type(kind.value_type)}>"
    return _primitive_names(kind)[0]


def spark_schema(fields: Iterable[pa.Field]) -> str:
    return json.dumps(_spark_struct(fields), separators=(",", ":"))


def _spark_struct(fields: Iterable[pa.Field]) -> dict[str, object]:
    listed = [{"name": f.name, "type": _spark_type(f.type), "nullable": f.nullable, "metadata": {}} for f in fields]
    return {"type": "struct", "fields": listed}


def _spark_type(kind: pa.DataType) -> object:
    if types.is_struct(kind):
        return _spark_struct(kind)
    if types.is_map(kind):
        value, nullable = _spark_type(kind.item_type), kind.item_field.nullable
        return {"type": "map", "keyType": "string", "valueType": value, "valueContainsNull": nullable}
    if types.is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": kind.value_field.nullable}
    return _primitive_names(kind)[1]


def _primitive_names(kind: pa.DataType) -> tuple[str, str]:
    if types.is_decimal(kind):
        name = f"decimal({kind.precision},{kind.scale})"
        return name, name
    if types.is_timestamp(kind):
        return "timestamp", "timestamp" if kind.tz else "timestamp_ntz"
    if types.is_fixed_size_binary(kind):
        return _PRIMITIVES[pa.binary()]
    if kind not in _PRIMITIVES:
        raise UnsupportedTableError(f"A catalog has no type for a column of {kind}. Cast it in the table's writer.")
    return _PRIMITIVES[kind]
