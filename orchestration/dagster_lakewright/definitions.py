"""A project file becomes one `Definitions`. Building it opens no table and no database."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright.assets import build_assets
from dagster_lakewright.checks import build_checks
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.catch_up import RESTART_JOB, SYNC_JOB, restart_outside_writers, sync_catalogs
from dagster_lakewright.jobs.ingestion import INGEST_JOB, build_stream_job, ingest, stream_job_name
from dagster_lakewright.jobs.operator import pause, restore, resume
from dagster_lakewright.jobs.services import build_service_jobs
from dagster_lakewright.jobs.tables import single_step_job
from dagster_lakewright.jobs.windows import build_window_job
from dagster_lakewright.resource import LakewrightResource, read_project
from dagster_lakewright.sensors.alerts import build_alert_sensor
from dagster_lakewright.sensors.checks import build_check_sensor
from dagster_lakewright.sensors.chunks import build_chunk_sensor
from dagster_lakewright.sensors.due import build_due_sensors
from dagster_lakewright.sensors.runs import build_dead_run_sensor, build_stream_sensor
from dagster_lakewright.translator import LakewrightTranslator
from lakewright.config.services import SERVICES
from lakewright.config.upkeep import CleaningConfig, ClusteringConfig, IngestionConfig, WindowConfig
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
    fleet = Fleet.of(config, translator)
    jobs = {job.name: job for job in _jobs(fleet)}
    times: dict[str, IngestionConfig | WindowConfig | CleaningConfig | ClusteringConfig] = {
        INGEST_JOB: config.ingestion,
        **{entry.name: getattr(config, entry.schedule) for entry in SERVICES if entry.schedule},
        **{identifier(name): window for name, window in config.windows.items()},
    }
    schedules = [
        dg.ScheduleDefinition(
            name=name,
            job=jobs[name],
            description=jobs[name].description,
            cron_schedule=when.cron,
            execution_timezone=when.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
        for name, when in times.items()
    ]
    return dg.Definitions(
        assets=list(build_assets(fleet, translator)),
        asset_checks=list(build_checks(fleet)),
        jobs=list(jobs.values()),
        schedules=schedules,
        sensors=list(_sensors(fleet, jobs)),
        resources={"lakewright": LakewrightResource(project_file=str(config.file))},
    )


def _jobs(fleet: Fleet) -> Iterator[dg.JobDefinition]:
    yield single_step_job(fleet, INGEST_JOB, ingest, "burst")
    yield from (build_stream_job(fleet, pool) for pool in fleet.pools)
    yield from build_service_jobs(fleet)
    yield from (single_step_job(fleet, step.__name__, step, one_at_a_time=False) for step in (pause, resume, restore))
    if any(table.catalog for table in fleet.config.tables.values()):
        yield single_step_job(fleet, SYNC_JOB, sync_catalogs)
    if any(window.outside_writers for window in fleet.config.windows.values()):
        yield single_step_job(fleet, RESTART_JOB, restart_outside_writers)
    for name, window in fleet.config.windows.items():
        try:
            yield build_window_job(fleet, window)
        except dg.DagsterInvalidDefinitionError as error:
            raise ConfigError(f"{fleet.config.file}: window {name!r}: Dagster refuses it; change it. {error}") from None


def _sensors(fleet: Fleet, jobs: Mapping[str, dg.JobDefinition]) -> Iterator[dg.SensorDefinition]:
    yield build_check_sensor(fleet)
    yield from build_due_sensors(fleet, jobs)
    yield build_dead_run_sensor(fleet)
    yield build_alert_sensor(fleet)
    if fleet.pools:
        yield build_stream_sensor(fleet, [jobs[stream_job_name(pool)] for pool in fleet.pools])
    if loaded := [name for name, table in fleet.config.tables.items() if table.initial_load]:
        yield build_chunk_sensor(fleet, loaded)
