"""Finds timestamps with no zone, which Hudi's releases for table versions 6 and 8 can neither read nor write."""

from collections.abc import Iterator

import pyarrow as pa
from pyarrow import types

from lakewright.errors import DataError


def zoneless(kind: pa.DataType, path: str = "") -> Iterator[str]:
    """Yield the path of each timestamp in a type that has no zone."""
    if types.is_timestamp(kind) and not kind.tz:
        yield path
    elif types.is_struct(kind):
        for field in kind:
            yield from zoneless(field.type, f"{path}.{field.name}" if path else field.name)
    elif types.is_map(kind) or types.is_list(kind):
        yield from zoneless(kind.item_type if types.is_map(kind) else kind.value_type, f"{path}[]")


def in_utc(kind: pa.DataType) -> pa.DataType:
    """Give the zone UTC to each timestamp in a type that has none, as a source's times are taken to be."""
    if types.is_struct(kind):
        return pa.struct([field.with_type(in_utc(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(kind.key_field, kind.item_field.with_type(in_utc(kind.item_type)))
    if types.is_list(kind):
        return pa.list_(kind.value_field.with_type(in_utc(kind.value_type)))
    return pa.timestamp(kind.unit, kind.tz or "UTC") if types.is_timestamp(kind) else kind


def refuse_zoneless(version: int, schema: pa.Schema, stored: pa.Schema | None = None) -> None:
    """Refuse new timestamps with no zone. Those already `stored` were the choice of the table's earlier engine."""
    if added := set(zoneless(pa.struct(schema))) - set(zoneless(pa.struct(stored or []))):
        raise DataError(
            f"Column {min(added)!r} is a timestamp with no zone, which Hudi cannot read in table version {version}. "
            "Give it the zone UTC, which keeps its digits, or use version 9."
        )
