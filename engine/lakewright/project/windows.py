"""One table's share of a maintenance window: pause its writers, let them drain, run the services, resume."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

from lakewright import CleaningReport, CompactionReport
from lakewright.config.project import CleaningConfig, WindowConfig
from lakewright.errors import RetryableError
from lakewright.ingest.tables import open_if_created
from lakewright.project.managed import ManagedTable

OnStep = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class TableMaintenance:
    """A report is None if the window lacks that service, or the table has not been created yet."""

    table: str
    compaction: CompactionReport | None = None
    cleaning: CleaningReport | None = None


@dataclass(frozen=True, slots=True)
class WindowReport:
    """Each table of the window is either in `tables` or, with its error, in `failures`."""

    window: str
    tables: tuple[TableMaintenance, ...]
    failures: Mapping[str, Exception]


def maintain(
    managed: ManagedTable,
    window: WindowConfig,
    retention: CleaningConfig,
    *,
    started_at: datetime,
    now: datetime,
    on_step: OnStep,
) -> TableMaintenance:
    name, deadline = managed.config.name, started_at + window.duration
    compaction = cleaning = None
    with managed.ledger.record("window", window.name):
        if now >= deadline:
            raise RetryableError(
                f"Window {window.name!r} ended before it reached table {name!r}, which was left as it was. "
                "Run the window again, or give it a longer `duration`."
            )
        on_step("Pausing the writers")
        with managed.leases.paused(f"window {window.name!r}", deadline, on_step) as verify_pause:
            # Opened only now, since the writer that was drained may have been creating it.
            if table := open_if_created(managed.config):
                for service in dict.fromkeys(window.services):
                    verify_pause()
                    if service == "compact":
                        on_step("Compacting")
                        compaction = managed.compact(table, before_commit=verify_pause)
                    else:
                        on_step("Cleaning")
                        cleaning = managed.clean(table, retention.retain_commits, retention.retain)
        on_step("Resumed the writers")
    return TableMaintenance(name, compaction, cleaning)
