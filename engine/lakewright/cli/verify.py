"""`verify` and `resync` compare tables with their databases, and repair them."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakewright.cli import failures
from lakewright.cli.options import AsJson, Limit, ProjectFile, ProjectTable, ProjectTables
from lakewright.cli.targets import name_in, open_project, selected_tables
from lakewright.cli.terminal import aligned, as_json_value, note, print_json, progress, say
from lakewright.errors import ConfigError, LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.ingest.verification import Repair, Verification
    from lakewright.project import Project


def verify(
    context: typer.Context,
    tables: ProjectTables = None,
    repair: Annotated[bool, typer.Option("--repair", help="Mend the rows that have drifted.")] = False,
    limit: Limit = 100,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Compare tables with their source databases."""
    reports: list[dict[str, Any]] = []
    is_one = len(tables or ()) == 1
    with open_project(project_file) as project:
        for name in selected_tables(project, tables) if tables else _with_a_database(project):
            try:
                with progress(f"Verifying {name}") as show:
                    sources = project.sources(name, show)
                    repaired = sources.repair(limit) if repair else None
                    found = repaired.after if repaired else sources.verify(limit)
            except LakewrightError as error:
                if is_one:
                    raise
                failures.report(context, error, name)
                reports.append({"table": name, "equal": False, "error": failures.describe(error)})
            else:
                reports.append(_as_json(found, repaired))
                if not as_json:
                    _print(found, repaired)
    if as_json:
        print_json(reports[0] if is_one else {"tables": reports})
    if not all(each["equal"] for each in reports):
        raise typer.Exit(1)


def resync(table: ProjectTable, limit: Limit = 100, as_json: AsJson = False, project_file: ProjectFile = None) -> None:
    """Make a table equal its database, while its sources go on."""
    with open_project(project_file) as project, progress(f"Resyncing {table}") as show:
        repaired = project.sources(name_in(project.config, table), show).resync(limit)
    if as_json:
        print_json(_as_json(repaired.after, repaired))
    else:
        _print(repaired.after, repaired)
    if not repaired.after.is_equal:
        raise typer.Exit(1)


def _with_a_database(project: "Project") -> list[str]:
    if names := [name for name, table in project.config.tables.items() if table.verify]:
        return names
    raise ConfigError("No table names a database to compare with. Give one `verify`, or an `initial_load` from one.")


def _as_json(found: "Verification", repaired: "Repair | None") -> dict[str, Any]:
    report = as_json_value(found)
    differences = [{k: v for k, v in each.items() if v or k == "key"} for each in report["differences"]]
    made = {"commits": as_json_value(repaired.instants), "before": _as_json(repaired.before, None)} if repaired else {}
    return {**report, "differences": differences, "equal": found.is_equal, **({"repair": made} if made else {})}


def _print(found: "Verification", repaired: "Repair | None") -> None:
    if repaired and repaired.instants:
        say(f"{found.table}: {repaired.before.summary}", f"{found.table}: {repaired.summary}")
    if found.differences:
        rows = [(each.kind, each.key, each.reason or ", ".join(each.columns)) for each in found.differences]
        width = 3 if any(detail for *_, detail in rows) else 2
        say(*aligned(("difference", "key", "detail")[:width], [row[:width] for row in rows]))
    if found.unstorable:
        say(f"{counted(found.unstorable, 'row')} of the database cannot be stored.")
    say(f"{found.table}: {found.summary}")
    if not found.is_equal and (advice := repaired.advice if repaired else found.advice):
        note(advice)
