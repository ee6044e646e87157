"""This module says which changes of a column's type keep its values, and converts them."""

import pyarrow as pa
from pyarrow import types

from lakewright.config.table import TableContract
from lakewright.errors import DataError
from lakewright.schema.cast import as_pairs, convert, is_number, null_mask, offsets_of, with_entries

_DIGITS = {pa.int32(): 10, pa.int64(): 19}


def keeps_values(stored: pa.DataType, wanted: pa.DataType, is_nested: bool = False) -> bool:
    """Tell whether the change is one that can keep every value.

    The values themselves decide between numbers, and for nested text, which may only stand in for a type to come.
    """
    if stored == wanted or (is_nested and stored == pa.string()):
        return True
    if types.is_struct(stored) and types.is_struct(wanted):
        return all(
            each.name in wanted.names and keeps_values(each.type, wanted[each.name].type, is_nested=True)
            for each in stored
        )
    if types.is_map(stored) and types.is_map(wanted):
        return keeps_values(stored.item_type, wanted.item_type, is_nested=True)
    if types.is_list(stored) and types.is_list(wanted):
        return keeps_values(stored.value_type, wanted.value_type, is_nested=True)
    if wanted == pa.string():
        return not types.is_nested(stored)
    return _holds_all(stored, wanted) or (is_number(stored) and (types.is_decimal(wanted) or wanted == pa.float64()))


def _holds_all(stored: pa.DataType, wanted: pa.DataType) -> bool:
    """Tell whether every value of one type is one of another, which sorts them alike."""
    if types.is_decimal(wanted) and (types.is_decimal(stored) or stored in _DIGITS):
        digits, scale = (stored.precision, stored.scale) if types.is_decimal(stored) else (_DIGITS[stored], 0)
        return bool(wanted.scale >= scale and wanted.precision - wanted.scale >= digits - scale)
    if types.is_date(stored) and types.is_timestamp(wanted):
        return True
    return (stored, wanted) in ((pa.int32(), pa.int64()), (pa.int32(), pa.float64()), (pa.float32(), pa.float64()))


def why_not_retype(schema: pa.Schema, contract: TableContract, name: str, wanted: pa.DataType) -> str | None:
    """Say why a column cannot get this type in place, if it cannot."""
    if (stored := schema.field(name).type) == wanted:
        return None
    if not keeps_values(stored, wanted) or name.startswith(("_lakewright_", "_hoodie_")):
        return "that type does not hold its values"
    if name in contract.ordering and not _holds_all(stored, wanted):
        return "it orders the rows, and that type would not order all its values alike"
    # Record keys and folders keep their names only if the values are spelt as before.
    is_spelt_alike = (stored, wanted) == (pa.int32(), pa.int64()) or (
        wanted == pa.string() and (types.is_integer(stored) or types.is_date(stored))
    )
    if name in contract.key and not is_spelt_alike:
        return "it is in the key, which that type would spell otherwise"
    derives = any(field.column == name for field in contract.derived_columns.values())
    if name in contract.partition_columns and (derives or not is_spelt_alike):
        return "it names the partitions, which that type would spell otherwise"
    return None


def can_retype(schema: pa.Schema, contract: TableContract, name: str, wanted: pa.DataType) -> bool:
    return why_not_retype(schema, contract, name, wanted) is None


def retyped(values: pa.Array, wanted: pa.DataType, path: str) -> pa.Array:
    """Convert values at any depth, and raise DataError if one would change. A field that is new is null."""
    if values.type == wanted:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), wanted)
    if values.type == pa.string():
        raise DataError(f"Column {path!r} holds text, which another type would not keep. Declare it as it is.")
    if types.is_struct(wanted):
        given = dict(zip(values.type.names, values.flatten(), strict=True))
        children = [
            retyped(given[each.name], each.type, f"{path}.{each.name}")
            if each.name in given
            else pa.nulls(len(values), each.type)
            for each in wanted
        ]
        return pa.StructArray.from_arrays(children, fields=list(wanted), mask=null_mask(values))
    if types.is_map(wanted):
        keys, items = as_pairs(values).flatten().flatten()
        return with_entries(values, keys, retyped(items, wanted.item_type, f"{path}[]"), wanted)
    if types.is_list(wanted):
        elements = retyped(values.flatten(), wanted.value_type, f"{path}[]")
        return pa.ListArray.from_arrays(offsets_of(values), elements, wanted, mask=null_mask(values))
    return convert(values, wanted, path)
