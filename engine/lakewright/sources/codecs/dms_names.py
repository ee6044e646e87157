"""The name of a file of DMS tells whether it holds the full load, and otherwise when its changes were written."""

import re
import zoneinfo
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from pathlib import PurePath

# A parallel load puts a segment's number before the name, if it gives the segment no folder.
_LOAD = re.compile(r"(SEGMENT\w+_)?LOAD[0-9A-F]+(\..*)?", re.IGNORECASE)
_TIMED = re.compile(r"(?:CDC_TXN-)?(20\d{6})-?(\d{6})(\d{0,4})(?:\.[A-Za-z].*)?")
_LAST_YEAR = 2072  # of the positions that an int64 can hold


def is_load(name: str) -> bool:
    return bool(_LOAD.fullmatch(name.rpartition("/")[2]))


def holds_transactions(name: str) -> bool:
    """Tell whether the file has the changes of all a task's tables, as under PreserveTransactions."""
    return PurePath(name).name.startswith("CDC_TXN-")


@lru_cache(maxsize=2**18)
def time_in(name: str) -> datetime | None:
    """Return what the task's clock showed, as if that were UTC."""
    if timed := _TIMED.fullmatch(name.rpartition("/")[2]):
        with suppress(ValueError):
            time = datetime.fromisoformat(f"{timed[1]}T{timed[2]}.{timed[3] or 0}").replace(tzinfo=UTC)
            return time if time.year <= _LAST_YEAR else None
    return None


def occurs_twice(time: datetime, zone: str | None) -> bool:
    """Tell whether the clocks of the zone show this time again after they go back. With no zone, those of any."""
    zones = [zoneinfo.ZoneInfo(zone)] if zone else _all_zones()
    offsets = ((each.utcoffset(time.replace(fold=0)), each.utcoffset(time.replace(fold=1))) for each in zones)
    return any(first is not None and second is not None and first > second for first, second in offsets)


@cache
def _all_zones() -> list[zoneinfo.ZoneInfo]:
    return list(map(zoneinfo.ZoneInfo, zoneinfo.available_timezones()))
