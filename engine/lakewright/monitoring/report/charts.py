"""The report's charts are laid out here, in hundredths of a chart's width and height."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from math import ceil
from typing import NamedTuple

from lakewright.monitoring.formatting import format_size
from lakewright.monitoring.report.overview import LANES, Event
from lakewright.monitoring.store import Sample

_MAX_POINTS = 96
format_count = "{:,.0f}".format
_TRENDS: dict[str, tuple[str, Callable[[float], str]]] = {
    "bytes": ("Size", format_size),
    "log_bytes": ("Log backlog", format_size),
    "lag": ("Source lag", format_count),
    "small_files": ("Small files", format_count),
    "timeline_instants": ("Instants on the timeline", format_count),
}


class Trend(NamedTuple):
    """A trend is one figure over time, on an axis that starts at zero."""

    title: str
    latest: str
    highest: str
    start: datetime
    end: datetime
    points: tuple[tuple[float, float], ...]


class Mark(NamedTuple):
    event: Event
    left: float
    width: float


class Lanes(NamedTuple):
    start: datetime
    end: datetime
    marks: dict[str, list[Mark]]


def trends(samples: Sequence[Sample], events: Sequence[Event]) -> Iterator[Trend]:
    if writes := [(each.began, float(each.rows)) for each in events if each.lane == "write" and each.summary]:
        yield _trend("Rows in each write", writes, format_count)
    for name, (title, format_value) in _TRENDS.items():
        if values := [(time, figures[name]) for time, figures in samples if name in figures]:
            yield _trend(title, values, format_value)


def lanes(events: Sequence[Event], now: datetime) -> Lanes:
    """Place the events on a lane for each kind. A pending instant reaches to the present."""
    start, end = min(each.began for each in events), max(each.ended or max(now, each.began) for each in events)
    marks: dict[str, list[Mark]] = {lane: [] for lane in LANES}
    for each in events:
        left = _position(each.began, start, end)
        marks[each.lane].append(Mark(each, left, round(_position(each.ended or end, start, end) - left, 1)))
    return Lanes(start, end, {lane: in_lane for lane, in_lane in marks.items() if in_lane})


def _trend(title: str, values: Sequence[tuple[datetime, float]], format_value: Callable[[float], str]) -> Trend:
    start, end, highest = values[0][0], values[-1][0], max(value for _, value in values)
    # Where values must share a point it shows the highest, since a peak is what one looks for.
    step = ceil(len(values) / _MAX_POINTS)
    peaks = [max(values[first : first + step], key=lambda each: each[1]) for first in range(0, len(values), step)]
    kept = dict.fromkeys([values[0], *peaks, values[-1]])
    points = tuple((_position(time, start, end), round(100 - 100 * value / (highest or 1), 1)) for time, value in kept)
    return Trend(title, format_value(values[-1][1]), format_value(highest), start, end, points)


def _position(time: datetime, start: datetime, end: datetime) -> float:
    return round(100 * (time - start) / (end - start), 1) if end > start else 0
