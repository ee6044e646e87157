"""A window's schedule and its entries in the ledger tell whether it was missed or overran."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from lakewright.config.upkeep import WindowConfig
from lakewright.control.ledger import Run
from lakewright.monitoring.schedules import firings, latest_occurrence
from lakewright.text import counted, format_duration

# Clocks differ, and a run needs a moment to end.
_SLACK = timedelta(minutes=1)


def why_missed(
    window: WindowConfig, runs: Sequence[Run], known_since: datetime, grace: timedelta, now: datetime
) -> str | None:
    """Say why the window was missed, unless a later run made up for it or its schedule was not yet known."""
    times = takewhile(lambda time: time >= known_since, firings(window.cron, window.timezone, now, backwards=True))
    due = next((time for time in times if latest_occurrence(time, window.timezone) + grace <= now), None)
    if due is None or (runs and runs[-1].started_at >= due - _SLACK):
        return None
    local, delay = due.astimezone(ZoneInfo(window.timezone)), format_duration(now - due)
    return f"It was due at {local:%Y-%m-%d %H:%M %Z} ({window.timezone}), and {delay} later it has not begun."


def last_overrun(window: WindowConfig, runs: Sequence[Run], now: datetime) -> tuple[Run, str] | None:
    """Return the last run that overran, and the cause, unless a later run has got through its work in time."""
    allowed = format_duration(window.duration)
    for run in reversed(runs):
        excess = (run.ended_at or now) - run.started_at - window.duration
        if tables := run.counts.get("overran"):
            return run, f"Its {allowed} ran out before its work on {counted(tables, 'table')} was done."
        if excess > _SLACK and run.outcome != "lost":
            return run, f"It {'ran' if run.ended_at else 'has run'} for {format_duration(excess)} past its {allowed}."
        if run.outcome in ("succeeded", "failed"):
            break
    return None
