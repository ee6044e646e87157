"""There is one sensor for each concern, whatever the number of tables, and each keeps to a time budget."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import dagster as dg
from dagster import DagsterRunStatus

from dagster_lakewright import checks
from dagster_lakewright.assets import chunk_set_name
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.ingestion import stream_job_name
from dagster_lakewright.instance import PROJECT_TAG, WORKLOAD_TAG
from dagster_lakewright.jobs.operations import RESTART_JOB, SYNC_JOB
from dagster_lakewright.jobs.services import MAINTAIN_JOB, REASON_TAG, past_min_interval
from dagster_lakewright.reporting import ALERTED, job_label, safe_message
from dagster_lakewright.resource import LakewrightResource

if TYPE_CHECKING:
    from lakewright.monitoring.monitor import Monitor
    from lakewright.project import Project

# Dagster gives up on a tick at 60 seconds, and loses its cursor.
_BUDGET = timedelta(seconds=20)

_enabled_sensor = partial(dg.sensor, default_status=dg.DefaultSensorStatus.RUNNING)
_TIME_FOR_A_STREAM = timedelta(minutes=2)
_MOST_RESULTS_PER_TICK = 400  # the daemon stores them one by one
_SERVICE_BACKOFF, _RESTART_BACKOFF = timedelta(minutes=5), timedelta(minutes=1)
_FindTables = Callable[["Project", float], list[str]]
# A run that has not started by then gets a stand-in: the host may have crashed while launching it.
_SECONDS_TO_LAUNCH = 45
# From a run's start to its first heartbeat. A run of assets may be under an executor that starts a pod for each step.
_SECONDS_TO_APPEAR, _SECONDS_TO_APPEAR_FOR_ASSETS = 40, 600
_SECONDS_BETWEEN_FAILURES = 30
_RUNS_PER_TICK = 200
_FIRST_LOOK_BACK = timedelta(hours=1)
_SECONDS_TO_COUNT_AS_UP = 60  # Otherwise a stream that dies at every start would clear its alert each time.


def build_sensors(fleet: Fleet, jobs: Mapping[str, dg.JobDefinition]) -> Iterator[dg.SensorDefinition]:
    yield from (_check_sensor(fleet), *_due_sensors(fleet, jobs), _dead_run_sensor(fleet), _alert_sensor(fleet))
    if fleet.pools:
        yield _stream_sensor(fleet, [jobs[stream_job_name(pool)] for pool in fleet.pools])
    if fleet.loaded:
        yield build_chunk_sensor(fleet, fleet.loaded)


def _check_sensor(fleet: Fleet) -> dg.SensorDefinition:
    description = "Checks each table, queues its alerts, and shows the results on its asset."

    @_enabled_sensor(description=description, minimum_interval_seconds=checks.seconds_between_sweeps(fleet))
    def table_checks(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SensorResult:
        with lakewright.open_project() as project:
            statuses = project.monitor.sweep(
                _BUDGET, [table for table in fleet.specs if table in project.config.tables]
            )
        streamed = _tables_shown_by_streams(context.instance, fleet, {status.table for status in statuses})
        overdue = {s.table for s in statuses for v in s.failing.values() if s.checked_at - v.since > _TIME_FOR_A_STREAM}
        ours = sorted((s for s in statuses if s.table not in streamed or s.table in overdue), key=lambda s: s.passed)
        # A streamed table gets only its red checks from here, in case its run has failed to show them.
        ours = [replace(status, checks=status.failing) if status.table in streamed else status for status in ours]
        changes = list(islice(checks.outdated_results(context.instance, fleet, ours), _MOST_RESULTS_PER_TICK))
        return dg.SensorResult(asset_events=changes, skip_reason=None if changes else "No check has changed.")

    return table_checks


def _tables_shown_by_streams(instance: dg.DagsterInstance, fleet: Fleet, among: Collection[str]) -> set[str]:
    """Return the tables whose last commit came from a running stream, whose next would hide a result of ours."""
    tables = {fleet.key(table): table for table in chain.from_iterable(fleet.pools.values()) if table in among}
    if not tables:
        return set()
    running = dg.RunsFilter(statuses=[DagsterRunStatus.STARTED], tags={WORKLOAD_TAG: "constant"})
    streams = set(instance.get_run_ids(running))
    entries = (record.asset_entry for record in instance.get_asset_records(list(tables)))
    return {tables[e.asset_key] for e in entries if e.last_materialization and e.last_materialization.run_id in streams}


def _due_sensors(fleet: Fleet, jobs: Mapping[str, dg.JobDefinition]) -> Iterator[dg.SensorDefinition]:
    """These launch a job for the tables on which it is due: a service, a catalog's sync, or a hook's restart."""
    description = "Rolls back the instants whose process has died."
    find = partial(_tables_that_need, ["rollback"], "rollback", fleet)
    yield _due_sensor(fleet, "dead_instants", description, 30, jobs["rollback"], find)
    if services := list(fleet.config.upkeep.services):
        description = f"Runs, beside the writers, what a table's health calls for: {', '.join(services)}."
        seconds = int(fleet.config.upkeep.every.total_seconds())
        find = partial(_tables_that_need, services, MAINTAIN_JOB, fleet)
        yield _due_sensor(fleet, "due_services", description, seconds, jobs[MAINTAIN_JOB], find, services=services)
    if job := jobs.get(SYNC_JOB):
        description = "Syncs the catalogs that failed, that lack another engine's commits, or were compared a day ago."
        yield _due_sensor(fleet, "due_syncs", description, 60, job, lambda p, _: p.due_syncs(), compare=False)
    if job := jobs.get(RESTART_JOB):
        description = "Restarts outside writers after a failed restart, or after their window's host went down."
        yield _due_sensor(fleet, "owed_restarts", description, 15, job, lambda p, _: p.owed_restarts(_RESTART_BACKOFF))


def _due_sensor(
    fleet: Fleet, name: str, description: str, seconds: int, job: dg.JobDefinition, find: _FindTables, **config: object
) -> dg.SensorDefinition:
    """`find` is given the time at which the job's last run ended. Only a service's job waits after a failed run."""
    backoff = timedelta(0) if job.name in (SYNC_JOB, RESTART_JOB) else _SERVICE_BACKOFF

    @_enabled_sensor(name=name, description=description, job=job, minimum_interval_seconds=seconds)
    def launch(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.RunRequest | dg.SkipReason:
        last_end = 0.0
        for last in _latest_runs(context.instance, fleet, job.name, limit=1):
            last_end = last.end_time or last.update_timestamp.timestamp()
            if not last.dagster_run.is_finished:
                return dg.SkipReason("The last run has not ended.")
            if last.dagster_run.is_failure and time.time() < last_end + backoff.total_seconds():
                return dg.SkipReason("The last run failed a moment ago.")
        with lakewright.open_project() as project:
            tables = [table for table in find(project, last_end) if table in fleet.specs]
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


def _latest_runs(instance: dg.DagsterInstance, fleet: Fleet, job: str, limit: int) -> list[dg.RunRecord]:
    """Return the job's latest runs, newest first."""
    return list(instance.get_run_records(dg.RunsFilter(job_name=job, tags={PROJECT_TAG: fleet.id}), limit=limit))


