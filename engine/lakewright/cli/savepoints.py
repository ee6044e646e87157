"""`savepoint` keeps a state of a table, and `restore` goes back to it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli.options import AsJson, DryRun, ProjectFile, TableArgument
from lakewright.cli.services import run_service, service_runner
from lakewright.cli.targets import name_in_project, open_target
from lakewright.cli.terminal import aligned, note, print_json, progress, say
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright import ServiceResult

_MAX_INSTANTS_SHOWN = 20
_TIME_HELP = "An instant time from `timeline`, or an ISO 8601 time."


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
        run_service("release_savepoint", table, {"at": release}, dry_run, as_json, project_file)
    elif not list_them:
        run_service("savepoint", table, {"at": at, "comment": comment}, dry_run, as_json, project_file)
    else:
        from lakewright.project import reports

        with open_target(table, project_file) as target:
            saved = target.table.maintenance.savepoints()
        if as_json:
            print_json({"table": table, "savepoints": reports.as_json(saved)})
        else:
            rows = [(e.commit, f"{e.made:%Y-%m-%d %H:%M:%SZ}" if e.made else "", e.files, e.comment) for e in saved]
            say(*aligned(("commit", "made", "files", "comment"), rows) if rows else [f"{table}: no savepoints"])


def restore(
    table: TableArgument,
    to: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"{_TIME_HELP}  [default: the latest savepoint]")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Discard for good all that came after a commit.

    Checkpoints go back with the rows, so the next ingest takes again whatever the sources still have.
    """
    from lakewright.project import reports

    table = name_in_project(table, project_file)
    with open_target(table, project_file) as target, ExitStack() as paused:
        # The pause comes before the question, or a stream would always have commits that nobody agreed to lose.
        if target.project and not dry_run and (yes or sys.stdin.isatty()):
            with progress(f"Pausing the writers of {table}") as show:
                paused.enter_context(target.project.paused(table, "a restore", show))
        confirm: Callable[[ServiceResult], bool] = partial(_confirm, table, yes)
        result = service_runner(target, table).restore(to, (lambda _: False) if dry_run else confirm)
    if as_json:
        print_json({"table": table, **reports.as_json(result.report)})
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
