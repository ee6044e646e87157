"""The jobs and their schedules: ingestion, maintenance windows and cleaning.

Each table has one step, which depends on no other, so one table's failure spares the rest.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from dagster_lakewright.metadata import Metadata, cleaning_metadata, compaction_metadata
from dagster_lakewright.resource import LakewrightResource
from lakewright import CleaningReport, CompactionReport
from lakewright.config.project import CleaningConfig, IngestionConfig, WindowConfig
from lakewright.config.values import identifier

INGEST_JOB = "ingest"
CLEAN_JOB = "clean"
# What an instance limits, to run each job one at a time. It goes in `tags`: a launch by GraphQL drops `run_tags`.
JOB_TAG = "lakewright/job"


def schedule_ingestion(ingestion: IngestionConfig, table_keys: Mapping[str, dg.AssetKey]) -> dg.ScheduleDefinition:
    job = dg.define_asset_job(
        INGEST_JOB,
        selection=dg.AssetSelection.assets(*table_keys.values()),
        description="Commit what is new in each table's sources.",
        tags={JOB_TAG: INGEST_JOB},
    )
    return _schedule(job, ingestion)


def schedule_window(window: WindowConfig, table_keys: Mapping[str, dg.AssetKey]) -> dg.ScheduleDefinition:
    name = identifier(window.name)
    services = " and ".join(window.services)

    def step(table: str) -> dg.OpDefinition:
        # Pause, work and resume share one step. A step of its own to resume would be skipped after a failure,
        # and "re-execute from failure" would skip one that pauses.
        @dg.op(name=f"{name}__{identifier(table)}", description=f"Maintain {table}.")
        def maintain(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
            with lakewright.open_project(context.run.run_id) as project:
                done = project.maintain(window.name, table, context.log.info, started_at=_run_start(context))
            _observe(context, table_keys[table], done.compaction, done.cleaning)

        return maintain

    job = _job_of(
        name,
        map(step, window.tables),
        description=f"For each table: pause its writers, wait for them to drain, {services}, and resume them.",
        tags={"dagster/max_runtime": str(int(window.duration.total_seconds()))},
    )
    return _schedule(job, window)


def schedule_cleaning(cleaning: CleaningConfig, table_keys: Mapping[str, dg.AssetKey]) -> dg.ScheduleDefinition:
    def step(table: str) -> dg.OpDefinition:
        @dg.op(name=f"{CLEAN_JOB}__{identifier(table)}", description=f"Clean {table}.")
        def clean(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
            with lakewright.open_project(context.run.run_id) as project:
                report = project.clean(table)
            _observe(context, table_keys[table], None, report)

        return clean

    description = "Roll back dead writes, and delete the file versions that the retention no longer covers."
    return _schedule(_job_of(CLEAN_JOB, map(step, table_keys), description=description, tags={}), cleaning)


def _schedule(job: Any, when: IngestionConfig | WindowConfig | CleaningConfig) -> dg.ScheduleDefinition:
    return dg.ScheduleDefinition(
        name=job.name,
        job=job,
        description=job.description,
        cron_schedule=when.cron,
        execution_timezone=when.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )


def _job_of(
    name: str, steps: Iterable[dg.OpDefinition], *, description: str, tags: Mapping[str, str]
) -> dg.JobDefinition:
    @dg.job(name=name, description=description, tags={JOB_TAG: name, **tags})
    def job() -> None:
        for step in steps:
            step()

    return job


def _run_start(context: dg.OpExecutionContext) -> datetime | None:
    """A window's duration covers all its tables, so it counts from the start of the run."""
    record = context.instance.get_run_record_by_id(context.run.run_id)
    return datetime.fromtimestamp(record.start_time, UTC) if record and record.start_time else None


def _observe(
    context: dg.OpExecutionContext,
    table_key: dg.AssetKey,
    compaction: CompactionReport | None,
    cleaning: CleaningReport | None,
) -> None:
    """A service changes no row, so it is an observation: a materialization would make downstream assets stale."""
    metadata: Metadata = {
        **(compaction_metadata(compaction) if compaction else {}),
        **(cleaning_metadata(cleaning) if cleaning else {}),
    }
    if metadata:
        context.log_event(dg.AssetObservation(table_key, metadata=metadata))
    else:
        context.log.info("The table has not been created yet.")
