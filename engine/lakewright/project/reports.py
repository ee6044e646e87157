"""A service's report as counts for the ledger and for plots, as JSON, and as a line for people."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from typing import Any, TypeAlias

from rich.filesize import decimal as size

from lakewright import (
    ArchivalReport,
    CleaningReport,
    ClusteringReport,
    CompactionReport,
    ExpiryReport,
    Instant,
    RestoreReport,
    RollbackReport,
    SavepointReport,
)
from lakewright.text import counted, format_duration

Report: TypeAlias = (
    ArchivalReport
    | CleaningReport
    | ClusteringReport
    | CompactionReport
    | ExpiryReport
    | RestoreReport
    | RollbackReport
    | SavepointReport
)

_MOST_NAMED = 10


def counts(report: Report) -> dict[str, int]:
    """Its numbers, and the lengths of its lists."""
    values = {field.name: getattr(report, field.name) for field in fields(report)}
    return {
        name: len(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if type(value) in (int, tuple)
    }


def extent(counted: Mapping[str, int]) -> tuple[int, int]:
    """From a report's counts, the bytes read and the files handled, as a `Need` has them."""
    handled = ("slices", "log_files", "files", "archived", "rolled_back", "orphans")
    return counted.get("bytes_read", 0), sum(counted.get(name, 0) for name in handled)


def instant_of(report: Report) -> str | None:
    if isinstance(report, SavepointReport):
        return report.commit
    return None if isinstance(report, ArchivalReport) or not report.instant else report.instant.requested


def as_json(value: object) -> Any:
    """Of a report, a health or a diagnosis. An instant becomes its requested time, and a duration its seconds."""
    if isinstance(value, Instant):
        return value.requested
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value


def as_text(service: str, report: Report) -> str:
    match report:
        case CompactionReport():
            parts = _log_compaction(report) if service == "compact_logs" else _compaction(report)
            parts += [f"{counted(report.left, 'file slice')} left for later"] if report.left else []
        case ClusteringReport():
            parts = _clustering(report)
        case CleaningReport():
            parts = _cleaning(report)
        case ArchivalReport():
            moved = f"{_verb(report, 'archive', 'archived')} {counted(report.archived, 'instant')}"
            parts = [moved if report.archived else "nothing to archive", f"{report.active:,} stay on the timeline"]
            parts += [f"what keeps more from going: {report.held_by}"] if report.held_by else []
        case ExpiryReport():
            dropped = f"{_verb(report, 'drop', 'dropped')} {counted(len(report.partitions), 'partition')}"
            named = f"{dropped} ({size(report.bytes)}): {_some(report.partitions)}"
            parts = [named if report.partitions else "no partition has expired"]
        case RollbackReport():
            parts = _rolled_back(report) or ["nothing to roll back"]
            parts += [f"{_verb(report, 'delete', 'deleted')} {counted(report.files, 'file')}"] if report.files else []
            parts += [f"left the write {instant} alone, as it shows life" for instant in report.live]
        case SavepointReport():
            parts = [_savepoint(service, report)]
        case RestoreReport():
            lost = f"{counted(len(report.discarded), 'instant')} and {counted(report.files, 'file')}"
            restored = f"{_verb(report, 'restore', 'restored')} to {report.to}, without {lost} ({size(report.bytes)})"
            parts = [restored if report.discarded else f"nothing came after {report.to}"]
    return "; ".join(parts)


def span(seconds: float) -> str:
    """In its two largest units: `3h 20m`."""
    return f"{seconds:.1f}s".replace(".0", "") if seconds < 10 else format_duration(round(seconds))


def _compaction(report: CompactionReport) -> list[str]:
    if not report.slices:
        return ["nothing to compact"]
    work = f"{counted(report.slices, 'file slice')} with {counted(report.log_files, 'log file')}"
    if report.instant is None:
        return [f"would compact {work} ({size(report.bytes_read)})"]
    if report.instant.state != "completed":
        return [f"scheduled the compaction {report.instant.requested} of {work} ({size(report.bytes_read)})"]
    return [f"compacted {work} into {size(report.bytes_written)} at {report.instant.requested}"]


def _log_compaction(report: CompactionReport) -> list[str]:
    work = f"{counted(report.log_files, 'log file')} of {counted(report.slices, 'file slice')}"
    return [f"{_verb(report, 'join', 'joined')} {work}{_at(report.instant)}" if report.slices else "no logs to join"]


def _clustering(report: ClusteringReport) -> list[str]:
    if report.skipped:
        return [f"not clustered. {report.skipped}"]
    parts = []
    if report.slices:
        work = f"{_verb(report, 'cluster', 'clustered')} {counted(report.slices, 'file slice')}"
        into = "" if report.dry_run else f" into {counted(report.files_written, 'file')}"
        order = f", sorted {report.sorted_by}" if report.sorted_by else ""
        parts.append(f"{work} ({size(report.bytes_read)}){into}{_at(report.instant)}{order}")
    parts += [f"gave {counted(report.gave_way, 'file group')} up to a writer"] if report.gave_way else []
    parts += [f"{counted(report.left, 'file group')} left for later"] if report.left else []
    return parts or ["nothing to cluster"]


def _cleaning(report: CleaningReport) -> list[str]:
    delete, parts = _verb(report, "delete", "deleted"), _rolled_back(report)
    if report.files:
        parts.append(f"{delete} {counted(report.files, 'file')} ({size(report.bytes)})")
        if report.earliest_retained:
            parts.append(f"the earliest commit kept is {report.earliest_retained}")
    parts += [f"{delete} {counted(report.orphans, 'orphan file')}"] if report.orphans else []
    if report.unexplained:
        parts.append(f"spared what no commit explains, which --all-orphans deletes: {_some(report.unexplained)}")
    parts += ["more is left for later"] if report.unfinished else []
    return parts or ["nothing to clean"]


def _rolled_back(report: CleaningReport | RollbackReport) -> list[str]:
    return [f"{_verb(report, 'roll back', 'rolled back')} the dead write {each}" for each in report.rolled_back]


def _savepoint(service: str, report: SavepointReport) -> str:
    if service == "release_savepoint":
        return f"{_verb(report, 'release', 'released')} the savepoint of {report.commit}"
    if report.existed:
        return f"the commit {report.commit} has a savepoint already"
    files = f"{counted(report.files, 'file')} ({size(report.bytes)})"
    return f"{_verb(report, 'save', 'saved')} the commit {report.commit}, with {files}"


def _verb(report: Report, plain: str, past: str) -> str:
    return f"would {plain}" if report.dry_run else past


def _at(instant: Instant | None) -> str:
    return f" at {instant.requested}" if instant else ""


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")