def _is_ours(fleet: Fleet, run: dg.DagsterRun) -> bool:
    if PROJECT_TAG in run.tags:
        return run.tags[PROJECT_TAG] == fleet.id
    keys = {*(run.asset_selection or ()), *(check.asset_key for check in run.asset_check_selection or ())}
    return bool(keys) and keys <= fleet.asset_keys


def _stream_sensor(fleet: Fleet, jobs: list[dg.JobDefinition]) -> dg.SensorDefinition:
    description = "Starts a run for each pool of constant tables that has none."

    @_enabled_sensor(description=description, jobs=jobs, minimum_interval_seconds=5)
    def keep_streaming(context: dg.SensorEvaluationContext) -> Iterator[dg.RunRequest]:
        for job in map(stream_job_name, fleet.pools):
            if not any(map(_prevents_another_run, _latest_runs(context.instance, fleet, job, limit=10))):
                yield dg.RunRequest(job_name=job)

    return keep_streaming


def _prevents_another_run(record: dg.RunRecord) -> bool:
    status, now = record.dagster_run.status, time.time()
    if status in (DagsterRunStatus.NOT_STARTED, DagsterRunStatus.STARTING):
        return now - record.update_timestamp.timestamp() < _SECONDS_TO_LAUNCH
    if status == DagsterRunStatus.FAILURE:
        return now - record.create_timestamp.timestamp() < _SECONDS_BETWEEN_FAILURES
    return status in (DagsterRunStatus.QUEUED, DagsterRunStatus.STARTED)


