"""A cron line's times are given in UTC, so that a span across a change of the clocks has its true length."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim


def firings(cron: str, timezone: str, start: datetime, *, backwards: bool = False) -> Iterator[datetime]:
    """Yield the times at which a cron line fires after `start`, or before it.

    A time that the clocks skip fires just after the change, and one that they repeat fires the first time.
    """
    for time in CronSim(cron, start.astimezone(ZoneInfo(timezone)), reverse=backwards):
        yield time.astimezone(UTC)


def latest_occurrence(firing: datetime, timezone: str) -> datetime:
    """Return the second occurrence of a time that the clocks repeat, which is the one that Dagster takes."""
    return firing.astimezone(ZoneInfo(timezone)).replace(fold=1).astimezone(UTC)
