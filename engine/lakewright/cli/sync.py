"""`sync` brings a table's catalog up to date."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from lakewright.cli.options import AsJson, DryRun, ProjectFile, ProjectTable
from lakewright.cli.targets import name_in, open_project
from lakewright.cli.terminal import print_json, progress, say
from lakewright.errors import CatalogError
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
        print_json({"table": table, **asdict(report)})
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
