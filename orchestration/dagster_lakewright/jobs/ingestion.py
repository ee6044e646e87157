"""The two workloads: one job for all `burst` tables, and one for each pool of `constant` tables.

Neither is an asset job, which would record a plan for every table in every run, and show each idle table as failed
whenever one table fails.
"""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright import ingestion
from dagster_lakewright.failures import errors_as_failures
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import POOL_TAG
from dagster_lakewright.jobs.tables import Tables, checked_tables
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.values import identifier

if TYPE_CHECKING:
    from lakewright.project import Project

INGEST_JOB = "ingest"

_TIME_TO_STOP = timedelta(minutes=15)


def stream_job_name(pool: str) -> str:
    return f"stream_{identifier(pool)}"


def ingest(context: dg.OpExecutionContext, config: Tables, fleet: Fleet, project: "Project") -> None:
    """Take the backlog of the burst tables, side by side."""
    from lakewright.monitoring.schedules import firings

    # The next run queues behind this one, so one paused table would hold up the others for a whole window.
    schedule, now = fleet.config.ingestion, datetime.now(UTC)
    patience = next(firings(schedule.cron, schedule.timezone, now)) - now
    bursts = [name for name, table in fleet.config.tables.items() if table.workload == "burst"]
    tables = checked_tables(fleet, project, config.tables) or bursts
    for event in ingestion.drain(context, fleet, project, tables, patience=patience):
        context.log_event(event)


def build_stream_job(fleet: Fleet, pool: str) -> dg.JobDefinition:
    name = stream_job_name(pool)

    @dg.op(name=fleet.op_name(name))
    def stream(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
        with errors_as_failures():
            ingestion.stream(context, fleet, lakewright.project_of_run(context.run_id), pool)

    def steps() -> None:
        stream.alias(ingestion.STREAM_STEP)()

    longest = fleet.config.pools[pool].run_for + _TIME_TO_STOP
    tags = {POOL_TAG: f"{pool}@{fleet.id}", "dagster/max_runtime": str(int(longest.total_seconds()))}
    description = f"Stream the constant tables of the pool {pool}. A sensor starts the next run when this one ends."
    return fleet.job(name, steps, description, "constant", tags, one_at_a_time=False)
