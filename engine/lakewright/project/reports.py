"""These functions write reports as JSON, and estimates as text."""

from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from typing import Any

from lakewright.format.instants import Instant
from lakewright.text import format_duration


def as_json(value: object) -> Any:
    """Convert a report, a health or a diagnosis. An instant becomes its requested time, and a duration its seconds."""
    if isinstance(value, Instant):
        return value.requested
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if field.metadata.get("json", True))
        return {name: as_json(getattr(value, name)) for name in shown}
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value


def format_seconds(seconds: float) -> str:
    """Write a duration in its two largest units, and a short one in tenths of a second."""
    return f"{seconds:.1f}s".replace(".0", "") if seconds < 10 else format_duration(round(seconds))
