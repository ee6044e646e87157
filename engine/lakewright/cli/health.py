"""These commands show the health of a table or of the fleet, and its alerts, with or without Dagster."""

import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as readable_size

from lakewright.cli import failures
from lakewright.cli.options import AsJson, ProjectFile, ProjectTables, TableArgument
from lakewright.cli.targets import open_project, open_target, selected_tables
from lakewright.cli.terminal import aligned, as_json_value, note, print_json, progress, say
from lakewright.errors import ConfigError, LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright import Health
    from lakewright.monitoring.monitor import Monitor

_HEALTH_COLUMNS = ("size", "last write", "logs", "stale for", "small", "skew", "reclaimable", "timeline", "due")
_COLOURS = {"broken": "red", "stuck": "red", "stale columns": "red", "log gaps": "red", "paused": "yellow"}


def status(
    context: typer.Context, tables: ProjectTables = None, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Show each table's health, and the services that are due.

    No data file is read. It fails, after showing every table, if one is broken.
    """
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
                "health": None if isinstance(health, Exception) else health,
                "error": failures.describe(health) if isinstance(health, Exception) else None,
            }
            for name, health in found.items()
        ]
        print_json({"tables": entries})
    else:
        rows = [(name, states[name], *_health_cells(health)) for name, health in found.items()]
        header, *lines = aligned(("table", "state", *_HEALTH_COLUMNS), rows)
        say(header)
        for line, state in zip(lines, states.values(), strict=True):
            print(typer.style(line, fg=_COLOURS[state]) if state in _COLOURS and sys.stdout.isatty() else line)
        if notes := [f"{name}: {each}" for name, health in found.items() for each in _notes(health, pauses.get(name))]:
            say("", *notes)
    if "broken" in states.values():
        raise typer.Exit(1)


def doctor(table: TableArgument, as_json: AsJson = False, project_file: ProjectFile = None) -> None:
    """Read a whole table, and check its files, checksums and keys.

    It changes nothing, and fails if it finds what makes reads fail or give wrong rows.
    """
    with open_target(table, project_file) as target, progress(f"Reading {table}"):
        limits = {"stuck_after": target.project.config.alerts.limits(table).stuck_after} if target.project else {}
        found = target.table.maintenance.doctor(**limits)
    if as_json:
        print_json({"table": table, "sound": found.is_sound, **as_json_value(found)})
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
    if health and health.vanished_columns and not is_paused:
        return "stale columns"
    if health and health.log_gaps and not is_paused:
        return "log gaps"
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
        if columns := ", ".join(health.vanished_columns):
            yield f"a source no longer has {columns}. Say what became of each under `renamed` or `dropped`."
        if gaps := " ".join(health.log_gaps):
            yield f"a source may have left rows wrong. {gaps} `lakewright check` gives the remedy."
        if other := health.outside_writer:
            yield f"{other.problem} {other.remedy}"
        if health.archival_held_by:
            yield f"archival waits. {health.archival_held_by}"


def check(tables: ProjectTables = None, as_json: AsJson = False, project_file: ProjectFile = None) -> None:
    """Check the tables and windows once, and send the alerts.

    Dagster's sensors do the same all the time. It fails if a check does, or if an alert cannot be delivered.
    """
    from lakewright.monitoring.store import ALERT, STATUS

    with open_project(project_file) as project, progress("Checking the tables"):
        monitor = project.monitor
        statuses = sorted(monitor.sweep(tables=selected_tables(project, tables)), key=lambda status: status.table)
        monitor.check_windows()
        monitor.deliver()
        windows = [] if tables else [alert for alert in monitor.alerts() if alert.subject.startswith("window ")]
        errors = [backlog.error for backlog in monitor.backlogs() if backlog.error]
    failing = [status for status in statuses if not status.passed]
    if as_json:
        entries = [STATUS.dump_python(status, mode="json", exclude={"memory"}) for status in statuses]
        print_json({"tables": entries, "windows": [ALERT.dump_python(alert, mode="json") for alert in windows]})
    else:
        for status in failing:
            for name, result in status.failing.items():
                say(f"{status.table}: {name}", f"  {result.cause}", f"  Remedy: {result.remedy}")
        for alert in windows:
            say(f"{alert.subject}: {alert.kind}", f"  {alert.cause}", f"  Remedy: {alert.remedy}")
        say(f"{counted(len(statuses), 'table')} checked, {len(failing):,} failing.")
    for error in errors:
        note(f"Error: {error} Its alerts stay queued.")
    if failing or windows or errors:
        raise typer.Exit(1)


def alerts(
    context: typer.Context,
    test: Annotated[bool, typer.Option("--test", help="Send a test message to each entry of alerts.notify.")] = False,
    dismiss: Annotated[
        str | None, typer.Option(metavar="JOB", help="Clear the alerts of a failed job that will not run again.")
    ] = None,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """List the open alerts, and those not yet delivered."""
    from lakewright.monitoring.messages import run_link
    from lakewright.monitoring.store import ALERT

    with open_project(project_file) as project:
        monitor = project.monitor
        if test:
            _send_tests(context, monitor)
        if dismiss is not None:
            if not any(alert.subject == f"job {dismiss}" for alert in monitor.alerts()):
                raise ConfigError(f"No job {dismiss!r} has an open alert. `lakewright alerts` lists them.")
            monitor.run_succeeded(dismiss)
        open_alerts, backlogs = monitor.alerts(), monitor.backlogs()
    if as_json:
        entries = [ALERT.dump_python(alert, mode="json") for alert in open_alerts]
        print_json({"alerts": entries, "destinations": backlogs})
        return
    for alert in open_alerts:
        about = alert.subject + (f", table {alert.table}" if alert.table and alert.kind == "run_failed" else "")
        say(f"{about}: {alert.kind}, since {alert.started_at:%Y-%m-%d %H:%M} UTC")
        say(f"  {alert.cause}", f"  Remedy: {alert.remedy}")
        if alert.run_id:
            say(f"  Run: {run_link(monitor.config.alerts, alert.run_id)}")
    say(f"{counted(len(open_alerts), 'open alert')}.")
    for each in backlogs:
        if each.queued:
            say(f"{each.queued:,} queued for entry {each.number} of `alerts.notify`. {each.error or ''}".rstrip())


def metrics(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen. There is no login.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The endpoint's port.")] = 9464,
    project_file: ProjectFile = None,
) -> None:
    """Serve the checks' figures to Prometheus."""
    from lakewright.monitoring.metrics import serving

    with open_project(project_file) as project, serving(project.monitor, port, host), suppress(KeyboardInterrupt):
        say(f"Metrics are at http://{f'[{host}]' if ':' in host else host}:{port}/metrics (Ctrl-C stops it)")
        threading.Event().wait()


def report(
    tables: ProjectTables = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    project_file: ProjectFile = None,
) -> None:
    """Write the fleet's health as one HTML page.

    It has each table's checks, timeline, file sizes, slices and trends, and needs nothing but a browser.
    """
    from lakewright.monitoring.report.page import render
    from lakewright.project.atomic import atomic_write

    with open_project(project_file) as project, progress("Looking at the tables"), atomic_write(output) as file:
        for text in render(project.monitor, selected_tables(project, tables)):
            file.write(text.encode(errors="backslashreplace"))
    say(f"Wrote {output}.")


def _send_tests(context: typer.Context, monitor: "Monitor") -> None:
    from lakewright.monitoring.messages import Message

    if not monitor.destinations:
        raise ConfigError(f"{monitor.config.file} names nobody to tell. Add a URL under `alerts.notify`.")
    failed = False
    for destination in monitor.destinations:
        try:
            destination.send(Message("Test of lakewright's alerts", "Alerts will arrive here.", "info"))
        except LakewrightError as error:
            failures.report(context, error)
            failed = True
        else:
            note(f"Sent a test message to {destination.name}.")
    if failed:
        raise typer.Exit(1)
