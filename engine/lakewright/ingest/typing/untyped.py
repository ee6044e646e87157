"""Some places must be stored before they have a value, as the items of an empty list must. They are text until then.

A place is given by its folded path. The items of a list or a map have the path of their column.
"""

from collections.abc import Container, Iterable, Iterator

import pyarrow as pa

from lakewright.schema.names import fold
from lakewright.schema.types import is_any_list


def leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    """Yield the path and type of each place that holds plain values."""
    for field in fields:
        path, kind = prefix + fold(field.name), field.type
        while pa.types.is_map(kind) or is_any_list(kind):
            kind = kind.item_type if pa.types.is_map(kind) else kind.value_type
        yield from leaves(kind, f"{path}.") if pa.types.is_struct(kind) else [(path, kind)]


def with_untyped(schema: pa.Schema, paths: Container[str]) -> pa.Schema:
    """Return the schema with the null type at these places."""

    def at(path: str, kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([each.with_type(at(f"{path}.{fold(each.name)}", each.type)) for each in kind])
        if pa.types.is_map(kind):
            return pa.map_(kind.key_field, kind.item_field.with_type(at(path, kind.item_type)))
        if pa.types.is_list(kind):
            return pa.list_(kind.value_field.with_type(at(path, kind.value_type)))
        return pa.null() if path in paths and kind == pa.string() else kind

    return pa.schema(each.with_type(at(fold(each.name), each.type)) for each in schema) if paths else schema


def without_null_types(kind: pa.DataType) -> pa.DataType:
    """A struct's field that has had no value waits for one. A place that cannot be left out is text."""

    def or_text(inner: pa.DataType) -> pa.DataType:
        return pa.string() if pa.types.is_null(inner) else without_null_types(inner)

    if pa.types.is_struct(kind):
        fields = [field for field in kind if not pa.types.is_null(field.type)] or kind
        return pa.struct([(field.name, or_text(field.type)) for field in fields])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, or_text(kind.item_type))
    return pa.list_(or_text(kind.value_type)) if is_any_list(kind) else kind


def untyped_places(given: Iterable[pa.Field]) -> set[str]:
    """Return the places that `without_null_types` makes text."""
    fields = [field for field in given if not pa.types.is_null(field.type)]
    stored = dict(leaves(field.with_type(without_null_types(field.type)) for field in fields))
    return {path for path, kind in leaves(fields) if pa.types.is_null(kind) and path in stored}
