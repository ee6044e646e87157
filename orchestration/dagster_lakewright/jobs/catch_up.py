"""These jobs make up for what failed or was cut off beside a run: a catalog's sync, and a restart by a hook."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright.failures import safe_message, step_failure
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.tables import Tables, checked_tables
from lakewright.errors import CatalogError, HookError, TableNotFoundError

if TYPE_CHECKING:
    from lakewright.project import Project

SYNC_JOB, RESTART_JOB = "sync_catalogs", "restart_outside_writers"


class SyncConfig(Tables):
    compare: bool = True
    dry_run: bool = False


def sync_catalogs(context: dg.OpExecutionContext, config: SyncConfig, fleet: Fleet, project: "Project") -> None:
    """Bring each table's catalog up to date. Without `compare`, it looks only at new commits."""

    def sync(table: str) -> object:
        try:
            report = project.sync(table, dry_run=config.dry_run, compare=config.compare, on_step=context.log.info)
        except TableNotFoundError:
            return "not created yet"
        if report.unmet:
            raise CatalogError(report.unmet)
        return [entry for entry in report.entries if entry.changed] or "up to date"

    with_catalog = [name for name, table in fleet.config.tables.items() if table.catalog]
    _run_on_each_table(context, checked_tables(fleet, project, config.tables or with_catalog), sync)


def restart_outside_writers(context: dg.OpExecutionContext, config: Tables, fleet: Fleet, project: "Project") -> None:
    """Restart the outside writers that a window has left stopped."""

    def restart(table: str) -> str:
        return "restarted" if project.restart_outside_writers(table) else "no restart is owed"

    _run_on_each_table(context, checked_tables(fleet, project, config.tables or project.owed_restarts()), restart)


def _run_on_each_table(context: dg.OpExecutionContext, tables: list[str], work: Callable[[str], object]) -> None:
    """All tables share one step, as there may be a thousand. One's failure spares the others."""
    failures: dict[str, Exception] = {}
    for table in tables:
        try:
            context.log.info(f"{table}: {work(table)}")
        except Exception as error:
            context.log.error(f"{table}: {safe_message(error)}")
            failures[table] = error
    if failures:
        have_their_alerts = all(isinstance(error, CatalogError | HookError) for error in failures.values())
        table, first = next(iter(failures.items()))
        description = f"It failed for {len(failures)} of {len(tables)}. {table}: {safe_message(first)}"
        raise step_failure(description, have_their_alerts)
