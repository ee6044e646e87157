"""Changes a column's type when the user asks for it: further than a write would, but never to another value."""

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import DataError
from lakewright.schema.cast import cast_column, is_number
from lakewright.schema.times import from_year_first

_PADDED = r"^[-+]?0[\dxX]"


def convert(values: pa.Array, target: pa.DataType, name: str) -> pa.Array:
    """Cast as a write would, and also between text and plain types. A time with no zone is taken to be in UTC."""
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
