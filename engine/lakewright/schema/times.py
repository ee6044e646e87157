"""This parses times, and finds timestamps with no zone, which Hudi cannot read or write in table versions 6 and 8."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import DataError

INSTANT = pa.timestamp("us", "UTC")

_CLOCK = (
    r"(?:[Tt ]+(?P<hour>\d\d?)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})0*)?)?)?"
    r" ?(?:[Zz]|UTC|GMT|(?P<offset>[-+]\d\d(?::?\d\d)?))?)?"
)
_YEAR_FIRST = rf"^(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_CLOCK}$"
_ISO_BASIC = r"^(\d{4})(\d\d)(\d\d)T"


def from_year_first(text: pa.Array) -> pa.Array:
    """Parse times in any usual year-first form, taking one with no zone as UTC. Raise ValueError for other text."""
    parts = pc.extract_regex(pc.replace_substring_regex(text, _ISO_BASIC, r"\1-\2-\3T"), _YEAR_FIRST)
    if parts.null_count > text.null_count:
        raise ValueError("not a time")
    year, month, day, hour, minute, second, fraction, offset = parts.flatten()
    month, day, hour, minute, second = (pc.utf8_lpad(part, 2, "0") for part in (month, day, hour, minute, second))
    pieces = (year, "-", month, "-", day, "T", hour, ":", minute, ":", second, ".", pc.utf8_rpad(fraction, 6, "0"))
    return pc.binary_join_element_wise(*pieces, pc.if_else(pc.equal(offset, ""), "Z", offset), "").cast(INSTANT)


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
