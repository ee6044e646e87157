"""`lakewright ui` and `lakewright demo` hand over to `python -m dagster_lakewright ui|demo`."""

import signal
import sys
from pathlib import Path

import typer

from dagster_lakewright.local.demo import run_demo
from dagster_lakewright.local.ui import claim, serve, serving_metrics
from dagster_lakewright.workspace import definitions_of
from lakewright.config.project import load_project
from lakewright.errors import LakewrightError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_PROJECT = typer.Option(Path("lakewright.yaml"), "--project", help="The project file.")
_PORT = typer.Option(3000, "--port", help="The UI's port on 127.0.0.1.")
_METRICS_PORT = typer.Option(None, "--metrics-port", help="Prometheus's port on 127.0.0.1.")


@app.command()
def ui(project_file: Path = _PROJECT, port: int = _PORT, metrics_port: int | None = _METRICS_PORT) -> None:
    """Start Dagster's UI and daemon for the project."""
    file = load_project(project_file).file
    # Dagster would start without the definitions, and show the error only to those who look for it.
    definitions_of(file)
    with claim(file, port) as home, serving_metrics(file, metrics_port):
        serve(file, home, port)


@app.command()
def demo(
    project_file: Path = _PROJECT,
    port: int = _PORT,
    no_ui: bool = typer.Option(False, "--no-ui", help="Exit after the runs."),
) -> None:
    """Load, ingest, run each window and clean, as Dagster runs. Then start the UI."""
    project = load_project(project_file)
    if no_ui:
        run_demo(project)
        return
    with claim(project.file, port) as home:
        run_demo(project)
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


if __name__ == "__main__":
    main()
