"""Statuses and alerts are stored as JSON, so a field may be added to them, but never renamed or removed."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from lakewright.config.alerts import Check
from lakewright.services.health import Need

AlertKind = Check | Literal["rollback", "stray_file", "run_failed", "window_missed", "window_overrun", "restart_failed"]
# Each of these is one message about something that has been put right, so it is never open.
NOTICES = ("rollback", "stray_file")

TITLES: dict[AlertKind, str] = {
    "reachable": "unreachable",
    "stuck_instant": "stuck instant",
    "freshness": "stale",
    "source_lag": "source lag",
    "compaction_backlog": "compaction backlog",
    "cleaning_overdue": "cleaning overdue",
    "small_files": "small files",
    "quarantined_rows": "quarantined rows",
    "vanished_columns": "vanished columns",
    "log_gaps": "changes that the log left out",
    "drift": "rows differ from the database",
    "outside_writer": "writer without the lock",
    "catalog_sync": "catalog sync",
    "rollback": "dead instant rolled back",
    "stray_file": "stray base file removed",
    "run_failed": "run failed",
    "window_missed": "window missed",
    "window_overrun": "window overrun",
    "restart_failed": "outside writers not restarted",
}

FIGURES = {
    "bytes": "Size of the current file slices.",
    "file_groups": "File groups.",
    "partitions": "Partitions.",
    "log_files": "Log files that a read must merge.",
    "log_bytes": "Size of the log files that a read must merge.",
    "log_age_seconds": "Age of the oldest change that the read-optimized view lacks.",
    "small_files": "Files that a clustering could join.",
    "reclaimable_files": "Files past the retention.",
    "reclaimable_bytes": "Size of the files past the retention.",
    "timeline_instants": "Instants on the active timeline.",
    "stuck_instants": "Instants that are stuck.",
    "last_write_age_seconds": "Time since the last write.",
    "lag": "Messages and files that the sources hold and the table lacks.",
    "waiting_seconds": "How long a source has had input and none of it was taken.",
    "quarantined_rows": "Rows in quarantine.",
}


@dataclass(frozen=True, slots=True)
class CheckResult:
    """One check of one table has had this result, for this instant, `since` that time. Its texts are plain."""

    passed: bool
    cause: str
    remedy: str
    instant: str | None
    since: datetime


@dataclass(frozen=True, slots=True)
class Streak:
    """A condition has held without a break `since` that time. A different `mark` shows progress, and ends it."""

    since: datetime
    mark: str = ""


@dataclass(frozen=True, slots=True)
class CheckState:
    """One check leaves this for the next, since a single observation cannot tell how long a thing has lasted."""

    last_write: str | None = None
    existed: bool = False
    paused_at: datetime | None = None
    waiting: dict[str, Streak] = field(default_factory=dict)  # by source
    lagging: dict[str, Streak] = field(default_factory=dict)
    caught_up_at: dict[str, datetime] = field(default_factory=dict)  # when each source last had nothing waiting
    stopped: dict[str, str] = field(default_factory=dict)  # the error that each source's waiting input has met
    undone: dict[str, datetime] = field(default_factory=dict)  # when each write was lost from under its checkpoints
    reclaimable: Streak | None = None
    unsynced: Streak | None = None
    drift: str | None = None  # what the last comparison with its database found, unless that was nothing
    # Every rollback up to this instant time has been alerted, and so have the later ones that are listed.
    rollbacks_until: str | None = None
    rollbacks_later: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TableStatus:
    """In a table's status, a check that could not be made keeps its last result, and an unknown figure is absent."""

    table: str
    checked_at: datetime
    checks: dict[Check, CheckResult]
    figures: dict[str, float]
    due: tuple[Need, ...] = ()
    paused_by: str | None = None
    memory: CheckState = field(default_factory=CheckState)

    @property
    def failing(self) -> dict[Check, CheckResult]:
        return {name: result for name, result in self.checks.items() if not result.passed}

    @property
    def passed(self) -> bool:
        return not self.failing


@dataclass(frozen=True, slots=True)
class Alert:
    """An alert reports trouble with its `subject`, which is `table NAME`, `job NAME` or `window NAME`."""

    kind: AlertKind
    subject: str
    table: str | None
    cause: str
    remedy: str
    started_at: datetime
    instant: str | None = None
    run_id: str | None = None

    @property
    def key(self) -> str:
        """Identify the trouble, so that an alert that is found again is not announced again."""
        instant = self.instant if self.kind in ("stuck_instant", "rollback") else None
        return hashlib.sha256(repr((self.kind, self.subject, self.table, instant)).encode()).hexdigest()
