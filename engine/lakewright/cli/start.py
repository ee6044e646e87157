"""`init`, `schema`, `validate`, `demo` and `ui` are the commands for setting a project up and trying it."""

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from lakewright.cli import failures
from lakewright.cli.options import DEFAULT_PROJECT_FILE, AsJson, Port, ProjectFile
from lakewright.cli.targets import open_project
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.errors import LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.ingest.validation import TableCheck

_DEFAULT_PORT = 3000


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where the project goes.")] = Path()) -> None:
    """Start a project, with one table to try."""
    from lakewright.project.starter import write_starter_project

    say(f"Wrote {write_starter_project(folder)}. Try its example table, then describe your own there:", "")
    if folder != Path():
        say(f"  cd {shlex.quote(str(folder))}")
    for command in ("validate", "load", "ingest", "window nightly", "read example"):
        say(f"  lakewright {command}")


def schema() -> None:
    """Print the project file's JSON Schema, for editors."""
    from lakewright.config.json_schema import schema_text

    print(schema_text(), end="")


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where the sample goes.")] = Path("lakewright-demo"),
    port: Port = _DEFAULT_PORT,
    no_ui: Annotated[bool, typer.Option("--no-ui", help="Exit after the runs.")] = False,
) -> None:
    """Run a sample project through Dagster, then open the UI."""
    from lakewright.project.sample import write_sample_project

    project_file = write_sample_project(folder)
    say(f"The sample project is {project_file}")
    _exec_dagster("demo", project_file, port, *(["--no-ui"] if no_ui else []))


def ui(
    port: Port = _DEFAULT_PORT,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="Prometheus's port on 127.0.0.1.  [default: 9464]")
    ] = None,
    project_file: ProjectFile = None,
) -> None:
    """Start the Dagster UI and daemon for this project."""
    from lakewright.config.project import load_project

    options = ["--metrics-port", str(metrics_port)] if metrics_port else []
    _exec_dagster("ui", load_project(project_file or DEFAULT_PROJECT_FILE).file, port, *options)


def _exec_dagster(command: str, project_file: Path, port: int, *options: str) -> NoReturn:
    """Become a process of the Dagster package, since the engine never imports Dagster."""
    # With -P, a file of the user's in the current folder cannot shadow a module.
    python = [sys.executable, "-P", "-m", "dagster_lakewright"]
    os.execv(sys.executable, [*python, command, "--project", str(project_file), "--port", str(port), *options])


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
        print_json({"valid": is_valid, "problems": problems, "tables": checks})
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
        lines.append(f"  {source.name}: {files}{counted(source.rows_checked, 'new row')} checked")
        lines += _sample_lines(source.samples)
        if source.rows_bad:
            lines.append(f"    {counted(source.rows_bad, 'row')} would be quarantined. {source.first_bad}")
    return lines


def _sample_lines(samples: dict[str, list[str]]) -> list[str]:
    return [f"    {name}: {', '.join(f'{each:.60}' for each in values)}" for name, values in samples.items() if values]
