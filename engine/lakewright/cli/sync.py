"""`sync` and `metadata` update the two places where other engines look a table up: its catalog and metadata table."""

from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli.options import AsJson, DryRun, ProjectFile, ProjectTable, TableArgument
from lakewright.cli.targets import name_in, open_project, open_target
from lakewright.cli.terminal import as_json_value, print_json, progress, say
from lakewright.errors import CatalogError, ConfigError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.catalog.sync import EntryReport


def sync(
    table: ProjectTable, dry_run: DryRun = False, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Compare a table with its catalog, and update the catalog."""
    with open_project(project_file) as project, progress(f"Syncing {table}") as show:
        table = name_in(project.config, table)
        report = project.sync(table, dry_run=dry_run, on_step=show)
    if as_json:
        print_json({"table": table, **as_json_value(report)})
    else:
        for entry in report.entries:
            summary = _describe_changes(entry, dry_run) or ("unchanged" if report.unmet else "up to date")
            say(f"{report.database}.{entry.name}: {summary}")
    if report.unmet:
        raise CatalogError(report.unmet)


def _describe_changes(entry: "EntryReport", dry_run: bool) -> str:
    has_new_columns = entry.columns_added or entry.columns_retyped
    changes = [
        (entry.created, "create", "created", "the table"),
        (entry.updated and not has_new_columns, "update", "updated", "the table"),
        (entry.columns_added, "add", "added", f"the columns {', '.join(entry.columns_added)}"),
        (entry.columns_retyped, "retype", "retyped", f"the columns {', '.join(entry.columns_retyped)}"),
        (entry.partitions_added, "add", "added", counted(entry.partitions_added, "partition")),
        (entry.partitions_updated, "update", "updated", counted(entry.partitions_updated, "partition")),
        (entry.partitions_dropped, "drop", "dropped", counted(entry.partitions_dropped, "partition")),
    ]
    phrases = (f"would {do} {what}" if dry_run else f"{did} {what}" for applies, do, did, what in changes if applies)
    return "; ".join(phrases)


def metadata(
    table: TableArgument,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build it from the files in storage.")] = False,
    drop: Annotated[bool, typer.Option("--drop", help="Delete it. Readers then list storage.")] = False,
    project_file: ProjectFile = None,
) -> None:
    """Build or drop Hudi's metadata table, which lists a table's files.

    Commits keep it right unaided. `doctor` compares it with storage.
    """
    if rebuild == drop:
        raise ConfigError("Give either --rebuild or --drop.")
    with open_target(table, project_file) as target:
        if rebuild:
            target.table.maintenance.rebuild_metadata_table()
        elif target.project and target.project.config.tables[table].policy.metadata_table:
            raise ConfigError(f"The next commit would build it again. First take `metadata_table` off {table}.")
        else:
            target.table.maintenance.drop_metadata_table()
    say(f"{table}: {'built' if rebuild else 'dropped'} the metadata table")
