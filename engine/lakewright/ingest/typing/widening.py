"""This finds the type that an inferred column would have had, if later values had come with its first ones."""

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import DataError
from lakewright.ingest.typing.inference import EXACT_DECIMAL, TypeInferrer, children_of
from lakewright.ingest.typing.parsing import ColumnParser, is_text
from lakewright.schema.cast import cast_column, is_number, plain_values
from lakewright.schema.names import fold
from lakewright.schema.times import INSTANT
from lakewright.schema.types import MAX_DECIMAL_DIGITS, is_any_list

_LOOKS_LIKE_A_NUMBER = r"^([-+]?\d*[.,]?\d+([eE][-+]?\d+)?|-?(nan|NaN|inf|Inf|Infinity))$"
_INTEGER_DIGITS = 19


def needed_type(values: pa.Array, stored: pa.DataType, parser: ColumnParser, as_text: bool) -> pa.DataType:
    """Return `stored`, widened at any depth for these values. `as_text` says that their source has no types."""
    values = plain_values(values)
    if not types.is_nested(values.type):
        return _for_text(values, stored, parser, as_text) if is_text(values.type) else _for_typed(values, stored)
    children = {fold(field.name): child for field, child in children_of(values, values.type)}

    def widened(field: pa.Field, child: pa.Array | None) -> pa.Field:
        return field if child is None else field.with_type(needed_type(child, field.type, parser, as_text))

    if types.is_struct(stored) and types.is_struct(values.type):
        return pa.struct([widened(field, children.get(fold(field.name))) for field in stored])
    if types.is_map(stored) and types.is_map(values.type):
        return pa.map_(stored.key_field, widened(stored.item_field, *children.values()))
    if types.is_list(stored) and is_any_list(values.type):
        return pa.list_(widened(stored.value_field, *children.values()))
    return stored


def _for_text(values: pa.Array, stored: pa.DataType, parser: ColumnParser, as_text: bool) -> pa.DataType:
    if parser.holds(values, stored):
        return stored
    if types.is_integer(stored) and not as_text:
        return pa.int64() if parser.holds(values, pa.int64()) else pa.string()  # its source has made it text
    if not (types.is_integer(stored) or types.is_floating(stored) or types.is_date(stored)):
        return stored
    # A word among numbers is a bad value, and must not change the column for good.
    present = pc.unique(parser.present(values.cast(pa.string())))
    wanted = r"^\d{4}[-/]\d+[-/]\d+[T ]\d+:" if types.is_date(stored) else _LOOKS_LIKE_A_NUMBER
    if parser.holds(present := present.filter(pc.match_substring_regex(present, wanted)), stored):
        return stored
    inferrer = TypeInferrer(parser)
    for some in (present, pa.array(["0"] * types.is_integer(stored), pa.string())):
        inferrer.observe(some, pa.field("", pa.string()))
    own = inferrer.type(keep_text=False)
    if types.is_date(stored):
        return INSTANT if own == INSTANT else stored
    if types.is_integer(stored):
        return stored if inferrer.ambiguity else own
    # A float has forgotten how it was spelt, so it does not become text.
    return next((kind for kind in (pa.float64(), EXACT_DECIMAL) if parser.holds(present, kind)), stored)


def _for_typed(values: pa.Array, stored: pa.DataType) -> pa.DataType:
    given = values.type
    if types.is_date(stored) and types.is_timestamp(given):
        return INSTANT
    if not (is_number(stored) and is_number(given)) or types.is_decimal(stored):
        return stored
    choices = [stored]
    if types.is_integer(stored) and types.is_decimal(given):
        digits = max(_INTEGER_DIGITS + given.scale, given.precision)
        choices.append(pa.decimal128(min(digits, MAX_DECIMAL_DIGITS), given.scale))
    elif types.is_integer(stored) and types.is_integer(given):
        choices += [pa.int64(), pa.decimal128(_INTEGER_DIGITS + 1, 0)]
    else:
        choices += [pa.float64(), EXACT_DECIMAL]
    return next((kind for kind in choices if _casts(values, kind)), stored)


def _casts(values: pa.Array, kind: pa.DataType) -> bool:
    try:
        cast_column(values, kind, "")
    except DataError:
        return False
    return True
