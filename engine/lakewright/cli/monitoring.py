"""`check`, `alerts`, `metrics` and `report` watch a fleet, with or without Dagster."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli import failures
from lakewright.cli.options import AsJson, ProjectFile, ProjectTables
from lakewright.cli.targets import open_project, selected_tables
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.errors import ConfigError, LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.monitoring.monitor import Monitor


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
    from dataclasses import asdict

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
        print_json({"alerts": entries, "destinations": list(map(asdict, backlogs))})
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
