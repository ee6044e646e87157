"""This module converts the plain values at every depth of a column, and keeps its nesting."""

from collections.abc import Callable

import pyarrow as pa

from lakewright.schema.cast import as_pairs, null_mask, offsets_of
from lakewright.schema.names import fold
from lakewright.schema.types import is_any_list

# This takes plain values, and the type that is expected in their place, if any.
ConvertLeaf = Callable[[pa.Array, pa.DataType | None], pa.Array]


def convert_leaves(values: pa.Array, convert: ConvertLeaf, known: pa.DataType | None = None) -> pa.Array:
    """The keys of a map are leaves too, and are expected to be text."""
    kind = values.type
    if pa.types.is_struct(kind) and kind.num_fields:
        children = zip(kind.names, values.flatten(), strict=True)
        converted = [convert_leaves(child, convert, inner_type(known, name)) for name, child in children]
        return pa.StructArray.from_arrays(converted, kind.names, mask=null_mask(values))
    if pa.types.is_map(kind):
        keys, items = (pairs := as_pairs(values)).flatten().flatten()
        keys, items = convert_leaves(keys, convert, pa.string()), convert_leaves(items, convert, inner_type(known))
        return pa.MapArray.from_arrays(offsets_of(pairs), keys, items, mask=null_mask(values))
    if is_any_list(kind):
        items = convert_leaves(values.flatten(), convert, inner_type(known))
        return pa.ListArray.from_arrays(offsets_of(values), items, mask=null_mask(values))
    return convert(values, known)


def leaf_types(kind: pa.DataType) -> list[pa.DataType]:
    if not kind.num_fields:
        return [kind]
    return [leaf for number in range(kind.num_fields) for leaf in leaf_types(kind.field(number).type)]


def inner_type(known: pa.DataType | None, name: str = "") -> pa.DataType | None:
    """Return the type of a struct's field, or of the items of a map or a list."""
    if known is None or not pa.types.is_nested(known):
        return None
    if pa.types.is_struct(known):
        return next((inner.type for inner in known if fold(inner.name) == fold(name)), None)
    return known.item_type if pa.types.is_map(known) else known.value_type
