"""`validate` checks a project before it runs, and writes nothing."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from lakewright.cli import failures
from lakewright.cli.options import AsJson, ProjectFile
from lakewright.cli.targets import open_project
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.errors import LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.ingest.validation import TableCheck


def validate(context: typer.Context, as_json: AsJson = False, project_file: ProjectFile = None) -> None:
    """Check the project, its sources and its storage."""
    from lakewright.config.readers import read_optimized_warning
    from lakewright.ingest.validation import TableCheck, check_table
    from lakewright.project.syncing import catalog_problems

    checks, problems = [], []
    with open_project(project_file) as project:
        try:
            project.check_control()
            for destination in project.monitor.destinations:
                destination.check()
        except LakewrightError as error:
            problems.append(str(error))
            failures.report(context, error)
        for table in project.config.tables.values():
            try:
                with progress(f"Checking {table.name}"):
                    check = check_table(table)
                    check.problems += catalog_problems(table, check.exists)
            except Exception as error:
                check = TableCheck(table.name, table.location, problems=[failures.describe(error)])
                failures.report(context, error, table.name)
            else:
                if not as_json:
                    say(*_check_lines(check))
                if lag := read_optimized_warning(table.readers, table.contract.type):
                    note(f"Note on {table.name}: {lag}")
                for problem in check.problems:
                    note(*f"Error in {table.name}: {problem}".split("\n"))
            checks.append(check)

    is_valid = not problems and not any(check.problems for check in checks)
    if as_json:
        print_json({"valid": is_valid, "problems": problems, "tables": [asdict(check) for check in checks]})
    elif is_valid:
        say(f"{project.config.file} is valid: {counted(len(checks), 'table')}.")
    if not is_valid:
        raise typer.Exit(1)


def _check_lines(check: "TableCheck") -> list[str]:
    state = "" if check.exists or check.problems else " (not created yet)"
    lines = [f"{check.table}: {check.location}{state}"]
    if check.columns:
        lines.append(f"  columns: {', '.join(f'{name} {kind}' for name, kind in check.columns.items())}")
    if any(check.stored.values()):
        lines += ["  stored:", *_sample_lines(check.stored)]
    for source in check.sources:
        files = "" if source.files is None else f"{counted(source.files, 'file')}; "
        lines += [
            f"  {source.name}: {files}{counted(source.rows_checked, 'new row')} checked",
            *_sample_lines(source.samples),
        ]
        if source.rows_bad:
            lines.append(f"    {counted(source.rows_bad, 'row')} would be quarantined. {source.first_bad}")
    return lines


def _sample_lines(samples: dict[str, list[str]]) -> list[str]:
    return [
        f"    {name}: {', '.join(f'{value:.60}' for value in values)}" for name, values in samples.items() if values
    ]
