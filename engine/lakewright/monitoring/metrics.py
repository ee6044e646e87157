"""The Prometheus endpoint serves what the last checks stored, so a scrape touches no table and no source."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lakewright.errors import ConfigError, LakewrightError
from lakewright.monitoring.monitor import Monitor
from lakewright.monitoring.status import FIGURES, NOTICES, TITLES

DEFAULT_PORT = 9464


@contextmanager
def serving(monitor: Monitor, port: int = DEFAULT_PORT, host: str = "127.0.0.1") -> Iterator[int]:
    """Serve the metrics from threads until the block ends, and yield the port."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(monitor))
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        cause = str(error.strerror).lower()
        raise ConfigError(f"Metrics cannot be served on {host}, port {port}: {cause}. Choose another.") from None
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class _StatusCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            stored = [*self._table_gauges(), *self._alert_gauges()]
        except LakewrightError:
            stored = []
        yield _gauge("control_up", "1 if the control database answers.", (), {(): bool(stored)})
        yield _gauge("tables", "Tables in the project file.", (), {(): len(self._monitor.config.tables)})
        yield from stored

    def _table_gauges(self) -> Iterator[GaugeMetricFamily]:
        latest = self._monitor.latest().values()
        failing = {(each.table, name): not found.passed for each in latest for name, found in each.checks.items()}
        yield _gauge("check_failing", "1 if the check fails.", ("table", "check"), failing)
        times = {(each.table,): each.checked_at.timestamp() for each in latest}
        yield _gauge("table_checked_timestamp_seconds", "When the table was last checked.", ("table",), times)
        paused = {(each.table,): each.paused_by is not None for each in latest}
        yield _gauge("table_paused", "1 if the table's writers are paused.", ("table",), paused)
        for name, description in FIGURES.items():
            values = {(each.table,): each.figures[name] for each in latest if name in each.figures}
            yield _gauge(f"table_{name}", description, ("table",), values)

    def _alert_gauges(self) -> Iterator[GaugeMetricFamily]:
        counts, backlogs = Counter(alert.kind for alert in self._monitor.alerts()), self._monitor.backlogs()
        by_kind = {(kind,): counts[kind] for kind in TITLES if kind not in NOTICES}
        yield _gauge("alerts_open", "Open alerts.", ("kind",), by_kind)
        queued = {(str(each.number),): each.queued for each in backlogs}
        yield _gauge("alerts_queued", "Alerts that an entry of alerts.notify has yet to get.", ("destination",), queued)
        failing = {(str(each.number),): each.error is not None for each in backlogs}
        yield _gauge("delivery_failing", "1 if the last message to that entry failed.", ("destination",), failing)


def _gauge(name: str, description: str, labels: Sequence[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"lakewright_{name}", description, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, float(value))
    return gauge
