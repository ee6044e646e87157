"""`lakewright ui` and `lakewright demo` hand over to `python -m dagster_lakewright ui|demo`."""

import os
import shlex
import signal
import sys
from pathlib import Path

import typer
from rich.filesize import decimal

from dagster_lakewright.local.runs import FinishedRun, run_all_jobs
from dagster_lakewright.local.ui import claim, serve, serving_metrics
from dagster_lakewright.workspace import definitions_of
from lakewright.config.project import ProjectConfig, load_project
from lakewright.errors import LakewrightError
from lakewright.text import counted

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_PROJECT = typer.Option(Path("lakewright.yaml"), "--project", help="The project file.")
_PORT = typer.Option(3000, "--port", help="The UI's port on 127.0.0.1.")
_METRICS_PORT = typer.Option(None, "--metrics-port", help="Prometheus's port on 127.0.0.1.")
_NO_UI = typer.Option(False, "--no-ui", help="Exit after the runs.")
# Each count of a run has a noun, and says what was done to it.
_COUNTS = {f"rows_{verb}": ("row", verb) for verb in ("inserted", "updated", "deleted", "ignored")}
_COUNTS |= {"compact_log_files": ("log file", "compacted"), "clean_files": ("old file", "removed")}


@app.command()
def ui(project_file: Path = _PROJECT, port: int = _PORT, metrics_port: int | None = _METRICS_PORT) -> None:
    """Start Dagster's UI and daemon for the project."""
    file = load_project(project_file).file
    # Dagster would start without the definitions, and show the error only to those who look for it.
    definitions_of(file)
    with claim(file, port) as home, serving_metrics(file, metrics_port):
        serve(file, home, port)


@app.command()
def demo(project_file: Path = _PROJECT, port: int = _PORT, no_ui: bool = _NO_UI) -> None:
    """Load, ingest, run each window and clean, as Dagster runs. Then start the UI."""
    project = load_project(project_file)
    if no_ui:
        _run_demo(project)
        return
    with claim(project.file, port) as home:
        _run_demo(project)
        with serving_metrics(project.file, None):
            serve(project.file, home, port)


def main() -> None:
    # A shell ignores SIGINT in what it starts with `&`, and Dagster's processes would inherit that and never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="python -m dagster_lakewright")
    except LakewrightError as error:
        sys.exit(f"Error: {error}")


def _run_demo(project: ProjectConfig) -> None:
    """Run every job of the project once, and say what each did and where to look next."""
    print("Loading, ingesting and maintaining the tables, as Dagster runs:\n", flush=True)
    run_all_jobs(project.file, on_finish=lambda run: print(_line(run), flush=True))

    option = f"--project {shlex.quote(os.path.relpath(project.file))}"
    # `uv run` puts the command on PATH only for the process that it starts.
    program = "uv run lakewright" if "UV_RUN_RECURSION_DEPTH" in os.environ else "lakewright"
    table = next(iter(project.tables))
    print(f"\nThe Hudi tables are in {project.root}. To look at one:\n")
    for command in ("read", "timeline", "files"):
        print(f"  {program} {command} {table} {option}")
    print(f"\nTo see these runs at any time: {program} ui {option}\n", flush=True)


def _line(run: FinishedRun) -> str:
    counts = [f"{counted(n, noun)} {verb}" for name, (noun, verb) in _COUNTS.items() if (n := run.totals.get(name))]
    account = ", ".join(counts) or "nothing to do"
    if run.commits:
        account += f" ({counted(run.commits, 'commit')}, {decimal(run.totals['bytes_written'])})"
    return f"  {run.title:<16} {run.seconds:5.1f} s  {account}"


if __name__ == "__main__":
    main()
