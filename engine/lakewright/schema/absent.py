"""This module names the columns that rows do not carry. A struct's field has a path, such as `address.zip`."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.execution.batches import Mask, flat, replacing
from lakewright.schema.cast import null_mask
from lakewright.schema.hints import ABSENT
from lakewright.schema.roles import delete_markers


def absent_paths(
    schema: pa.Schema, given: Iterable[pa.Field], contract: TableContract, fold: Callable[[str], str] = str.lower
) -> list[str]:
    """Return the paths that the table has and `given` lacks. Our own columns and delete markers are no data."""
    markers = delete_markers(schema, contract)
    data = (field for field in schema if field.name not in markers and not field.name.startswith("_lakewright_"))
    return list(_lacking(data, given, fold))


def _lacking(stored: Iterable[pa.Field], given: Iterable[pa.Field], fold: Callable[[str], str]) -> Iterator[str]:
    kinds = {fold(field.name): field.type for field in given}
    for field in stored:
        if (kind := kinds.get(fold(field.name))) is None:
            yield field.name
        elif kind != field.type and pa.types.is_struct(kind) and pa.types.is_struct(field.type):
            yield from (f"{field.name}.{path}" for path in _lacking(field.type, kind, fold))


def with_absent(paths: Sequence[str], rows: pa.Table) -> pa.Table:
    """Return the rows with a hint that also lists these paths."""
    listed = pa.repeat(pa.scalar(",".join(paths) or None, pa.string()), rows.num_rows)
    if ABSENT in rows.column_names:
        both = pc.binary_join_element_wise(rows[ABSENT], listed, ",")
        listed, rows = pc.coalesce(both, rows[ABSENT], listed), rows.drop_columns(ABSENT)
    return rows.append_column(ABSENT, listed)


def listed_paths(rows: pa.Table) -> frozenset[str]:
    """Return every path that some row lacks."""
    texts = pc.unique(rows[ABSENT]).drop_null().to_pylist() if ABSENT in rows.column_names else ()
    return frozenset(path for text in texts for path in text.split(","))


def rows_lacking(hints: pa.ChunkedArray) -> dict[str, Mask]:
    """Tell for each listed path which rows lack it, or a struct that it is in. Outer paths come first."""
    encoded = pc.dictionary_encode(flat(hints).fill_null(""))
    lists, numbers = [set(text.split(",")) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
    paths = sorted({each for paths in lists for each in paths} - {""})
    return {path: np.array([not each.isdisjoint(path_and_parents(path)) for each in lists])[numbers] for path in paths}


def path_and_parents(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)]


def type_at(schema: pa.Schema, path: str) -> pa.DataType | None:
    """Return the type of a column or of a struct's field, or None if there is no such path."""
    kind = pa.struct(schema)
    for name in path.split("."):
        if not pa.types.is_struct(kind) or kind.get_field_index(name) < 0:
            return None
        kind = kind.field(name).type
    return kind


def values_at(rows: pa.Table, path: str) -> pa.Array:
    top, *inner = path.split(".")
    return pc.struct_field(flat(rows[top]), inner) if inner else flat(rows[top])


def with_values_at(rows: pa.Table, path: str, values: pa.Array) -> pa.Table:
    """Replace a column or a struct's field. A struct that is null stays so."""
    parent, _, name = path.rpartition(".")
    if not parent:
        return replacing(rows, {name: values})
    outer = values_at(rows, parent)
    children = [
        values if each == name else child for each, child in zip(outer.type.names, outer.flatten(), strict=True)
    ]
    return with_values_at(
        rows, parent, pa.StructArray.from_arrays(children, fields=list(outer.type), mask=null_mask(outer))
    )
