"""The `lakewright` command is assembled here, from its commands and the options that come before one."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from lakewright.cli import adopt, health, inspection, read, services, sources, start, sync, verify, windows, write
from lakewright.cli.failures import handled, run_as_process
from lakewright.cli.options import ProjectFile
from lakewright.config.services import automatic_services


class _HandledGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with handled(ctx):
            return super().invoke(ctx)


app = typer.Typer(
    name="lakewright",
    cls=_HandledGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: tuple[Any, ...] = (
    *(start.demo, start.init, start.schema, start.validate, start.ui),
    *(write.load, write.ingest, sources.checkpoint, sources.quarantine, verify.verify, verify.resync),
    *(health.status, health.doctor, health.check, health.alerts, health.metrics, health.report),
    *(windows.window, windows.pause, windows.resume),
    *(services.maintain, *map(services.build_command, automatic_services()), services.savepoint, services.restore),
    *(sync.metadata, adopt.adopt, adopt.import_options, adopt.migrate, sync.sync),
    *(read.read, read.changes, inspection.timeline, inspection.files, inspection.explain),
)
for command in _COMMANDS:
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"lakewright {version('lakewright')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")


@app.callback()
def _before_the_command(
    project_file: ProjectFile = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
    version: Annotated[bool, _VERSION] = False,
) -> None:
    """Change data capture into Apache Hudi tables, and their upkeep, with no Spark or JVM."""


def main() -> None:
    run_as_process(app)
