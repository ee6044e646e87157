"""This sensor tells the engine's monitor how runs ended, and has it send what is queued."""

import time
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright.failures import ALERTED, job_label
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.ingestion import stream_job_name
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import BUDGET, enabled_sensor
from dagster_lakewright.sensors.runs import is_ours, latest_runs

if TYPE_CHECKING:
    from lakewright.monitoring.monitor import Monitor

_RUNS_PER_TICK = 200
_FIRST_LOOK_BACK = timedelta(hours=1)
_SECONDS_TO_COUNT_AS_UP = 60  # Otherwise a stream that dies at every start would clear its alert each time.


def build_alert_sensor(fleet: Fleet) -> dg.SensorDefinition:
    description = "Notices failed runs and missed or overrun windows, and sends every alert that is queued."

    @enabled_sensor(description=description, minimum_interval_seconds=15)
    def alerts(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SkipReason:
        with lakewright.open_project() as project:
            monitor = project.monitor
            _note_ended_runs(context, fleet, monitor)
            for job in map(stream_job_name, fleet.pools):
                if any(map(_is_up, latest_runs(context.instance, fleet, job, limit=1))):
                    monitor.run_succeeded(job, ())
            monitor.check_windows()
            delivery = monitor.deliver(BUDGET)
        return dg.SkipReason(f"Messages sent: {delivery.sent}. To be tried again: {delivery.failed}.")

    return alerts


def _note_ended_runs(context: dg.SensorEvaluationContext, fleet: Fleet, monitor: "Monitor") -> None:
    """A step that fails opens its table's alert itself. This is for the runs that failed with no such word."""
    since = datetime.fromisoformat(context.cursor) if context.cursor else datetime.now(UTC) - _FIRST_LOOK_BACK
    ended = dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE], updated_after=since)
    for record in context.instance.get_run_records(ended, _RUNS_PER_TICK, "update_timestamp", ascending=True):
        if is_ours(fleet, run := record.dagster_run):
            job = job_label(run)
            if run.is_success:
                monitor.run_succeeded(job, ())
            elif cause := _unalerted_cause(context.instance, run):
                monitor.run_failed(job, cause, run_id=run.run_id)
        context.update_cursor(record.update_timestamp.isoformat())


def _unalerted_cause(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str | None:
    kinds = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RUN_FAILURE}
    events = [entry.get_dagster_event() for entry in instance.all_logs(run.run_id, of_type=kinds)]
    failures = [event.step_failure_data.user_failure_data for event in events if event.is_step_failure]
    if not failures or None in failures:
        return next((event.message for event in reversed(events) if event.message), "The run failed.")
    return next((each.description for each in failures if each and ALERTED not in each.metadata), None)


def _is_up(record: dg.RunRecord) -> bool:
    is_started = record.dagster_run.status == dg.DagsterRunStatus.STARTED
    return is_started and time.time() - (record.start_time or time.time()) > _SECONDS_TO_COUNT_AS_UP
