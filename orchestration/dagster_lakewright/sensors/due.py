"""These sensors launch a job for the tables on which it is due: a service, a catalog's sync, or a hook's restart."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.catch_up import RESTART_JOB, SYNC_JOB
from dagster_lakewright.jobs.services import MAINTAIN_JOB, REASON_TAG, past_min_interval
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import enabled_sensor
from dagster_lakewright.sensors.runs import latest_runs

if TYPE_CHECKING:
    from lakewright.project import Project

_AFTER_A_FAILED_SERVICE, _AFTER_A_FAILED_RESTART = timedelta(minutes=5), timedelta(minutes=1)


def build_due_sensors(fleet: Fleet, jobs: Mapping[str, dg.JobDefinition]) -> Iterator[dg.SensorDefinition]:
    sensor = partial(_build_sensor, fleet)
    service_sensor = partial(sensor, backoff=_AFTER_A_FAILED_SERVICE)
    description = "Rolls back the instants whose process has died."
    find = partial(_tables_that_need, ["rollback"], "rollback", fleet)
    yield service_sensor("dead_instants", description, 30, jobs["rollback"], find, {})
    if services := list(fleet.config.upkeep.services):
        description = f"Runs, beside the writers, what a table's health calls for: {', '.join(services)}."
        seconds = int(fleet.config.upkeep.every.total_seconds())
        find = partial(_tables_that_need, services, MAINTAIN_JOB, fleet)
        yield service_sensor("due_services", description, seconds, jobs[MAINTAIN_JOB], find, {"services": services})
    if job := jobs.get(SYNC_JOB):
        description = "Syncs the catalogs that failed, that lack another engine's commits, or were compared a day ago."
        yield sensor("due_syncs", description, 60, job, lambda project, _: project.due_syncs(), {"compare": False})
    if job := jobs.get(RESTART_JOB):
        description = "Restarts outside writers after a failed restart, or after their window's host went down."
        yield sensor("owed_restarts", description, 15, job, _tables_owed_a_restart, {})


def _build_sensor(
    fleet: Fleet,
    name: str,
    description: str,
    seconds: int,
    job: dg.JobDefinition,
    find_tables: Callable[["Project", float], list[str]],
    config: Mapping[str, object],
    backoff: timedelta = timedelta(0),
) -> dg.SensorDefinition:
    """`find_tables` is given the time at which the job's last run ended. After a failed run it waits for `backoff`."""

    @enabled_sensor(name=name, description=description, job=job, minimum_interval_seconds=seconds)
    def launch(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.RunRequest | dg.SkipReason:
        last_end = 0.0
        for last in latest_runs(context.instance, fleet, job.name, limit=1):
            last_end = last.end_time or last.update_timestamp.timestamp()
            if not last.dagster_run.is_finished:
                return dg.SkipReason("The last run has not ended.")
            if last.dagster_run.is_failure and time.time() < last_end + backoff.total_seconds():
                return dg.SkipReason("The last run failed a moment ago.")
        with lakewright.open_project() as project:
            tables = [table for table in find_tables(project, last_end) if table in fleet.specs]
        if not tables:
            return dg.SkipReason("Nothing is due.")
        run_config = {"ops": {job.name: {"config": {"tables": tables, **config}}}}
        return dg.RunRequest(run_config=run_config, tags={REASON_TAG: f"the sensor {name} found it due"})

    return launch


def _tables_that_need(services: Collection[str], job: str, fleet: Fleet, project: "Project", since: float) -> list[str]:
    """Return the tables whose last check found one of the services due, those that gain the most first."""
    benefits, need_nothing = {}, []
    for table, status in project.monitor.latest().items():
        # What was seen before the last run ended may have been done by it.
        if table not in fleet.specs or status.checked_at.timestamp() <= since:
            continue
        due = {need.service: need.benefit for need in status.due if need.service in services}
        if wanted := past_min_interval(project, table, due):
            benefits[table] = sum(due[service] for service in wanted)
        elif not due and "reachable" not in status.failing:
            need_nothing.append(table)
    # No later run would clear the alerts of work that something else has done.
    if need_nothing:
        project.monitor.run_succeeded(job, need_nothing, as_a_whole=not benefits)
    return sorted(benefits, key=lambda table: -benefits[table])


def _tables_owed_a_restart(project: "Project", since: float) -> list[str]:
    return project.owed_restarts(_AFTER_A_FAILED_RESTART)
