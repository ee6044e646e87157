"""Each service has a job, which runs beside the writers. One table's failure spares the rest."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic import Field, create_model

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import SERVICE_TAG
from dagster_lakewright.jobs.tables import (
    TABLES_PER_GROUP,
    Tables,
    checked_tables,
    step_for_each,
    step_for_each_group,
    table_of_step,
    tables_of_group,
)
from dagster_lakewright.reporting import (
    ALERTED,
    alerting,
    errors_as_failures,
    reuse_connections,
    service_event,
    step_failure,
)
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.services import Option, ServiceEntry, automatic_services, find_service
from lakewright.errors import BusyError, ConfigError, TableNotFoundError

if TYPE_CHECKING:
    from lakewright.project import Project
    from lakewright.services.runner import ServiceResult, ServiceRunner

MAINTAIN_JOB = "maintain"
REASON_TAG = "lakewright/reason"

_OPTION_TYPES: dict[object, Any] = {"flag": bool, "count": int | None, "columns": list[str] | None}


class ServiceConfig(Tables):
    """Every service's job takes this config. A subclass adds the service's options."""

    dry_run: bool = Field(default=False, description="Log what would be done, and change nothing.")

    def run(self, job: str, services: "ServiceRunner", reason: str) -> list["ServiceResult"]:
        options = self.model_dump(exclude={"tables"})
        for option in find_service(job).options:
            option.check(options[option.name], option.name)
            if option.risk_for_all_tables and options[option.name] and not self.tables:
                raise ConfigError(f"This would {option.risk_for_all_tables}. Name the `tables` that it is meant for.")
        return [services.run(job, reason, **options)]


class SavepointConfig(ServiceConfig):
    at: str | None = Field(default=None, description="A commit's time. By default, the latest commit.")
    comment: str = ""
    release: str | None = Field(default=None, description="Release the savepoint of this commit, and make none.")

    def run(self, job: str, services: "ServiceRunner", reason: str) -> list["ServiceResult"]:
        if self.release is not None:
            return [services.run("release_savepoint", reason, dry_run=self.dry_run, at=self.release)]
        return [services.run(job, reason, dry_run=self.dry_run, at=self.at, comment=self.comment)]


class MaintainConfig(ServiceConfig):
    services: list[str] | None = Field(default=None, description="Which of the services that are due. By default, all.")

    def run(self, job: str, services: "ServiceRunner", reason: str) -> list["ServiceResult"]:
        return services.auto(self.services, dry_run=self.dry_run)


def past_min_interval(project: "Project", table: str, services: Collection[str]) -> list[str]:
    """Return those of the services that a sensor may start now, because their last run is long enough ago."""

    def is_too_soon(entry: ServiceEntry) -> bool:
        if not (interval := entry.min_interval):
            return False
        return any(datetime.now(UTC) - run.started_at < interval for run in project.runs(table, 1, [entry.ledger_kind]))

    return [name for name in services if not is_too_soon(find_service(name))]


def build_service_jobs(fleet: Fleet) -> Iterator[dg.JobDefinition]:
    @dg.op(name=fleet.op_name("tables"), out=dg.DynamicOut(dg.Nothing))
    def tables(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> Iterator[dg.DynamicOutput[None]]:
        with errors_as_failures():
            names = checked_tables(fleet, lakewright.project_of_run(context.run_id), _named_tables(context))
        reuse_connections(context)
        if _shares_steps(context):
            yield from step_for_each_group(names)
        else:
            yield from step_for_each(names or list(fleet.specs))

    def job(name: str, config: type[ServiceConfig], description: str, queues: bool = True) -> dg.JobDefinition:
        step = _service_op(fleet, name, config).alias(name)
        tags = fleet.one_at_a_time(name) | ({SERVICE_TAG: "true"} if queues else {})
        return fleet.job(name, lambda: tables.alias("tables")().map(step), description, "maintenance", tags)

    yield job(MAINTAIN_JOB, MaintainConfig, "Run the services that each table's health calls for.")
    for entry in automatic_services():
        fields: dict[str, Any] = {option.name: _config_field(option) for option in entry.options}
        config = create_model(entry.name, __base__=ServiceConfig, **fields)
        # A recovery is quick, and frees a table that is stuck, so it does not queue behind the others.
        yield job(entry.name, config, entry.summary.partition("\n")[0], queues=entry.trigger != "recovery")
    description = "Keep a commit's files so that the table can be restored to it, or release them."
    yield job("savepoint", SavepointConfig, description)


def _config_field(option: Option) -> tuple[Any, Any]:
    choices = f" One of: {', '.join(option.kind)}." if isinstance(option.kind, tuple) else ""
    description = option.help + choices + (" It needs `tables`." if option.risk_for_all_tables else "")
    default = False if option.kind == "flag" else None
    return _OPTION_TYPES.get(option.kind, str | None), Field(default=default, description=description)


def _named_tables(context: dg.OpExecutionContext) -> list[str]:
    """They are in the service's own config, so that whoever launches the job has one place to fill in."""
    given: Any = context.run_config.get("ops") or {}
    return ((given.get(context.job_name) or {}).get("config") or {}).get("tables") or []


def _shares_steps(context: dg.OpExecutionContext) -> bool:
    """A step's events cost more than a small table's compaction, and a sensor may find all of a fleet due."""
    return REASON_TAG in context.run.tags and len(_named_tables(context)) > TABLES_PER_GROUP


def _service_op(fleet: Fleet, name: str, config_class: type[ServiceConfig]) -> dg.OpDefinition:
    def serve(context: dg.OpExecutionContext, config: ServiceConfig, lakewright: LakewrightResource) -> None:
        with errors_as_failures():
            project, is_shared = lakewright.project_of_run(context.run_id), _shares_steps(context)
            tables = tables_of_group(context, config.tables) if is_shared else [table_of_step(context, fleet)]
        failures: dict[str, dg.Failure] = {}
        for table in tables:
            try:
                results = _serve_table(context, config, project, name, table)
            except dg.Failure as failure:
                if not is_shared:
                    raise
                failures[table] = failure
                continue
            for result in results:
                if not is_shared:
                    context.log.info(f"{table}: {result}")
                if not config.dry_run:
                    context.log_event(service_event(fleet.key(table), result))
        if failures:
            causes = "\n".join(f"{table}: {failure.description}" for table, failure in failures.items())
            raise step_failure(causes, all(ALERTED in failure.metadata for failure in failures.values()))

    serve.__annotations__["config"] = config_class
    return dg.op(name=fleet.op_name(name), ins={"after": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))(serve)


def _serve_table(
    context: dg.OpExecutionContext, config: ServiceConfig, project: "Project", job: str, table: str
) -> list["ServiceResult"]:
    tags = context.run.tags
    is_from_sensor = REASON_TAG in tags
    reason = tags.get(REASON_TAG) or ("on schedule" if "dagster/schedule_name" in tags else "on request")
    with alerting(context, project, table):
        try:
            if isinstance(config, MaintainConfig) and is_from_sensor:
                services = past_min_interval(project, table, config.services or ())
                config = config.model_copy(update={"services": services})
            return config.run(job, project.upkeep(table), reason)
        except (TableNotFoundError, BusyError) as error:
            if config.tables and not is_from_sensor:  # A person asked for this very table.
                raise
            context.log.warning(f"{table}: passed over. {error}")
    return []
