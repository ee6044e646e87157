"""Finds the schema that a table needs to take a batch: added columns at any depth, and wider types at the top."""

from collections.abc import Collection, Iterable

import pyarrow as pa
from pyarrow import types

from lakewright.schema.types import MAX_DECIMAL_DIGITS, MAX_NESTING, is_any_list, storable_schema, typed_part


def widen_schema(schema: pa.Schema, given: Iterable[pa.Field], fixed: Collection[str] = ()) -> pa.Schema:
    """Return a schema that also holds the `given` columns. None is dropped or narrowed, and `fixed` ones stay.

    Where no wider type holds both, the table's stays: each value must then fit it exactly.
    """
    fields = _widen_fields(schema, [field for field in given if field.name.lower() not in map(str.lower, fixed)], 0)
    return pa.schema(_in_stored_units(storable_schema(pa.schema(fields)), schema))


def _in_stored_units(fields: Iterable[pa.Field], stored: Iterable[pa.Field]) -> list[pa.Field]:
    """A new timestamp is in microseconds, but an adopted table's may be in milliseconds."""
    kinds = {field.name: field.type for field in stored}
    return [_in_unit_of(kinds[field.name], field) if field.name in kinds else field for field in fields]


def _in_unit_of(stored: pa.DataType, field: pa.Field) -> pa.Field:
    kind = field.type
    if kind == stored or types.is_timestamp(stored):
        return field.with_type(stored)
    if types.is_struct(kind):
        return field.with_type(pa.struct(_in_stored_units(kind, stored)))
    if types.is_map(kind):
        return field.with_type(pa.map_(kind.key_type, _in_unit_of(stored.item_type, kind.item_field)))
    return field.with_type(pa.list_(_in_unit_of(stored.value_type, kind.value_field))) if types.is_list(kind) else field


def _widen_fields(stored: Iterable[pa.Field], given: Iterable[pa.Field], depth: int) -> list[pa.Field]:
    fields = {field.name.lower(): field for field in stored}
    for field in given:
        if known := fields.get(field.name.lower()):
            fields[field.name.lower()] = known.with_type(_wider_type(known.type, field.type, depth))
        elif (kind := typed_part(field.type)) is not None:  # A column with no values waits until it has some.
            fields[field.name.lower()] = field.with_type(kind).with_nullable(True)
    return list(fields.values())


def _wider_type(stored: pa.DataType, given: pa.DataType, depth: int) -> pa.DataType:
    given = given.value_type if types.is_dictionary(given) else given
    if depth > MAX_NESTING:
        return stored
    if types.is_struct(stored) and types.is_struct(given):
        return pa.struct(_widen_fields(stored, given, depth + 1))
    if types.is_map(stored) and types.is_map(given):
        item = _wider_type(stored.item_type, given.item_type, depth + 1)
        return pa.map_(stored.key_type, stored.item_field.with_type(item))
    if types.is_list(stored) and is_any_list(given):
        return pa.list_(stored.value_field.with_type(_wider_type(stored.value_type, given.value_type, depth + 1)))
    if depth:
        return stored  # Spark's default reader fails on older files if a nested type has changed.
    if types.is_decimal(stored) and types.is_decimal(given):
        holds_more = given.scale >= stored.scale and given.precision - given.scale >= stored.precision - stored.scale
        return given if holds_more and given.precision <= MAX_DECIMAL_DIGITS else stored
    if stored == pa.int32() and given in (pa.int64(), pa.uint32()):
        return pa.int64()
    return given if (stored, given) == (pa.float32(), pa.float64()) else stored
