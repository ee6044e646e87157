"""This module gathers what the report shows, and fills in its templates. It stores nothing and sends no alert."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import jinja2

from lakewright.config.alerts import CHECKS
from lakewright.config.project import TableConfig
from lakewright.errors import StorageError
from lakewright.ingest.tables import storage_of
from lakewright.monitoring.formatting import format_size
from lakewright.monitoring.monitor import Monitor
from lakewright.monitoring.parallel import Steps, in_parallel
from lakewright.monitoring.probe import MAX_LISTING_TIME
from lakewright.monitoring.report import charts
from lakewright.monitoring.report.overview import SIZE_STEPS, TableOverview
from lakewright.monitoring.status import TITLES, Alert, TableStatus
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import counted, format_duration, printable

# The tables share so many rows, so that a large fleet's page still opens at once.
_TOTAL_ROWS, _MIN_ROWS = 6000, 15
_MAX_EVENTS, _MAX_SLICES = 300, 1000


class _Section(NamedTuple):
    config: TableConfig
    status: TableStatus
    overview: TableOverview | None
    trends: tuple[charts.Trend, ...]

    @property
    def state(self) -> str:
        if not self.status.passed:
            return "failing"
        return "paused" if self.status.paused_by else "healthy" if "bytes" in self.status.figures else "not created"


def render(monitor: Monitor, tables: Sequence[str]) -> Iterator[str]:
    known, alerts, control_error = dict[str, TableStatus](), list[Alert](), None
    try:
        known, alerts = monitor.latest(), monitor.alerts()
    except StorageError as error:
        control_error = str(error)
    statuses = {status.table: status for status in monitor.preview(known, tables)}
    overviews = _overviews(monitor, statuses.values())

    sections, failing, totals = [], defaultdict(list), Counter[str]()
    for name in sorted(statuses, key=lambda name: (-len(statuses[name].failing), name.lower())):
        status, overview = statuses[name], overviews.get(name)
        samples = [*([] if control_error else monitor.history(name)), (status.checked_at, status.figures)]
        trends = tuple(charts.trends(samples, overview.events if overview else ()))
        sections.append(_Section(monitor.config.tables[name], status, overview, trends))
        totals.update(status.figures)
        for check in status.failing:
            failing[check].append(status)
    return _page_template().generate(
        project=monitor.config,
        now=monitor.clock.now(),
        sections=sections,
        states=Counter(section.state for section in sections),
        totals=totals,
        failing={check: failing[check] for check in CHECKS if check in failing},
        alerts=[alert for alert in alerts if alert.kind not in CHECKS and alert.table in (None, *statuses)],
        control_error=control_error,
    )


def _overviews(monitor: Monitor, statuses: Iterable[TableStatus]) -> dict[str, TableOverview | None]:
    figures = {status.table: status.figures for status in statuses if "bytes" in status.figures}
    max_events = _fair_share([int(each["timeline_instants"]) for each in figures.values()], _MAX_EVENTS)
    max_slices = _fair_share([int(each["file_groups"]) for each in figures.values()], _MAX_SLICES)

    def probe(name: str) -> Steps[TableOverview | None]:
        yield None, MAX_LISTING_TIME
        # It was read a moment ago. If it cannot be now, its section says so, and the other tables are shown.
        with suppress(Exception):
            snapshot = Snapshot.load(storage_of(monitor.config.tables[name]))
            yield TableOverview(snapshot, max_events, max_slices), MAX_LISTING_TIME

    return dict(in_parallel(figures, probe))


def _fair_share(wanted: Sequence[int], limit: int) -> int:
    """Return how many rows a table may show. What small tables leave unused goes to the large ones."""
    share = bisect_right(range(1, limit + 1), _TOTAL_ROWS, key=lambda rows: sum(min(rows, each) for each in wanted))
    return max(share, min(_MIN_ROWS, limit))


def _page_template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        # A macro's output is Markup, a subclass of str, and its values have been escaped already.
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "size": format_size,
        "span": format_duration,
        "counted": counted,
        "number": charts.format_count,
        "short": lambda count: f"{count / 1000:.1f}k".replace(".0", "") if count >= 1000 else str(count),
        "time": lambda time: f"{time:%Y-%m-%d %H:%M:%S}",
        "share": lambda part, whole: round(100 * part / (whole or 1), 1),
    }
    templates.globals |= {"CHECKS": CHECKS, "TITLES": TITLES, "SIZE_STEPS": SIZE_STEPS, "lanes": charts.lanes}
    return templates.get_template("page.html")
