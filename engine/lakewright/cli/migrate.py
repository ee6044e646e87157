"""`migrate` rebuilds a table under the contract that the project file now gives it."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli.options import AsJson, DryRun, ProjectFile, ProjectTable
from lakewright.cli.targets import name_in_project, open_project
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright import MigrationReport


def migrate(
    table: ProjectTable,
    to: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The new table's folder or URL.  [default: the old one's + -migrated]"),
    ] = None,
    dry_run: DryRun = False,
    forget_deletes: Annotated[
        bool, typer.Option("--forget-deletes", help="Go on even if the tombstones cannot be carried over.")
    ] = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Rebuild a table under the project file's contract.

    The new table gets the old one's rows, checkpoints and tombstones, and is compared with it. The old one is not
    touched.
    """
    table = name_in_project(table, project_file)
    with open_project(project_file) as project, progress(f"Migrating {table}") as show:
        report = project.migrate(table, to, forget_deletes=forget_deletes, dry_run=dry_run, on_step=show)
    file = project.config.file
    line = _path_line(report.destination, file.parent)
    if as_json:
        print_json({"table": table, "dry_run": dry_run, **asdict(report), "path_line": line})
    else:
        say(*_report_lines(table, report, dry_run))
        lead = "Afterwards, to use it," if dry_run else "To use it," if report.identical else "To use it all the same,"
        say(f"{lead} give table {table!r} this line in {file}:", f"    {line}")
    if report.identical is False:
        note(
            f"Error in {table}: the new table's rows differ from the old one's. Rows that the new contract takes for "
            f"one are merged. Unless that is meant, remove {report.destination} and correct the project file."
        )
        raise typer.Exit(1)


def _report_lines(table: str, report: "MigrationReport", dry_run: bool) -> list[str]:
    built, carried, forgot = (
        ("would build", "would carry", "would forget") if dry_run else ("built", "carried", "forgot")
    )
    sources = f" ({', '.join(report.checkpoints)})" if report.checkpoints else ""
    lines = [f"the old table's {change}" for change in report.changes] or ["the contract is the same"]
    lines.append(
        f"{carried} {counted(report.rows_before, 'row')}, {counted(report.tombstones_carried, 'tombstone')} and "
        f"{counted(len(report.checkpoints), 'checkpoint')}{sources}"
    )
    if report.tombstones_dropped:
        lines.append(f"{forgot} {counted(report.tombstones_dropped, 'tombstone')}: a late row can revive such a key")
    if report.rows_after is not None:
        comparison = "identical" if report.identical else "they differ"
        lines.append(f"compared {counted(report.rows_before, 'old row')} with {report.rows_after:,} new: {comparison}")
    return [f"{table}: {built} {report.destination} from {report.source}", *(f"  {line}" for line in lines)]


def _path_line(location: str, project_folder: Path) -> str:
    """Write the project file's `path` line, in quotes unless YAML is sure to read it as this text."""
    from lakewright.config.document import escape_variables

    is_inside = Path(location).is_relative_to(project_folder)
    path = escape_variables(f"./{Path(location).relative_to(project_folder)}" if is_inside else location)
    is_plain = re.fullmatch(r"(s3a?://)?[A-Za-z0-9_./-]+", path)
    return f"path: {path if is_plain else json.dumps(path, ensure_ascii=False)}"
