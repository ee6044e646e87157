"""Parses times that are written year first, in any of the usual forms. One with no zone is in UTC."""

import pyarrow as pa
import pyarrow.compute as pc

INSTANT = pa.timestamp("us", "UTC")

_CLOCK = (
    r"(?:[Tt ]+(?P<hour>\d\d?)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})0*)?)?)?"
    r" ?(?:[Zz]|UTC|GMT|(?P<offset>[-+]\d\d(?::?\d\d)?))?)?"
)
_YEAR_FIRST = rf"^(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_CLOCK}$"
_ISO_BASIC = r"^(\d{4})(\d\d)(\d\d)T"


def from_year_first(text: pa.Array) -> pa.Array:
    """Return the instants of the texts. Raise ValueError if any is no such time."""
    parts = pc.extract_regex(pc.replace_substring_regex(text, _ISO_BASIC, r"\1-\2-\3T"), _YEAR_FIRST)
    if parts.null_count > text.null_count:
        raise ValueError("not a time")
    year, month, day, hour, minute, second, fraction, offset = parts.flatten()
    month, day, hour, minute, second = (pc.utf8_lpad(part, 2, "0") for part in (month, day, hour, minute, second))
    pieces = (year, "-", month, "-", day, "T", hour, ":", minute, ":", second, ".", pc.utf8_rpad(fraction, 6, "0"))
    return pc.binary_join_element_wise(*pieces, pc.if_else(pc.equal(offset, ""), "Z", offset), "").cast(INSTANT)
