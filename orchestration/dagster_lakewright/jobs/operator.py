"""Only a person starts the jobs `pause`, `resume` and `restore`."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from dagster_lakewright.failures import errors_as_failures
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.tables import checked_tables
from dagster_lakewright.metadata import service_event
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.values import parse_duration
from lakewright.errors import ConfigError

if TYPE_CHECKING:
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


def build_operator_jobs(fleet: Fleet) -> Iterator[dg.JobDefinition]:
    @dg.op(name=fleet.op_name("pause"))
    def pause(context: dg.OpExecutionContext, config: PauseConfig, lakewright: LakewrightResource) -> None:
        """Stop the writers of some tables, and wait for their last batch. Services go on."""
        with errors_as_failures():
            project, duration = lakewright.project_of_run(context.run_id), parse_duration("duration", config.duration)
            for table in checked_tables(fleet, project, config.tables):
                project.pause(table, config.reason, duration, context.log.info)
                _observe(context, fleet.key(table), project.paused_by(table))

    @dg.op(name=fleet.op_name("resume"))
    def resume(context: dg.OpExecutionContext, config: ResumeConfig, lakewright: LakewrightResource) -> None:
        """End the pause that the job `pause` began."""
        with errors_as_failures():
            project = lakewright.project_of_run(context.run_id)
            for table in checked_tables(fleet, project, config.tables):
                project.resume(table)
                _observe(context, fleet.key(table), project.paused_by(table))

    @dg.op(name=fleet.op_name("restore"))
    def restore(context: dg.OpExecutionContext, config: RestoreConfig, lakewright: LakewrightResource) -> None:
        """Discard for good all that came after a commit of one table, with its writers paused."""
        is_confirmed = config.confirm == config.table and not config.dry_run

        def confirm(preview: "ServiceResult") -> bool:
            lost = (f"{each.requested} {each.action} ({each.state})" for each in preview.report.discarded[:_MOST_SHOWN])
            context.log.info("\n".join([str(preview), *lost]))
            if not (is_confirmed or config.dry_run):
                raise ConfigError(f"Nothing was discarded. To discard what the log lists, set `confirm: {table}`.")
            return is_confirmed

        with errors_as_failures():
            project = lakewright.project_of_run(context.run_id)
            (table,) = checked_tables(fleet, project, [config.table])
            with project.paused(table, "a restore", context.log.info) if is_confirmed else nullcontext():
                result = project.upkeep(table).restore(config.to, confirm)
        if is_confirmed:
            context.log_event(service_event(fleet.key(table), result))

    for name, op in {"pause": pause, "resume": resume, "restore": restore}.items():
        yield fleet.single_step_job(name, op, one_at_a_time=False)


def _observe(context: dg.OpExecutionContext, key: dg.AssetKey, paused_by: str | None) -> None:
    context.log_event(
        dg.AssetObservation(key, metadata={"writers": f"paused by {paused_by}" if paused_by else "running"})
    )
