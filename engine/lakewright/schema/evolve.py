"""A schema evolves by Hudi's rules: it widens to take a batch, and older files are read in its present types."""

from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.schema.cast import as_pairs, null_mask, offsets_of, plain_values, with_entries
from lakewright.schema.types import MAX_DECIMAL_DIGITS, MAX_NESTING, is_any_list, storable_schema, typed_part

# This maps each field to its name in the file (None if it was added since), and to the renames of its own fields.
# A field that is not listed has kept its name. Lists and maps pass this on to their values.
Renames = Mapping[str, tuple[str | None, "Renames"]]


def evolve(values: pa.Array, target: pa.DataType, renames: Renames) -> pa.Array:
    """Return stored values in the `target` type. Raise ValueError where no evolution leads there."""
    if values.type == target and not renames:
        return values
    values = plain_values(values)
    source = values.type
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if types.is_struct(source) and types.is_struct(target):
        given = dict(zip(source.names, values.flatten(), strict=True))
        children = [evolve_field(given, len(values), field, renames) for field in target]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(values))
    if types.is_map(source) and types.is_map(target):
        keys, items = as_pairs(values).flatten().flatten()
        return with_entries(values, evolve(keys, target.key_type, {}), evolve(items, target.item_type, renames), target)
    if is_any_list(source) and types.is_list(target):
        elements = evolve(values.flatten(), target.value_type, renames)
        return pa.ListArray.from_arrays(offsets_of(values), elements, target, mask=null_mask(values))
    if types.is_nested(source) or types.is_nested(target):
        raise ValueError(f"it has {source} where the table has {target}")
    return _promote(values, target)


def evolve_field(given: Mapping[str, pa.Array], length: int, field: pa.Field, renames: Renames) -> pa.Array:
    """Find a field among a file's columns and evolve it. One that the file lacks is null."""
    name, inner = renames.get(field.name, (field.name, {}))
    if name and name not in given:  # Spark ignores letter case.
        name = next((other for other in given if other.lower() == name.lower()), None)
    return evolve(given[name], field.type, inner) if name else pa.nulls(length, field.type)


def _promote(values: pa.Array, target: pa.DataType) -> pa.Array:
    source = values.type
    if types.is_timestamp(source) and types.is_timestamp(target) and (source.unit, target.unit) == ("us", "ms"):
        # Hudi up to 1.0 labelled a millisecond column's values as microseconds, and left them as they were.
        return values.view(pa.int64()).cast(target)
    if types.is_floating(source) and types.is_string(target):
        return java_text(values)
    if types.is_floating(source) and (types.is_float64(target) or types.is_decimal(target)):
        # Hudi widens through text, so the float 0.1 becomes the double 0.1.
        return values.cast(pa.string()).cast(target)
    if types.is_integer(source) and types.is_decimal(target):
        values = values.cast(pa.decimal128(20, 0))
    return values.cast(target, safe=not types.is_floating(target))


def java_text(numbers: pa.Array) -> pa.Array:
    """Print floats as Java does: always with a fraction, and with an exponent outside 0.001 to 10 million."""
    texts = pc.replace_substring_regex(numbers.cast(pa.string()), r"^(-?\d+)$", r"\1.0")
    size = pc.abs(numbers)
    ordinary = pc.or_(pc.equal(size, 0), pc.and_(pc.greater_equal(size, 1e-3), pc.less(size, 1e7)))
    unusual = pc.invert(ordinary.fill_null(True))
    distinct = pc.dictionary_encode(texts.filter(unusual))
    scientific = pa.array([_with_exponent(Decimal(text)) for text in distinct.dictionary.to_pylist()], pa.string())
    return pc.replace_with_mask(texts, unusual, scientific.take(distinct.indices))


def _with_exponent(number: Decimal) -> str:
    if not number.is_finite():
        return str(number)
    digits, _, exponent = f"{number.normalize():E}".partition("E")
    return f"{digits if '.' in digits else digits + '.0'}E{int(exponent)}"


def widen_schema(schema: pa.Schema, given: Iterable[pa.Field], fixed: Collection[str] = ()) -> pa.Schema:
    """Return a schema that also holds the `given` columns. None is dropped or narrowed, and `fixed` ones stay.

    Columns are added at any depth, and types widen only at the top. If no wider type holds both, the table's stays.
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
