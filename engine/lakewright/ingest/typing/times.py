"""Parses text into instants. A time with no zone is in UTC, so every spelling of one instant gives one value."""

import contextlib
import re

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import ConfigError
from lakewright.execution.sql import Workspace, cause, literal
from lakewright.schema.times import INSTANT, from_year_first

# A day and a month that are both numbers, in an order that the text does not tell.
DAY_OR_MONTH_FIRST = r"^(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d\d)(?:[ T,]+\d{1,2}:\d\d.*)?$"

_NAMED_MONTH = r"^(\d{1,2}[ -][A-Za-z]{3,9}[ -]|[A-Za-z]{3,9} \d{1,2},? )\d{4}"
_NAMED_MONTH_FORMATS = [
    day + clock
    for day in ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


def parse_instants(text: pa.Array, time_format: str | None, workspace: Workspace) -> pa.Array:
    """Parse times. Raise ValueError if any value is not a time, or is finer than a microsecond."""
    if time_format and time_format.startswith("epoch_"):
        return _from_epoch(text, time_format.removeprefix("epoch_"))
    if time_format:
        return _strptime(text, [time_format], workspace)
    # A failing cast is slow, so one value says which to try.
    for arrow_type in (INSTANT, pa.timestamp("us")):
        with contextlib.suppress(pa.ArrowInvalid):
            text.drop_null()[:1].cast(arrow_type)
            return text.cast(arrow_type).cast(INSTANT)
    named = pc.match_substring_regex(text, _NAMED_MONTH)
    instants = from_year_first(pc.if_else(named, None, text))
    if pc.any(named).as_py():
        return pc.coalesce(instants, _strptime(pc.if_else(named, text, None), _NAMED_MONTH_FORMATS, workspace))
    return instants


def has_clock(time_format: str) -> bool:
    return bool(re.search(r"^epoch_|%-?[HIMSTXc]", time_format))


def possible_formats(value: str) -> str | None:
    """Say which `time_formats` entries could read a date such as 01/03/2026, or return None if none could."""
    if not (found := re.match(DAY_OR_MONTH_FIRST, value.strip())):
        return None
    first, separator, second, year = int(found[1]), found[2], int(found[3]), found[4]
    rest = "%Y" if len(year) == 4 else "%y"
    rest += {0: "", 1: " %H:%M"}.get(value.count(":"), " %H:%M:%S")
    orders = (("day", first, second, ("%d", "%m")), ("month", second, first, ("%m", "%d")))
    options = [
        f"its {leader} first ('{separator.join([*order, rest])}')"
        for leader, day, month, order in orders
        if 1 <= month <= 12 and 1 <= day <= 31
    ]
    remedy = "Give the column's format under the source's `time_formats`"
    return f"may have {' or '.join(options)}. {remedy}" if options else None


def _from_epoch(text: pa.Array, unit: str) -> pa.Array:
    if pc.any(pc.invert(pc.match_substring_regex(text, r"^-?\d{1,19}(\.\d{1,6}0*)?$"))).as_py():
        raise ValueError("not a number")
    microseconds = {"s": "1000000", "ms": "1000", "us": "1", "ns": "0.001"}[unit]
    scaled = pc.multiply(text.cast(pa.decimal128(25, 6)), pa.scalar(microseconds).cast(pa.decimal128(10, 3)))
    numbers = scaled.cast(pa.int64())
    if (pc.max(pc.abs(numbers)).as_py() or 0) >= 253_402_300_800 * 10**6:
        raise ValueError("after the year 9999: the unit is wrong")
    return numbers.cast(INSTANT)


def _strptime(text: pa.Array, formats: list[str], workspace: Workspace) -> pa.Array:
    """Parse by DuckDB, as Arrow's strptime has no %f, and turns 30 February into March."""
    with workspace.connect() as connection:
        connection.register("given", pa.table({"text": text}))
        query = f"SELECT try_strptime(text, [{', '.join(map(literal, formats))}])::TIMESTAMPTZ FROM given"
        try:
            instants = connection.sql(query).to_arrow_table().column(0).combine_chunks()
        except duckdb.Error as error:
            raise ConfigError(f"An entry of `time_formats` is not a strptime format: {cause(error)}") from error
    if instants.null_count > text.null_count:
        raise ValueError("not in the format")
    return instants
