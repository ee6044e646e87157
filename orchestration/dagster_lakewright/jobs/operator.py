"""Only a person starts the jobs `pause`, `resume` and `restore`."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.tables import checked_tables
from dagster_lakewright.metadata import service_event
from lakewright.config.values import parse_duration
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright.project import Project
    from lakewright.services.runner import ServiceResult

_MOST_SHOWN = 100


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
