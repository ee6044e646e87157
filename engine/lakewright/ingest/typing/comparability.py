"""Checks that two sources mean the same by the ordering column, whose type says nothing of unit or spelling."""

import re
from dataclasses import dataclass, field
from statistics import median

import pyarrow as pa
import pyarrow.compute as pc

# The years 1990 to 2100, in seconds since 1970. No two units overlap over that span.
_FIRST, _LAST = 631_152_000, 4_102_444_800
_UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_YEAR = 365 * 86_400


@dataclass(slots=True)
class OrderingSummary:
    """Summarises one source's ordering values. A few odd ones, such as zeros, do not count."""

    example: str = ""
    is_time: bool = False
    _middles: list[float] = field(default_factory=list)
    spellings: set[str] = field(default_factory=set)

    def add(self, values: pa.Array) -> None:
        values = values.drop_null()
        if not len(values) or pa.types.is_date(values.type):
            return
        if pa.types.is_string(values.type):
            self.example = self.example or repr(values[0].as_py())
            self.spellings |= {re.sub(r"\d", "0", text) for text in values[:100].to_pylist()}
            return
        middle = values.take(pc.sort_indices(values)[len(values) // 2 :][:1])
        self.is_time = pa.types.is_timestamp(values.type)
        self.example = self.example or str(middle.cast(pa.string())[0].as_py())
        self._middles.append(middle.cast(pa.int64())[0].as_py() / 10**6 if self.is_time else float(middle[0].as_py()))

    @property
    def middle(self) -> float | None:
        return median(self._middles) if self._middles else None

    @property
    def unit(self) -> str | None:
        """Return the unit of numbers that look like times."""
        return next((name for name, size in _UNITS.items() if _FIRST <= (self.middle or 0) / size <= _LAST), None)


def mismatch(first: OrderingSummary, second: OrderingSummary) -> str | None:
    """Say why the two cannot be compared, with the remedy, or return None."""
    if first.spellings and second.spellings:
        all_times = all(re.match(r"0000-?00-?00|0+$", spelling) for spelling in first.spellings | second.spellings)
        if all_times and first.spellings.isdisjoint(second.spellings):
            return "as text, two spellings do not sort by value. Declare the column as a timestamp or a number"
    if first.middle is None or second.middle is None:
        return None
    if first.is_time:
        # Seconds that were taken for milliseconds all fall in January 1970.
        if (0 < first.middle < _YEAR) != (0 < second.middle < _YEAR) and max(first.middle, second.middle) > _FIRST:
            return "they differ in unit, so one would always lose. Correct that source's `time_formats`"
    elif first.unit and second.unit and first.unit != second.unit:
        remedy = "Give each source's unit under its `time_formats`, or convert one in a `transform`"
        return f"they differ in unit, {first.unit} and {second.unit}, so one would always lose. {remedy}"
    return None
