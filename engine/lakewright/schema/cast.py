"""This module converts a column to a table's type: by name at every depth, and only where no value changes."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import DataError
from lakewright.schema.times import from_year_first
from lakewright.schema.types import is_any_list, storable_type, typed_part

_PADDED = r"^(\+\d|-?0[\dxX])"
_WIDER_FLOAT = (pa.float32(), pa.float64())


def match_names(given: Iterable[pa.Field], wanted: list[str], prefix: str = "") -> dict[str, int]:
    """Return the position of each wanted name that was given, in any letter case. Refuse other typed columns."""
    by_lower = {name.lower(): name for name in wanted}
    positions: dict[str, int] = {}
    for position, field in enumerate(given):
        match = by_lower.get(field.name.lower())
        if match is None and typed_part(field.type) is not None:
            raise DataError(
                f"Column {prefix + field.name!r} is not in the table, which has "
                f"{', '.join(prefix + name for name in wanted)}. Drop or rename it."
            )
        if match and positions.setdefault(match, position) != position:
            raise DataError(f"Column {prefix + match!r} is given twice. Drop one of them.")
    return positions


def cast_column(values: pa.Array, target: pa.DataType, path: str) -> pa.Array:
    """Cast values to the table's type, or raise DataError if one would change. `path` names the column."""
    values = plain_values(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    source = values.type
    if types.is_struct(source) and types.is_struct(target):
        return _cast_struct(values, target, path)
    if types.is_map(source) and types.is_map(target):
        keys, items = as_pairs(values).flatten().flatten()
        keys = cast_column(keys, target.key_type, f"{path} (key)")
        return with_entries(values, keys, _cast_field(items, target.item_field, f"{path}[]"), target)
    if is_any_list(source) and types.is_list(target):
        elements = _cast_field(values.flatten(), target.value_field, f"{path}[]")
        return pa.ListArray.from_arrays(offsets_of(values), elements, target, mask=null_mask(values))
    if source == target:
        return values
    if not _is_same_kind(source, target, path):
        lacks_zone = types.is_timestamp(source) and types.is_timestamp(target) and not source.tz
        hint = "Say which zone its times are in" if lacks_zone else "Cast it"
        raise DataError(f"Column {path!r} is {source}, but the table holds {target}. {hint}, then write again.")
    try:
        return _cast_plain(values, target)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {path!r} is {source}, and has a value that the table's {target} cannot hold exactly. "
            "Round or correct it, or migrate the table to a wider type.",
            values=error,
        ) from None


def refuse_nulls(null_count: int, field: pa.Field, path: str) -> None:
    if null_count and not field.nullable:
        raise DataError(f"Column {path!r} is required, but {null_count} of its values are null. Fill them in.")


def plain_values(values: pa.Array) -> pa.Array:
    """Return the plain values of an extension, dictionary or run-end encoded array."""
    if isinstance(values, pa.ExtensionArray):
        return plain_values(values.storage)
    if types.is_dictionary(values.type):
        dictionary = values.dictionary
        if types.is_string_view(dictionary.type):  # Polars gives this type, and `take` has no kernel for it.
            dictionary = dictionary.cast(pa.string())
        return plain_values(dictionary.take(values.indices))
    if types.is_run_end_encoded(values.type):
        return plain_values(pc.run_end_decode(values))
    return values


def _is_same_kind(source: pa.DataType, target: pa.DataType, path: str) -> bool:
    if is_number(target):
        return is_number(source)
    if types.is_timestamp(target):
        return bool(types.is_timestamp(source) and bool(source.tz) == bool(target.tz))
    return bool(storable_type(source, path) == target)


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def _cast_plain(values: pa.Array, target: pa.DataType) -> pa.Array:
    # A float stands for the shortest decimal that reads back as it, so 0.1 is the same value in both.
    if types.is_floating(values.type) and (types.is_decimal(target) or (values.type, target) == _WIDER_FLOAT):
        return values.cast(pa.string()).cast(target)
    if types.is_decimal(values.type) and types.is_floating(target):
        converted = values.cast(pa.string()).cast(target)
        if not converted.cast(pa.string()).cast(values.type).equals(values):
            raise pa.ArrowInvalid("it has more digits than a float")
        return converted
    if types.is_integer(values.type) and types.is_decimal(target):
        # Arrow judges a direct cast by the integer's type, not by its values.
        values = values.cast(pa.decimal128(20, 0))
    converted = values.cast(target)
    if values.type == pa.float64() and target == pa.float32():
        changed = values.filter(pc.and_not(pc.not_equal(converted, values), pc.is_nan(values)))
        if len(changed):
            raise pa.ArrowInvalid(f"{changed[0]} would be rounded")
    return converted


