"""`status` shows the fleet's health from metadata, and `doctor` checks one table by reading all its files."""

import sys
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

import typer
from rich.filesize import decimal as readable_size

from lakewright.cli import failures
from lakewright.cli.options import AsJson, ProjectFile, ProjectTables, TableArgument
from lakewright.cli.targets import open_project, open_target, selected_tables
from lakewright.cli.terminal import aligned, print_json, progress, say
from lakewright.errors import LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright import Health

_HEALTH_COLUMNS = ("size", "last write", "logs", "stale for", "small", "skew", "reclaimable", "timeline", "due")
_COLOURS = {"broken": "red", "stuck": "red", "paused": "yellow"}


def status(
    context: typer.Context, tables: ProjectTables = None, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Show each table's health, and the services that are due.

    No data file is read. It fails, after showing every table, if one is broken.
    """
    from lakewright.project import reports

    with open_project(project_file) as project, progress("Looking at the tables"):
        names = selected_tables(project, tables)
        found = project.health_of_tables(names)
        try:
            pauses = project.pauses(names)
        except LakewrightError as error:
            pauses = {}
            failures.report(context, error)
    states = {name: _state(health, name in pauses) for name, health in found.items()}
    if as_json:
        entries = [
            {
                "table": name,
                "state": states[name],
                "paused_by": pauses.get(name),
                "health": None if isinstance(health, Exception) else reports.as_json(health),
                "error": failures.describe(health) if isinstance(health, Exception) else None,
            }
            for name, health in found.items()
        ]
        print_json({"tables": entries})
    else:
        _print_status(found, states, pauses)
    if "broken" in states.values():
        raise typer.Exit(1)


def _print_status(
    found: Mapping[str, "Health | Exception | None"], states: Mapping[str, str], pauses: Mapping[str, str | None]
) -> None:
    rows = [(name, states[name], *_health_cells(health)) for name, health in found.items()]
    for line, state in zip(aligned(("table", "state", *_HEALTH_COLUMNS), rows), ("", *states.values()), strict=True):
        colour = _COLOURS.get(state) if sys.stdout.isatty() else None
        print(typer.style(line, fg=colour) if colour else line)
    if notes := [f"{name}: {each}" for name, health in found.items() for each in _notes(health, pauses.get(name))]:
        say("", *notes)


def doctor(table: TableArgument, as_json: AsJson = False, project_file: ProjectFile = None) -> None:
    """Read a whole table, and check its files, checksums and keys.

    It changes nothing, and fails if it finds what makes reads fail or give wrong rows.
    """
    from lakewright.project import reports

    with open_target(table, project_file) as target, progress(f"Reading {table}"):
        limits = {"stuck_after": target.project.config.alerts.limits(table).stuck_after} if target.project else {}
        found = target.table.maintenance.doctor(**limits)
    if as_json:
        print_json({"table": table, "sound": found.is_sound, **reports.as_json(found)})
    else:
        for each in found.findings:
            say(f"{'Error' if each.is_error else 'Warning'}: {each.kind.replace('_', ' ')} {each.subject}")
            say(f"  {each.problem}", f"  Remedy: {each.remedy}")
        errors = sum(each.is_error for each in found.findings)
        counts = f"{counted(errors, 'error')}, {counted(len(found.findings) - errors, 'warning')}"
        more = f", and {found.more:,} more not shown" if found.more else ""
        read = f"{counted(found.rows, 'row')} in {counted(found.files, 'file')}"
        say(f"{table}: {counts + more if found.findings else 'sound'} ({read})")
    if not found.is_sound:
        raise typer.Exit(1)


def _state(health: "Health | Exception | None", is_paused: bool) -> str:
    if isinstance(health, Exception):
        return "broken"
    if health and health.stuck:
        return "stuck"
    return "paused" if is_paused else "ok" if health else "not created"


def _health_cells(health: "Health | Exception | None") -> tuple[str, ...]:
    from lakewright.project.reports import format_seconds

    def age(period: timedelta | None) -> str:
        return "-" if period is None else format_seconds(round(period.total_seconds()))

    if health is None or isinstance(health, Exception):
        return ("",) * len(_HEALTH_COLUMNS)
    return (
        readable_size(health.bytes),
        age(health.last_write_age),
        f"{health.log_files:,} ({readable_size(health.log_bytes)})" if health.log_files else "-",
        age(health.read_optimized_age),
        f"{health.small_files:,}",
        f"{health.partition_skew:.1f}",
        readable_size(health.reclaimable_bytes) if health.reclaimable_files else "-",
        f"{health.timeline_length:,}",
        ", ".join(need.service for need in health.needs) or "-",
    )


def _notes(health: "Health | Exception | None", paused_by: str | None) -> Iterator[str]:
    if paused_by:
        yield f"paused by {paused_by}"
    if isinstance(health, Exception):
        yield from failures.describe(health).splitlines()
    elif health:
        yield from (f"the {each.action} {each.requested} is stuck, {each.state}" for each in health.stuck[:10])
        yield from (f"{need.service} is due: {need.reason}" for need in health.needs)
        if other := health.outside_writer:
            yield f"{other.problem} {other.remedy}"
        if health.archival_held_by:
            yield f"archival waits. {health.archival_held_by}"
