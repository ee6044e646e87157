"""This module converts the dates and times that Spark and Hive wrote in Java's old calendar.

That calendar is Julian before 15 October 1582, and knows no local mean time before 1900. A date keeps its name: what
was written as 1 January of the year 1 is read as that day of the Gregorian calendar, as Spark reads it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Positions

_FIRST_GREGORIAN_DAY, _FIRST_DAY_OF_1900 = -141_427, -25_567
_JULIAN_FIRST_OF_MARCH = -719_470  # of the year 0
_DAY = 86_400_000_000
_SPARK = "org.apache.spark."


@dataclass(frozen=True, slots=True)
class LegacyCalendar:
    """This says which of a file's values are in the old calendar. `int96` are Parquet's old timestamps."""

    dates: bool = False
    instants: bool = False
    int96: bool = False
    zone: str = "UTC"

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "LegacyCalendar":
        """Go by what the writer noted in a Parquet or Avro file."""
        version = [int(part) for part in metadata.get(f"{_SPARK}version", "").split(".")[:2] if part.isdecimal()]
        is_legacy = f"{_SPARK}legacyDateTime" in metadata or [0] < version < [3, 0]
        int96 = f"{_SPARK}legacyINT96" in metadata or [0] < version < [3, 1] or (is_legacy and not version)
        is_hives = metadata.get("writer.date.proleptic", metadata.get("writer.proleptic")) == "false"
        return cls(is_legacy or is_hives, is_legacy, int96, metadata.get(f"{_SPARK}timeZone", "UTC"))

    def convert(self, values: pa.Array, is_int96: bool = False) -> pa.Array:
        kind = values.type
        if self.dates and kind == pa.date32():
            days = values.view(pa.int32()).fill_null(0).to_numpy().astype(np.int64)
            return pa.array(_gregorian(days).astype(np.int32), mask=values.is_null().to_numpy(False)).view(kind)
        is_instant = pa.types.is_timestamp(kind) and kind.unit != "ns" and (is_int96 or kind.tz)
        if is_instant and (self.int96 if is_int96 else self.instants):
            return self._instants(values.cast(pa.timestamp("us", kind.tz))).cast(kind)
        return values

    def _instants(self, values: pa.Array) -> pa.Array:
        is_old = pc.less(values.view(pa.int64()), _FIRST_DAY_OF_1900 * _DAY).fill_null(False)
        if not is_old.true_count:
            return values
        # Before 1900 the old calendar applies the zone's present offset.
        present, zone = self._offset(), self.zone
        days, clock = np.divmod(values.filter(is_old).view(pa.int64()).to_numpy() + present, _DAY)
        local = pa.array(_gregorian(days) * _DAY + clock, pa.timestamp("us"))
        instants = pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
        return pc.replace_with_mask(values, is_old, instants.view(values.type))

    def _offset(self) -> int:
        try:
            zone = ZoneInfo(self.zone)
        except (ZoneInfoNotFoundError, ValueError):
            raise DataError(
                f"has times before 1900 in Spark's legacy calendar, for the unknown zone {self.zone!r:.60}. "
                "Write it again with the rebase mode CORRECTED."
            ) from None
        offsets = (datetime(2030, month, 1, tzinfo=zone).utcoffset() or timedelta() for month in (1, 7))
        return min(offsets) // timedelta(microseconds=1)


def _gregorian(days: Positions) -> Positions:
    """A 29 February that only the Julian calendar has becomes 1 March."""
    since_march = days - _JULIAN_FIRST_OF_MARCH
    centuries = (4 * since_march + 3) // 1461 // 100
    return np.where(days < _FIRST_GREGORIAN_DAY, days + 2 - centuries + centuries // 4, days)
