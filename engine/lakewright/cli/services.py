"""The commands that run one of a table's services now, beside any writers."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakewright.cli.options import AsJson, DryRun, ProjectFile, TableArgument, duration
from lakewright.cli.targets import name_in_project, open_target
from lakewright.cli.terminal import print_json, progress, say
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright.cli.targets import Target
    from lakewright.project.upkeep import Upkeep

MaxBytes = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Take the worst files first, and read no more than this: 10GiB.")
]
MaxTime = Annotated[str | None, typer.Option(metavar="DURATION", help="Start no step that would end later: 30m.")]


class _Step(StrEnum):
    schedule = "schedule"
    execute = "execute"


class _Order(StrEnum):
    linear = "linear"
    z = "z"
    hilbert = "hilbert"


class _Age(StrEnum):
    last_write = "last_write"
    date = "date"


def compact(
    table: TableArgument,
    step: Annotated[_Step | None, typer.Option(help="Only save a plan, or only run the saved ones.")] = None,
    max_bytes: MaxBytes = None,
    max_time: MaxTime = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Fold a table's log files into new base files."""
    options = {"step": step and step.value, "max_bytes": max_bytes, "max_time": duration("--max-time", max_time)}
    run_service("compact", table, options, dry_run, as_json, project_file)


def compact_logs(
    table: TableArgument,
    max_bytes: MaxBytes = None,
    max_time: MaxTime = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Join small log files, and rewrite no base file."""
    options = {"max_bytes": max_bytes, "max_time": duration("--max-time", max_time)}
    run_service("compact_logs", table, options, dry_run, as_json, project_file)


def cluster(
    table: TableArgument,
    sort_by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="Separated by commas.  [default: the table's sort_by]")
    ] = None,
    order: Annotated[_Order | None, typer.Option(help="How several sort columns combine.")] = None,
    max_bytes: MaxBytes = None,
    max_time: MaxTime = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Join small files, split large ones, and sort their rows."""
    columns = [name.strip() for names in sort_by for name in names.split(",")] if sort_by else None
    limits = {"max_bytes": max_bytes, "max_time": duration("--max-time", max_time)}
    options = {"sort_by": columns, "order": order and order.value, **limits}
    run_service("cluster", name_in_project(table, project_file), options, dry_run, as_json, project_file)


def clean(
    table: TableArgument,
    retain_commits: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the files that the last N commits need.")
    ] = None,
    retain: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Keep the files that were in use this long ago: 24h, 7d.")
    ] = None,
    retain_versions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the last N versions of each file.")
    ] = None,
    all_orphans: Annotated[
        bool, typer.Option("--all-orphans", help="Also delete the data files that no instant explains.")
    ] = False,
    max_time: MaxTime = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Delete a table's superseded files.

    With no retention given, a table of the project keeps what its `cleaning` says, and any other keeps 10 commits.
    """
    kept = {
        "retain_commits": retain_commits,
        "retain": duration("--retain", retain),
        "retain_versions": retain_versions,
    }
    given = sum(value is not None for value in kept.values())
    if given > 1:
        raise ConfigError("Give only one of --retain-commits, --retain and --retain-versions.")
    # Giving a table by its path must not delete files that its project keeps.
    table = table if given else name_in_project(table, project_file)
    options = {**kept, "all_orphans": all_orphans, "max_time": duration("--max-time", max_time)}
    run_service("clean", table, options, dry_run, as_json, project_file)


def archive(
    table: TableArgument,
    keep_commits: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many stay.  [default: the table's timeline_commits]")
    ] = None,
    max_time: MaxTime = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Move old instants to the history timeline."""
    options = {"keep_commits": keep_commits, "max_time": duration("--max-time", max_time)}
    run_service("archive", name_in_project(table, project_file), options, dry_run, as_json, project_file)


def expire(
    table: TableArgument,
    ttl: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 90d.  [default: the table's partition_ttl]")
    ] = None,
    by: Annotated[_Age | None, typer.Option(help="What a partition's age goes by.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Drop the partitions that are past their time to live."""
    options = {"ttl": duration("--ttl", ttl), "by": by and by.value}
    run_service("expire", name_in_project(table, project_file), options, dry_run, as_json, project_file)


def rollback(
    table: TableArgument,
    outside: Annotated[
        bool, typer.Option("--outside", help="Other engines' jobs have ended for good: remove their silent work too.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Remove the writes whose process has died.

    None of their rows was ever visible. A write that shows life is left alone.
    """
    run_service("rollback", table, {"outside": outside}, dry_run, as_json, project_file)


def maintain(
    table: TableArgument, dry_run: DryRun = False, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Run the services that a table's health calls for."""
    from lakewright.project import reports

    table = name_in_project(table, project_file)
    with open_target(table, project_file) as target, progress(f"Maintaining {table}"):
        done = upkeep_of(target, table).auto(dry_run=dry_run)
    if as_json:
        print_json({"table": table, "services": reports.as_json(done)})
    else:
        say(*[f"{table}: {each} (due: {each.reason})" for each in done] or [f"{table}: no service is due"])


def run_service(
    service: str, table: str, options: dict[str, Any], dry_run: bool, as_json: bool, project_file: Path | None
) -> None:
    from lakewright.project import reports

    with open_target(table, project_file) as target, progress(f"Running {service} on {table}"):
        done = upkeep_of(target, table).run(service, dry_run=dry_run, **options)
    if as_json:
        print_json({"table": table, **reports.as_json(done.report)})
    else:
        say(f"{table}: {done}")


def upkeep_of(target: "Target", name: str) -> "Upkeep":
    from lakewright import Retention
    from lakewright.project.upkeep import Upkeep

    return target.project.upkeep(name) if target.project else Upkeep(target.table, Retention())
