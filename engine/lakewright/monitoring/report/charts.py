"""Where things go in the report's charts, in hundredths of a chart's width and height."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import ceil

from lakewright.monitoring.formatting import format_size
from lakewright.monitoring.records import Sample
from lakewright.monitoring.report.picture import Event

_MOST_POINTS = 96
_LANES = ("write", "compaction", "clustering", "cleaning", "rollback")


def _count(value: float) -> str:
    return f"{value:,.0f}"


_TRENDS: dict[str, tuple[str, Callable[[float], str]]] = {
    "bytes": ("Size", format_size),
    "log_bytes": ("Log backlog", format_size),
    "lag": ("Source lag", _count),
    "small_files": ("Small files", _count),
    "timeline_instants": ("Instants on the timeline", _count),
}


@dataclass(frozen=True, slots=True)
class Trend:
    """Its axis starts at zero."""

    title: str
    latest: str
    highest: str
    start: datetime
    end: datetime
    points: tuple[tuple[float, float], ...]


@dataclass(frozen=True, slots=True)
class Mark:
    event: Event
    left: float
    width: float


@dataclass(frozen=True, slots=True)
class Lanes:
    start: datetime
    end: datetime
    marks: dict[str, list[Mark]]


def trends(samples: Sequence[Sample], events: Sequence[Event]) -> Iterator[Trend]:
    writes = [(each.began, float(each.rows)) for each in events if each.lane == "write" and each.summary]
    if writes:
        yield _trend("Rows in each write", writes, _count)
    for name, (title, spell) in _TRENDS.items():
        if values := [(time, figures[name]) for time, figures in samples if name in figures]:
            yield _trend(title, values, spell)


def lanes(events: Sequence[Event], now: datetime) -> Lanes:
    """A pending instant reaches to the present."""
    start, end = min(each.began for each in events), max(each.ended or max(now, each.began) for each in events)
    marks: dict[str, list[Mark]] = {lane: [] for lane in _LANES}
    for each in events:
        left = _share(each.began, start, end)
        marks[each.lane].append(Mark(each, left, round(_share(each.ended or end, start, end) - left, 1)))
    return Lanes(start, end, {lane: its for lane, its in marks.items() if its})


def _trend(title: str, values: Sequence[tuple[datetime, float]], spell: Callable[[float], str]) -> Trend:
    start, end, highest = values[0][0], values[-1][0], max(value for _, value in values)
    # Of the values that must share a point, the highest: a peak is what one looks for.
    step = ceil(len(values) / _MOST_POINTS)
    peaks = [max(values[first : first + step], key=lambda each: each[1]) for first in range(0, len(values), step)]
    kept = dict.fromkeys([values[0], *peaks, values[-1]])
    points = tuple((_share(time, start, end), round(100 - 100 * value / (highest or 1), 1)) for time, value in kept)
    return Trend(title, spell(values[-1][1]), spell(highest), start, end, points)


def _share(time: datetime, start: datetime, end: datetime) -> float:
    return round(100 * (time - start) / (end - start), 1) if end > start else 0
