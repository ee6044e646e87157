"""These sensors keep runs going: one restarts the streams, and one fails the runs whose process is gone."""

import json
import time
from collections.abc import Iterator

import dagster as dg

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import PROJECT_TAG
from dagster_lakewright.jobs.ingestion import stream_job_name
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import enabled_sensor

_Status = dg.DagsterRunStatus

# A run that has not started by then gets a stand-in: the host may have crashed while launching it.
_SECONDS_TO_LAUNCH = 45
# From a run's start to its first heartbeat. A run of assets may be under an executor that starts a pod for each step.
_SECONDS_TO_APPEAR, _SECONDS_TO_APPEAR_FOR_ASSETS = 40, 600
_SECONDS_BETWEEN_FAILURES = 30


def latest_runs(instance: dg.DagsterInstance, fleet: Fleet, job: str, limit: int) -> list[dg.RunRecord]:
    """Return the job's latest runs, newest first."""
    return list(instance.get_run_records(dg.RunsFilter(job_name=job, tags={PROJECT_TAG: fleet.id}), limit=limit))


def is_ours(fleet: Fleet, run: dg.DagsterRun) -> bool:
    if PROJECT_TAG in run.tags:
        return run.tags[PROJECT_TAG] == fleet.id
    keys = {*(run.asset_selection or ()), *(check.asset_key for check in run.asset_check_selection or ())}
    return bool(keys) and keys <= fleet.asset_keys


def build_stream_sensor(fleet: Fleet, jobs: list[dg.JobDefinition]) -> dg.SensorDefinition:
    description = "Starts a run for each pool of constant tables that has none."

    @enabled_sensor(description=description, jobs=jobs, minimum_interval_seconds=5)
    def keep_streaming(context: dg.SensorEvaluationContext) -> Iterator[dg.RunRequest]:
        for job in map(stream_job_name, fleet.pools):
            if not any(map(_prevents_another_run, latest_runs(context.instance, fleet, job, limit=10))):
                yield dg.RunRequest(job_name=job)

    return keep_streaming


def _prevents_another_run(record: dg.RunRecord) -> bool:
    status, now = record.dagster_run.status, time.time()
    if status in (_Status.NOT_STARTED, _Status.STARTING):
        return now - record.update_timestamp.timestamp() < _SECONDS_TO_LAUNCH
    if status == _Status.FAILURE:
        return now - record.create_timestamp.timestamp() < _SECONDS_BETWEEN_FAILURES
    return status in (_Status.QUEUED, _Status.STARTED)


def build_dead_run_sensor(fleet: Fleet) -> dg.SensorDefinition:
    description = "Fails the runs whose heartbeat has stopped, which would otherwise hold up the next for ever."

    @enabled_sensor(description=description, minimum_interval_seconds=10)
    def dead_runs(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> None:
        started = context.instance.get_run_records(dg.RunsFilter(statuses=[_Status.STARTED]))
        runs = [
            each.dagster_run for each in started if is_ours(fleet, each.dagster_run) and _should_have_a_heartbeat(each)
        ]
        silent = set()
        if runs:
            with lakewright.open_project() as project:
                silent = {run.run_id for run in runs} - project.live_runs()
        # A run must be silent at two ticks: when the control database comes back, live runs need a moment to show it.
        for run_id in silent.intersection(json.loads(context.cursor or "[]")):
            if (run := context.instance.get_run_by_id(run_id)) and run.status == _Status.STARTED:
                context.instance.report_run_failed(run, "The run's process is gone: its heartbeat has stopped.")
        context.update_cursor(json.dumps(sorted(silent)))

    return dead_runs


def _should_have_a_heartbeat(record: dg.RunRecord) -> bool:
    patience = _SECONDS_TO_APPEAR if PROJECT_TAG in record.dagster_run.tags else _SECONDS_TO_APPEAR_FOR_ASSETS
    return record.start_time is not None and time.time() - record.start_time > patience