def _dead_run_sensor(fleet: Fleet) -> dg.SensorDefinition:
    description = "Fails the runs whose heartbeat has stopped, which would otherwise hold up the next for ever."

    @_enabled_sensor(description=description, minimum_interval_seconds=10)
    def dead_runs(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> None:
        started = context.instance.get_run_records(dg.RunsFilter(statuses=[DagsterRunStatus.STARTED]))
        ours = (each for each in started if _is_ours(fleet, each.dagster_run))
        silent = {each.dagster_run.run_id for each in ours if _should_have_a_heartbeat(each)}
        if silent:
            with lakewright.open_project() as project:
                silent -= project.live_runs()
        # A run must be silent at two ticks: when the control database comes back, live runs need a moment to show it.
        for run_id in silent.intersection(json.loads(context.cursor or "[]")):
            if (run := context.instance.get_run_by_id(run_id)) and run.status == DagsterRunStatus.STARTED:
                context.instance.report_run_failed(run, "The run's process is gone: its heartbeat has stopped.")
        context.update_cursor(json.dumps(sorted(silent)))

    return dead_runs


def _should_have_a_heartbeat(record: dg.RunRecord) -> bool:
    patience = _SECONDS_TO_APPEAR if PROJECT_TAG in record.dagster_run.tags else _SECONDS_TO_APPEAR_FOR_ASSETS
    return record.start_time is not None and time.time() - record.start_time > patience


def _alert_sensor(fleet: Fleet) -> dg.SensorDefinition:
    description = "Notices failed runs and missed or overrun windows, and sends every alert that is queued."

    @_enabled_sensor(description=description, minimum_interval_seconds=15)
    def alerts(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SkipReason:
        with lakewright.open_project() as project:
            monitor = project.monitor
            _note_ended_runs(context, fleet, monitor)
            for job in map(stream_job_name, fleet.pools):
                if any(map(_is_up, _latest_runs(context.instance, fleet, job, limit=1))):
                    monitor.run_succeeded(job, ())
            monitor.check_windows()
            delivery = monitor.deliver(_BUDGET)
        return dg.SkipReason(f"Messages sent: {delivery.sent}. To be tried again: {delivery.failed}.")

    return alerts


def _note_ended_runs(context: dg.SensorEvaluationContext, fleet: Fleet, monitor: "Monitor") -> None:
    """A step that fails opens its table's alert itself. This is for the runs that failed with no such word."""
    since = datetime.fromisoformat(context.cursor) if context.cursor else datetime.now(UTC) - _FIRST_LOOK_BACK
    ended = dg.RunsFilter(statuses=[DagsterRunStatus.SUCCESS, DagsterRunStatus.FAILURE], updated_after=since)
    for record in context.instance.get_run_records(ended, _RUNS_PER_TICK, "update_timestamp", ascending=True):
        if _is_ours(fleet, run := record.dagster_run):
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
    is_started = record.dagster_run.status == DagsterRunStatus.STARTED
    return is_started and time.time() - (record.start_time or time.time()) > _SECONDS_TO_COUNT_AS_UP


def build_chunk_sensor(fleet: Fleet, tables: Collection[str], budget: timedelta = _BUDGET) -> dg.SensorDefinition:
    description = "Offers each chunk of an initial load as a partition to backfill."

    @_enabled_sensor(description=description, minimum_interval_seconds=30 if len(tables) <= 50 else 120)
    def load_chunks(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SkipReason:
        with lakewright.open_project() as project:
            # A tick starts after the table that the last one ended with.
            last, deadline = context.cursor or "", time.monotonic() + budget.total_seconds()
            for table in sorted(tables, key=lambda name: (name <= last, name)):
                try:
                    chunks = project.load_chunks(table)
                except Exception as error:
                    context.log.warning(f"The chunks of table {table!r} cannot be listed. {safe_message(error)}")
                else:
                    register_chunks(context.instance, chunk_set_name(fleet, table), chunks)
                context.update_cursor(table)
                if time.monotonic() >= deadline:
                    break
        return dg.SkipReason("This sensor keeps partitions up to date, and starts no run.")

    return load_chunks


def register_chunks(instance: dg.DagsterInstance, name: str, chunks: list[str]) -> list[str]:
    """Make the set of partitions equal the chunks. Return them in Dagster's order, which ranges follow."""
    known = set(instance.get_dynamic_partitions(name))
    # A file that is gone would fail every backfill that covers it. Its history stays, should it come back.
    for gone in known.difference(chunks):
        instance.delete_dynamic_partition(name, gone)
    if new := [chunk for chunk in chunks if chunk not in known]:
        instance.add_dynamic_partitions(name, new)
    return list(instance.get_dynamic_partitions(name))
