"""These jobs make up for what failed or was cut off beside a run: a catalog's sync, and a restart by a hook."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright.failures import ALERTED, errors_as_failures, safe_message
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.tables import Tables, checked_tables
from dagster_lakewright.resource import LakewrightResource
from lakewright.errors import CatalogError, HookError, TableNotFoundError

if TYPE_CHECKING:
    from lakewright.project import Project

SYNC_JOB, RESTART_JOB = "sync_catalogs", "restart_outside_writers"


class SyncConfig(Tables):
    compare: bool = True
    dry_run: bool = False


def build_sync_job(fleet: Fleet) -> dg.JobDefinition:
    @dg.op(name=fleet.op_name(SYNC_JOB))
    def sync(context: dg.OpExecutionContext, config: SyncConfig, lakewright: LakewrightResource) -> None:
        """Bring each table's catalog up to date. Without `compare`, it looks only at new commits."""

        def work(project: "Project", table: str) -> object:
            try:
                report = project.sync(table, dry_run=config.dry_run, compare=config.compare, on_step=context.log.info)
            except TableNotFoundError:
                return "not created yet"
            if report.unmet:
                raise CatalogError(report.unmet)
            return [entry for entry in report.entries if entry.changed] or "up to date"

        with_catalog = [name for name, table in fleet.config.tables.items() if table.catalog]
        _run_on_each_table(context, fleet, lakewright, config.tables or with_catalog, work)

    return fleet.single_step_job(SYNC_JOB, sync)


def build_restart_job(fleet: Fleet) -> dg.JobDefinition:
    @dg.op(name=fleet.op_name(RESTART_JOB))
    def restart(context: dg.OpExecutionContext, config: Tables, lakewright: LakewrightResource) -> None:
        """Restart the outside writers that a window has left stopped."""

        def work(project: "Project", table: str) -> object:
            return "restarted" if project.restart_outside_writers(table) else "no restart is owed"

        with errors_as_failures():
            owed = lakewright.project_of_run(context.run_id).owed_restarts()
        _run_on_each_table(context, fleet, lakewright, config.tables or owed, work)

    return fleet.single_step_job(RESTART_JOB, restart)


def _run_on_each_table(
    context: dg.OpExecutionContext,
    fleet: Fleet,
    lakewright: LakewrightResource,
    tables: list[str],
    work: Callable[["Project", str], object],
) -> None:
    """All tables share one step, as there may be a thousand. One's failure spares the others."""
    with errors_as_failures():
        project = lakewright.project_of_run(context.run_id)
        tables = checked_tables(fleet, project, tables)
    failures: dict[str, Exception] = {}
    for table in tables:
        try:
            context.log.info(f"{table}: {work(project, table)}")
        except Exception as error:
            context.log.error(f"{table}: {safe_message(error)}")
            failures[table] = error
    if failures:
        have_their_alerts = all(isinstance(error, CatalogError | HookError) for error in failures.values())
        table, first = next(iter(failures.items()))
        description = f"It failed for {len(failures)} of {len(tables)}. {table}: {safe_message(first)}"
        raise dg.Failure(description, metadata={ALERTED: True} if have_their_alerts else {})
