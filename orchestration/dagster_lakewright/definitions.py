"""A project file becomes one `Definitions`. Building it opens no table and no database."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from dagster_lakewright.assets import build_assets
from dagster_lakewright.checks import build_checks
from dagster_lakewright.fleet import Fleet, LakewrightTranslator
from dagster_lakewright.ingestion import INGEST_JOB, build_stream_job, ingest
from dagster_lakewright.jobs.operations import (
    RESTART_JOB,
    SYNC_JOB,
    pause,
    restart_outside_writers,
    restore,
    resume,
    sync_catalogs,
)
from dagster_lakewright.jobs.services import build_service_jobs
from dagster_lakewright.jobs.tables import single_step_job
from dagster_lakewright.jobs.verification import VERIFY_JOB, verify_tables
from dagster_lakewright.jobs.windows import build_window_job
from dagster_lakewright.resource import LakewrightResource, read_project
from dagster_lakewright.sensors import build_sensors
from lakewright.config.project import TableConfig
from lakewright.config.services import SERVICES
from lakewright.config.values import identifier
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright.project import Project


def build_definitions(
    project: "str | os.PathLike[str] | Project", translator: LakewrightTranslator | None = None
) -> dg.Definitions:
    """Build the assets, jobs, schedules and sensors of a project, or of its file. A bad file is a ConfigError."""
    config = read_project(project) if isinstance(project, str | os.PathLike) else project.config
    translator = translator or LakewrightTranslator()
    fleet = Fleet(config, translator)
    jobs = {job.name: job for job in _jobs(fleet)}
    times = {
        INGEST_JOB: config.ingestion,
        VERIFY_JOB: config.verification,
        **{entry.name: getattr(config, entry.schedule) for entry in SERVICES if entry.schedule},
        **{identifier(name): window for name, window in config.windows.items()},
    }
    schedule = partial(dg.ScheduleDefinition, default_status=dg.DefaultScheduleStatus.RUNNING)
    schedules = [
        schedule(name, job=job, description=job.description, cron_schedule=when.cron, execution_timezone=when.timezone)
        for name, job in jobs.items()
        if (when := times.get(name))
    ]
    return dg.Definitions(
        assets=list(build_assets(fleet, translator)),
        asset_checks=list(build_checks(fleet)),
        jobs=list(jobs.values()),
        schedules=schedules,
        sensors=list(build_sensors(fleet, jobs)),
        resources={"lakewright": LakewrightResource(project_file=str(config.file))},
    )


def _jobs(fleet: Fleet) -> Iterator[dg.JobDefinition]:
    yield single_step_job(fleet, INGEST_JOB, ingest, "burst")
    yield from (build_stream_job(fleet, pool) for pool in fleet.pools)
    yield from build_service_jobs(fleet)
    yield from (single_step_job(fleet, step.__name__, step, one_at_a_time=False) for step in (pause, resume, restore))
    if any(table.catalog for table in fleet.config.tables.values()):
        yield single_step_job(fleet, SYNC_JOB, sync_catalogs)
    if any(table.verify for table in fleet.config.tables.values()):
        yield single_step_job(fleet, VERIFY_JOB, verify_tables)
    if any(window.outside_writers for window in fleet.config.windows.values()):
        yield single_step_job(fleet, RESTART_JOB, restart_outside_writers)
    for name, window in fleet.config.windows.items():
        try:
            yield build_window_job(fleet, window)
        except dg.DagsterInvalidDefinitionError as error:
            raise ConfigError(f"{fleet.config.file}: window {name!r}: Dagster refuses it; change it. {error}") from None


class LakewrightProjectComponent(dg.Component, dg.Model, dg.Resolvable, LakewrightTranslator):
    """In a `defs.yaml`, this defines a project's tables, with their ingestion, upkeep, checks and alerts."""

    project: str = Field(description="The path of lakewright.yaml, from the folder of this defs.yaml.")
    key_prefix: list[str] = Field(default_factory=list, description="What goes before each table's name in its key.")
    group_name: str | None = None

    def get_asset_spec(self, table: TableConfig) -> dg.AssetSpec:
        """Override it in a subclass for what the attributes cannot say."""
        spec = super().get_asset_spec(table)
        key = spec.key.with_prefix(self.key_prefix)
        return spec.replace_attributes(key=key, group_name=self.group_name or spec.group_name)

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(context.path / self.project, self)
