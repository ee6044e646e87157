"""Several services use these phrases to describe their reports."""

from collections.abc import Sequence

from lakewright.format.instants import Instant
from lakewright.services.service import Report
from lakewright.text import counted

_MOST_NAMED = 10


def verb(report: Report, infinitive: str, past: str) -> str:
    return f"would {infinitive}" if report.dry_run else past


def at_instant(instant: Instant | None) -> str:
    return f" at {instant.requested}" if instant else ""


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")


def left_for_later(number: int, noun: str) -> list[str]:
    return [f"{counted(number, noun)} left for later"] if number else []