def _cast_field(values: pa.Array, field: pa.Field, path: str, null_parents: int = 0) -> pa.Array:
    """Cast a nested field. A required one may be null only under its `null_parents`."""
    converted = cast_column(values, field.type, path)
    refuse_nulls(converted.null_count - null_parents, field, path)
    return converted


def _cast_struct(values: pa.StructArray, target: pa.StructType, path: str) -> pa.Array:
    positions = match_names(values.type, target.names, f"{path}.")
    given, children = values.flatten(), []
    for field in target:
        child = given[positions[field.name]] if field.name in positions else pa.nulls(len(values))
        children.append(_cast_field(child, field, f"{path}.{field.name}", null_parents=values.null_count))
    return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(values))


def as_pairs(maps: pa.MapArray) -> pa.Array:
    """View maps as lists of key and value structs, for which Arrow has more kernels."""
    return maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))


def with_entries(maps: pa.MapArray, keys: pa.Array, items: pa.Array, kind: pa.MapType | None = None) -> pa.Array:
    """Rebuild maps around new keys and items, which stand for the flattened old ones."""
    return pa.MapArray.from_arrays(offsets_of(as_pairs(maps)), keys, items, kind, mask=null_mask(maps))


def offsets_of(lists: pa.Array) -> pa.Array:
    """Return offsets into `lists.flatten()`, which leaves out whatever a slice or a null list hides."""
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int32())
    return pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])


def null_mask(values: pa.Array) -> pa.Array | None:
    return values.is_null() if values.null_count else None


def convert(values: pa.Array, target: pa.DataType, name: str) -> pa.Array:
    """Cast as a user asks: as a write would, and also between text and plain types. A time with no zone is UTC."""
    source = values.type
    needs_more = pa.string() in (source, target) or (types.is_temporal(source) and types.is_temporal(target))
    if source == target or types.is_nested(source) or types.is_nested(target) or not needs_more:
        return cast_column(values, target, name)
    try:
        return _convert_exactly(values, target)
    except (ValueError, pa.ArrowNotImplementedError):
        shown = _first_inconvertible(values, target)
    spelling = ", such as 2026-03-01 10:00:00" if types.is_string(source) and types.is_timestamp(target) else ""
    raise DataError(
        f"Column {name!r} holds a value that is not exactly a value of {target}{spelling}. "
        "Correct it, or choose another type.",
        values=repr(shown),
    )


def significant_digits(numbers: pa.Array) -> pa.Array:
    """Strip numbers, given as text, of their sign, point, exponent and outer zeros."""
    return pc.ascii_trim(pc.replace_substring_regex(numbers, r"[eE].*|\D", ""), "0")


def _convert_exactly(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Raise ValueError, as Arrow's casts do, if any value would change."""
    if types.is_temporal(target):
        times = (from_year_first(values) if types.is_string(values.type) else values).cast(pa.timestamp("us"))
        converted = times.cast(target)
        changed = pc.not_equal(converted.cast(times.type), times)
    elif is_number(target):
        converted = values.cast(target)
        other_digits = pc.not_equal(significant_digits(converted.cast(pa.string())), significant_digits(values))
        changed = pc.or_(other_digits, pc.match_substring_regex(values, _PADDED))
    else:
        return values.cast(target)
    if changed.true_count:
        raise ValueError("a value would change")
    return converted


def _first_inconvertible(values: pa.Array, target: pa.DataType) -> object:
    """Find the first value that fails, by bisection."""
    while len(values) > 1:
        half = len(values) // 2
        try:
            _convert_exactly(values[:half], target)
            values = values[half:]
        except (ValueError, pa.ArrowNotImplementedError):
            values = values[:half]
    return (values.cast(pa.string()) if types.is_temporal(values.type) else values)[0].as_py()
