"""`window`, `compact`, `clean` and `rollback`: a table's upkeep, run now."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as readable_size

from lakewright.cli import failures
from lakewright.cli.options import AsJson, DryRun, ProjectFile, TableArgument
from lakewright.cli.targets import name_in_project, open_project, open_target
from lakewright.cli.terminal import counted, print_json, progress, say
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from datetime import timedelta

    from lakewright import CleaningReport, CompactionReport, RollbackReport
    from lakewright.project import TableMaintenance


def window(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A window of the project file.")],
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Run a maintenance window now: pause, maintain, resume."""
    with open_project(project_file) as project, progress(f"Window {name}") as show:
        report = project.run_window(name, on_step=show)
    if as_json:
        failed = [
            {"table": table, "compaction": None, "cleaning": None, "error": failures.describe(error)}
            for table, error in report.failures.items()
        ]
        print_json({"window": name, "tables": [*map(_maintenance_as_json, report.tables), *failed]})
    else:
        for done in report.tables:
            say(f"{done.table}: {_maintenance_as_text(done)}")
    for table, error in report.failures.items():
        failures.report(context, error, table)
    if report.failures:
        raise typer.Exit(1)


def compact(
    table: TableArgument, dry_run: DryRun = False, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Fold a table's log files into new base files."""
    with open_target(table, project_file) as target, progress(f"Compacting {table}"):
        if target.project:
            report = target.project.compact(table, dry_run=dry_run)
        else:
            report = target.table.maintenance.compact(dry_run=dry_run)
    if as_json:
        print_json({"table": table, **_compaction_as_json(report)})
    else:
        say(f"{table}: {_compaction_as_text(report)}")


def clean(
    table: TableArgument,
    retain_commits: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the files that the last N commits need.")
    ] = None,
    retain: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Keep the files that were in use this long ago: 24h, 7d.")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Delete a table's superseded files.

    With neither --retain-commits nor --retain, a table of the project keeps what its `cleaning` says, and any other
    keeps 10 commits.
    """
    if retain_commits is not None and retain is not None:
        raise ConfigError("Give --retain-commits or --retain, not both.")
    period = None if retain is None else _duration(retain)
    if retain_commits is None and period is None:
        # Giving a table by its path must not delete files that its project keeps.
        table = name_in_project(table, project_file)
    with open_target(table, project_file) as target, progress(f"Cleaning {table}"):
        if target.project:
            report = target.project.clean(table, retain_commits=retain_commits, retain=period, dry_run=dry_run)
        else:
            report = target.table.maintenance.clean(retain_commits=retain_commits, retain=period, dry_run=dry_run)
    assert report is not None, "open_target has found the table"
    if as_json:
        print_json({"table": table, **_cleaning_as_json(report)})
    else:
        say(f"{table}: {_cleaning_as_text(report)}")


def rollback(
    table: TableArgument, dry_run: DryRun = False, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Remove the writes whose process has died.

    None of their rows was ever visible. A write that shows life is left alone.
    """
    with open_target(table, project_file) as target, progress(f"Rolling back {table}"):
        if target.project:
            report = target.project.rollback(table, dry_run=dry_run)
        else:
            report = target.table.maintenance.rollback(dry_run=dry_run)
    if as_json:
        print_json({"table": table, **asdict(report), "instant": report.instant and report.instant.requested})
    else:
        say(f"{table}: {_rollback_as_text(report)}")


def _duration(text: str) -> "timedelta":
    from pydantic import TypeAdapter, ValidationError

    from lakewright.config.values import Duration

    try:
        return TypeAdapter(Duration).validate_python(text)
    except ValidationError as error:
        raise ConfigError(f"--retain {text!r}: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None


def _maintenance_as_text(done: "TableMaintenance") -> str:
    parts = [_compaction_as_text(done.compaction)] if done.compaction else []
    parts += [_cleaning_as_text(done.cleaning)] if done.cleaning else []
    return "; ".join(parts) or "not created yet"


def _compaction_as_text(report: "CompactionReport") -> str:
    if not report.slices:
        return "nothing to compact"
    work = f"{counted(report.slices, 'file slice')} with {counted(report.log_files, 'log file')}"
    if report.instant is None:
        return f"would compact {work} ({readable_size(report.bytes_read)})"
    return f"compacted {work} into {readable_size(report.bytes_written)} at {report.instant.requested}"


def _cleaning_as_text(report: "CleaningReport") -> str:
    roll_back, delete = ("would roll back", "would delete") if report.dry_run else ("rolled back", "deleted")
    parts = [f"{roll_back} the dead write {instant}" for instant in report.rolled_back]
    if report.files:
        parts.append(f"{delete} {counted(report.files, 'file')} ({readable_size(report.bytes)})")
        if report.earliest_retained:
            parts.append(f"the earliest commit kept is {report.earliest_retained}")
    return "; ".join(parts) or "nothing to clean"


def _rollback_as_text(report: "RollbackReport") -> str:
    roll_back, delete = ("would roll back", "would delete") if report.dry_run else ("rolled back", "deleted")
    parts = [f"{roll_back} the dead write {instant}" for instant in report.rolled_back] or ["nothing to roll back"]
    if report.files:
        parts.append(f"{delete} {counted(report.files, 'file')}")
    return "; ".join([*parts, *(f"left the write {instant} alone, as it shows life" for instant in report.live)])


def _maintenance_as_json(done: "TableMaintenance") -> dict[str, object]:
    return {
        "table": done.table,
        "compaction": done.compaction and _compaction_as_json(done.compaction),
        "cleaning": done.cleaning and _cleaning_as_json(done.cleaning),
        "error": None,
    }


def _compaction_as_json(report: "CompactionReport") -> dict[str, object]:
    from lakewright.project.managed import compaction_counts

    instant = report.instant and report.instant.requested
    return {"dry_run": report.dry_run, "instant": instant, **compaction_counts(report)}


def _cleaning_as_json(report: "CleaningReport") -> dict[str, object]:
    return {
        "dry_run": report.dry_run,
        "instant": report.instant and report.instant.requested,
        "files": report.files,
        "bytes": report.bytes,
        "earliest_retained": report.earliest_retained,
        "rolled_back": list(report.rolled_back),
    }
