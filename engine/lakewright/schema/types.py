"""This module says which Arrow types a Hudi table can hold, and as what."""

import re
from collections.abc import Iterable

import pyarrow as pa
from pyarrow import types

from lakewright.errors import DataError
from lakewright.schema.meta import META_COLUMNS

MAX_NESTING = 32
MAX_DECIMAL_DIGITS = 38

_AVRO_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

# Avro has no narrow or unsigned numbers, so each takes the smallest type that holds all its values.
_PLAIN = {
    pa.bool_(): pa.bool_(),
    **dict.fromkeys([pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16()], pa.int32()),
    **dict.fromkeys([pa.int64(), pa.uint32()], pa.int64()),
    pa.uint64(): pa.decimal128(20, 0),
    **dict.fromkeys([pa.float16(), pa.float32()], pa.float32()),
    pa.float64(): pa.float64(),
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], pa.string()),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], pa.binary()),
    **dict.fromkeys([pa.date32(), pa.date64()], pa.date32()),
}


def is_any_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and not types.is_map(kind)


def typed_part(kind: pa.DataType, depth: int = 0) -> pa.DataType | None:
    """Return `kind` without the places that have the null type, or None if that leaves nothing."""
    if depth > MAX_NESTING:
        return kind
    if types.is_struct(kind) and kind.num_fields:
        parts = ((field, typed_part(field.type, depth + 1)) for field in kind)
        fields = [field.with_type(part) for field, part in parts if part is not None]
        return pa.struct(fields) if fields else None
    if types.is_map(kind):
        item = typed_part(kind.item_type, depth + 1)
        return None if item is None else pa.map_(kind.key_type, kind.item_field.with_type(item))
    if is_any_list(kind):
        element = typed_part(kind.value_type, depth + 1)
        return None if element is None else pa.list_(kind.value_field.with_type(element))
    return None if types.is_null(kind) else kind


def storable_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema that a table made from `schema` has. Hudi's meta columns are left out: we fill them."""
    fields = [field for field in schema if field.name not in META_COLUMNS]
    if not fields:
        raise DataError("The schema has no columns. A table needs at least its key.")
    return pa.schema(_storable_fields(fields, "", 0))


def _storable_fields(fields: Iterable[pa.Field], prefix: str, depth: int) -> list[pa.Field]:
    stored: dict[str, pa.Field] = {}
    for field in fields:
        path = prefix + field.name
        if not _AVRO_NAME.fullmatch(field.name):
            raise DataError(
                f"Column {path!r} has a name that Hudi cannot store. "
                "Rename it to ASCII letters, digits and underscores, with no digit first."
            )
        if twin := stored.get(field.name.lower()):
            raise DataError(
                f"Columns {prefix + twin.name!r} and {path!r} are one column to Spark, which ignores case. Rename one."
            )
        stored[field.name.lower()] = pa.field(field.name, storable_type(field.type, path, depth), field.nullable)
    return list(stored.values())


def storable_type(kind: pa.DataType, path: str, depth: int = 0) -> pa.DataType:
    """Return the type in which a table holds values of `kind`. `path` names the column in errors."""
    if depth > MAX_NESTING:
        raise DataError(f"Column {path!r} is nested more than {MAX_NESTING} deep. Flatten it, or store it as JSON.")
    if isinstance(kind, pa.BaseExtensionType):
        return storable_type(kind.storage_type, path, depth)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return storable_type(kind.value_type, path, depth)
    if is_any_list(kind):
        element = storable_type(kind.value_type, f"{path}[]", depth + 1)
        return pa.list_(pa.field("element", element, kind.value_field.nullable))
    if types.is_map(kind) and storable_type(kind.key_type, f"{path} (key)", depth + 1) == pa.string():
        value = storable_type(kind.item_type, f"{path}[]", depth + 1)
        return pa.map_(pa.string(), pa.field("value", value, kind.item_field.nullable))
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct(_storable_fields(kind, f"{path}.", depth + 1))
    if types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= MAX_DECIMAL_DIGITS:
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_timestamp(kind):
        return pa.timestamp("us", "UTC" if kind.tz else None)
    if types.is_fixed_size_binary(kind):
        return pa.binary()
    if kind in _PLAIN:
        return _PLAIN[kind]
    raise DataError(f"Column {path!r} is {kind}, which Hudi cannot hold. {_remedy(kind)}")


def _remedy(kind: pa.DataType) -> str:
    if types.is_null(kind):
        return "It has no values to tell its type by: declare one."
    if types.is_map(kind):
        return "A map's keys must be text: cast them, or use a list of structs."
    if types.is_decimal(kind):
        return f"Cast it to a decimal of at most {MAX_DECIMAL_DIGITS} digits, or to text."
    if types.is_temporal(kind):
        return "Cast it to text, or to an integer count of its unit."
    return "Cast it to text or another plain type, or drop it."
