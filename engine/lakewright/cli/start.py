"""`init`, `schema`, `demo` and `ui` start a project, and the tools for working on it."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from lakewright.cli.options import DEFAULT_PROJECT_FILE, Port, ProjectFile
from lakewright.cli.terminal import say

_DEFAULT_PORT = 3000
_FIRST_COMMANDS = ("validate", "load", "ingest", "window nightly", "read example")


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where the project goes.")] = Path()) -> None:
    """Start a project, with one table to try."""
    from lakewright.project.starter import write_starter_project

    say(f"Wrote {write_starter_project(folder)}. Try its example table, then describe your own there:", "")
    if folder != Path():
        say(f"  cd {shlex.quote(str(folder))}")
    for command in _FIRST_COMMANDS:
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
