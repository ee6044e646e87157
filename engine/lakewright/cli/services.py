"""These commands run a table's services now, beside any writers. The registry of services defines them."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from lakewright.cli.options import AsJson, DryRun, ProjectFile, TableArgument, duration
from lakewright.cli.targets import name_in_project, open_target
from lakewright.cli.terminal import print_json, progress, say
from lakewright.config.services import Option, ServiceEntry
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright.cli.targets import Target
    from lakewright.services.runner import ServiceRunner


def maintain(
    table: TableArgument, dry_run: DryRun = False, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Run the services that a table's health calls for."""
    from lakewright.project import reports

    table = name_in_project(table, project_file)
    with open_target(table, project_file) as target, progress(f"Maintaining {table}"):
        results = service_runner(target, table).auto(dry_run=dry_run)
    if as_json:
        print_json({"table": table, "services": reports.as_json(results)})
    else:
        say(*[f"{table}: {each} (due: {each.reason})" for each in results] or [f"{table}: no service is due"])


def build_command(entry: ServiceEntry) -> Callable[..., None]:
    """Build a service's command, which takes the parameters of `maintain` and the service's own options."""

    def command(table: str, dry_run: bool, as_json: bool, project_file: Path | None, **given: Any) -> None:
        options = {option.name: _parse(option, given[option.name]) for option in entry.options}
        overrides = [name for name in entry.exclusive if options[name] is not None]
        if len(overrides) > 1:
            *others, last = map(_flag, entry.exclusive)
            raise ConfigError(f"Give only one of {', '.join(others)} and {last}.")
        # Giving a table by its path must not, for one, delete files that its project keeps.
        if entry.follows_project and not overrides:
            table = name_in_project(table, project_file)
        run_service(entry.name, table, options, dry_run, as_json, project_file)

    table, *common = signature(maintain).parameters.values()
    parameters = [table, *map(_parameter, entry.options), *common]
    vars(command)["__signature__"] = Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__name__, command.__doc__ = entry.name, entry.summary
    return command


def run_service(
    service: str, table: str, options: dict[str, Any], dry_run: bool, as_json: bool, project_file: Path | None
) -> None:
    from lakewright.project import reports

    with open_target(table, project_file) as target, progress(f"Running {service} on {table}"):
        result = service_runner(target, table).run(service, dry_run=dry_run, **options)
    if as_json:
        print_json({"table": table, **reports.as_json(result.report)})
    else:
        say(f"{table}: {result}")


def service_runner(target: "Target", name: str) -> "ServiceRunner":
    from lakewright.services.runner import ServiceRunner

    return target.project.upkeep(name) if target.project else ServiceRunner(target.table.context)


def _parameter(option: Option) -> Parameter:
    kind, flag = option.kind, _flag(option.name)
    annotation: Any
    if kind == "flag":
        annotation = Annotated[bool, typer.Option(flag, help=option.help)]
    elif isinstance(kind, tuple):
        annotation = Annotated[Literal[kind] | None, typer.Option(flag, help=option.help)]
    elif kind == "count":
        annotation = Annotated[int | None, typer.Option(flag, min=1, metavar="N", help=option.help)]
    else:
        value = list[str] if kind == "columns" else str
        annotation = Annotated[value | None, typer.Option(flag, metavar=kind.upper(), help=option.help)]
    default = False if kind == "flag" else None
    return Parameter(option.name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


def _parse(option: Option, value: Any) -> object:
    if option.kind == "columns":
        return [name.strip() for names in value for name in names.split(",")] if value else None
    return duration(_flag(option.name), value) if option.kind == "duration" else value


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
