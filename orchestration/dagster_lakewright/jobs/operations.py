"""These jobs of one step pause, resume or restore tables, or make up for a sync or a restart that failed."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.tables import Tables, checked_tables
from dagster_lakewright.reporting import safe_message, service_event, step_failure
from lakewright.config.values import parse_duration
from lakewright.errors import CatalogError, ConfigError, HookError, TableNotFoundError

if TYPE_CHECKING:
    from lakewright.project import Project
    from lakewright.services.runner import ServiceResult

_MOST_SHOWN = 100
SYNC_JOB, RESTART_JOB = "sync_catalogs", "restart_outside_writers"


class ResumeConfig(dg.Config):
    tables: list[str]


class PauseConfig(ResumeConfig):
    reason: str = Field(default="", description="Shown to whoever finds a table paused.")
    duration: str | None = Field(default=None, description="Such as 2h. By default, until the job `resume`.")


class RestoreConfig(dg.Config):
    table: str
    to: str | None = Field(default=None, description="A commit's time. By default, the latest savepoint.")
    confirm: str = Field(default="", description="The table's name again. All after that commit is lost for good.")
    dry_run: bool = Field(default=False, description="Log what would be discarded, and change nothing.")


def pause(context: dg.OpExecutionContext, config: PauseConfig, fleet: Fleet, project: "Project") -> None:
    """Stop the writers of some tables, and wait for their last batch. Services go on."""
    duration = parse_duration("duration", config.duration)
    for table in checked_tables(fleet, project, config.tables):
        project.pause(table, config.reason, duration, context.log.info)
        _observe(context, fleet.key(table), project.paused_by(table))


def resume(context: dg.OpExecutionContext, config: ResumeConfig, fleet: Fleet, project: "Project") -> None:
    """End the pause that the job `pause` began."""
    for table in checked_tables(fleet, project, config.tables):
        project.resume(table)
        _observe(context, fleet.key(table), project.paused_by(table))


def restore(context: dg.OpExecutionContext, config: RestoreConfig, fleet: Fleet, project: "Project") -> None:
    """Discard for good all that came after a commit of one table, with its writers paused."""
    (table,) = checked_tables(fleet, project, [config.table])
    is_confirmed = config.confirm == table and not config.dry_run

    def confirm(preview: "ServiceResult") -> bool:
        lost = (f"{each.requested} {each.action} ({each.state})" for each in preview.report.discarded[:_MOST_SHOWN])
        context.log.info("\n".join([str(preview), *lost]))
        if not (is_confirmed or config.dry_run):
            raise ConfigError(f"Nothing was discarded. To discard what the log lists, set `confirm: {table}`.")
        return is_confirmed

    with project.paused(table, "a restore", context.log.info) if is_confirmed else nullcontext():
        result = project.upkeep(table).restore(config.to, confirm)
    if is_confirmed:
        context.log_event(service_event(fleet.key(table), result))


def _observe(context: dg.OpExecutionContext, key: dg.AssetKey, paused_by: str | None) -> None:
    writers = f"paused by {paused_by}" if paused_by else "running"
    context.log_event(dg.AssetObservation(key, metadata={"writers": writers}))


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
    run_on_each_table(context, checked_tables(fleet, project, config.tables or with_catalog), sync)


def restart_outside_writers(context: dg.OpExecutionContext, config: Tables, fleet: Fleet, project: "Project") -> None:
    """Restart the outside writers that a window has left stopped."""
    tables = checked_tables(fleet, project, config.tables or project.owed_restarts())
    restart = project.restart_outside_writers
    run_on_each_table(context, tables, lambda table: "restarted" if restart(table) else "no restart is owed")


def run_on_each_table(context: dg.OpExecutionContext, tables: list[str], work: Callable[[str], object]) -> None:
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
