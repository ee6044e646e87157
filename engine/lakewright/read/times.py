"""This module turns times, as users give them, into a table's instant times."""

import re
from datetime import UTC, datetime, tzinfo

from lakewright.errors import ConfigError
from lakewright.format.instants import format_time

Time = str | datetime


def instant_time(moment: Time, zone: tzinfo | None) -> str:
    """Accept an instant time, a datetime with a zone, or ISO text, which is in UTC unless it has an offset."""
    try:
        if isinstance(moment, datetime):
            if moment.tzinfo is None:
                raise ConfigError(f"The time {moment} has no zone. Give it one, such as tzinfo=UTC.")
            return format_time(moment, zone)
        if re.fullmatch(r"\d{14}|\d{17}|0+", moment, re.ASCII):
            return moment.ljust(17, "0")
        if moment.isdigit() and len(moment) != len("20260301"):
            raise ValueError("Python would read epoch milliseconds as a date and an hour")
        parsed = datetime.fromisoformat(moment)
        return format_time(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC), zone)
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(
            f"{moment!r} is not a time. Give an instant time such as '20260301100000000', "
            "or a time such as '2026-03-01T10:00:00Z'."
        ) from None
