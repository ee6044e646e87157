"""These commands run a table's services now. The registry defines all but `maintain`, `savepoint` and `restore`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from lakewright.cli.options import AsJson, DryRun, ProjectFile, TableArgument, comma_separated, duration
from lakewright.cli.targets import Target, name_in_project, open_target
from lakewright.cli.terminal import aligned, as_json_value, note, print_json, progress, say
from lakewright.config.services import Option, ServiceEntry
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright.services.runner import ServiceResult, ServiceRunner

_MAX_INSTANTS_SHOWN = 20
_TIME_HELP = "An instant time from `timeline`, or an ISO 8601 time."
_RESTORE_HELP = f"{_TIME_HELP}  [default: the latest savepoint]"


def maintain(
    table: TableArgument, dry_run: DryRun = False, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Run the services that a table's health calls for."""
    table = name_in_project(table, project_file)
    with open_target(table, project_file) as target, progress(f"Maintaining {table}"):
        results = _runner(target, table).auto(dry_run=dry_run)
    if as_json:
        print_json({"table": table, "services": results})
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
        _run(entry.name, table, options, dry_run, as_json, project_file)

    table, *common = signature(maintain).parameters.values()
    parameters = [table, *map(_parameter, entry.options), *common]
    vars(command)["__signature__"] = Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__name__, command.__doc__ = entry.name, entry.summary
    return command


def _run(service: str, table: str, options: dict[str, Any], dry_run: bool, as_json: bool, file: Path | None) -> None:
    with open_target(table, file) as target, progress(f"Running {service} on {table}"):
        result = _runner(target, table).run(service, dry_run=dry_run, **options)
    if as_json:
        print_json({"table": table, **as_json_value(result.report)})
    else:
        say(f"{table}: {result}")


def _runner(target: Target, name: str) -> "ServiceRunner":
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
    option.check(value, _flag(option.name))
    if option.kind == "columns":
        return comma_separated(value)
    return duration(_flag(option.name), value) if option.kind == "duration" else value


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def savepoint(
    table: TableArgument,
    at: Annotated[str | None, typer.Option(metavar="TIME", help=f"{_TIME_HELP}  [default: the latest commit]")] = None,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="What the savepoint is for.")] = "",
    list_them: Annotated[bool, typer.Option("--list", help="List the table's savepoints.")] = False,
    release: Annotated[str | None, typer.Option(metavar="TIME", help="Release the savepoint of this commit.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Keep a commit's files, so that the table can be restored to it.

    Cleaning spares them, and archival stops at the commit, until the savepoint is released.
    """
    if sum((list_them, release is not None, at is not None or bool(comment))) > 1:
        raise ConfigError("Make a savepoint, --list them or --release one: only one of these at a time.")
    if release is not None:
        _run("release_savepoint", table, {"at": release}, dry_run, as_json, project_file)
    elif not list_them:
        _run("savepoint", table, {"at": at, "comment": comment}, dry_run, as_json, project_file)
    else:
        with open_target(table, project_file) as target:
            saved = target.table.maintenance.savepoints()
        if as_json:
            print_json({"table": table, "savepoints": saved})
        else:
            rows = [(e.commit, f"{e.made:%Y-%m-%d %H:%M:%SZ}" if e.made else "", e.files, e.comment) for e in saved]
            say(*aligned(("commit", "made", "files", "comment"), rows) if rows else [f"{table}: no savepoints"])


def restore(
    table: TableArgument,
    to: Annotated[str | None, typer.Option(metavar="TIME", help=_RESTORE_HELP)] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Discard for good all that came after a commit.

    Checkpoints go back with the rows, so the next ingest takes again whatever the sources still have.
    """
    table = name_in_project(table, project_file)
    with open_target(table, project_file) as target, ExitStack() as paused:
        # The pause comes before the question, or a stream would always have commits that nobody agreed to lose.
        if target.project and not dry_run and (yes or sys.stdin.isatty()):
            with progress(f"Pausing the writers of {table}") as show:
                paused.enter_context(target.project.paused(table, "a restore", show))
        result = _runner(target, table).restore(to, lambda preview: not dry_run and _confirm(table, yes, preview))
    if as_json:
        print_json({"table": table, **as_json_value(result.report)})
    elif dry_run:
        say(*_restore_lines(table, result))
    else:
        say(f"{table}: {result}")


def _confirm(table: str, yes: bool, preview: "ServiceResult") -> bool:
    if not preview.report.discarded:
        return True
    note(*_restore_lines(table, preview))
    if yes:
        return True
    if not sys.stdin.isatty():
        raise ConfigError("There is no terminal to ask on, so nothing was discarded. To go ahead, give --yes.")
    return typer.confirm("Discard these for good?", abort=True, err=True)


def _restore_lines(table: str, result: "ServiceResult") -> Iterator[str]:
    yield f"{table}: {result}"
    report = result.report
    rows = [
        (each.requested, each.action, each.state)
        + ((done.rows_inserted, done.rows_updated, done.rows_deleted) if (done := each.summary) else ("",) * 3)
        for each in report.discarded[:_MAX_INSTANTS_SHOWN]
    ]
    if rows:
        yield from aligned(("discarded", "action", "state", "inserted", "updated", "deleted"), rows)
    if more := report.discarded[_MAX_INSTANTS_SHOWN:]:
        yield f"and {len(more):,} more, up to {more[-1].requested}"
    if report.savepoints:
        yield f"These savepoints go with them: {', '.join(report.savepoints)}"
    if report.discarded and (sources := [name for name in report.checkpoints if ":" not in name]):
        yield f"These sources go back to where they stood then: {', '.join(sources)}"
