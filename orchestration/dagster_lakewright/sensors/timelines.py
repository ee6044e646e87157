"""The sensors on the tables' state. One looks at the tables, and the others act on what it found."""

import time
from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright import checks
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import WORKLOAD_TAG
from dagster_lakewright.jobs.services import REASON_TAG, past_min_interval
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import BUDGET
from dagster_lakewright.sensors.runs import latest_runs

if TYPE_CHECKING:
    from lakewright.monitoring.status import TableStatus

_TIME_FOR_A_STREAM = timedelta(minutes=2)
_MOST_RESULTS_PER_TICK = 400  # the daemon stores them one by one
_SECONDS_AFTER_A_FAILURE = 300


def build_check_sensor(fleet: Fleet) -> dg.SensorDefinition:
    @dg.sensor(
        name="table_checks",
        description="Checks each table, queues its alerts, and shows the results on its asset.",
        minimum_interval_seconds=15 if len(fleet.specs) <= 50 else 60,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def table_checks(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SensorResult:
        with lakewright.open_project() as project:
            swept = project.monitor.sweep(BUDGET, [table for table in fleet.specs if table in project.config.tables])
        streamed = _shown_by_their_streams(context.instance, fleet)
        ours = sorted((s for s in swept if s.table not in streamed or _has_long_failed(s)), key=lambda s: s.passed)
        # Of a streamed table only what is red, should its run have failed to show that.
        ours = [replace(status, checks=status.failing) if status.table in streamed else status for status in ours]
        changes = list(islice(checks.unshown(context.instance, fleet, ours), _MOST_RESULTS_PER_TICK))
        return dg.SensorResult(asset_events=changes, skip_reason=None if changes else "No check has changed.")

    return table_checks


def _shown_by_their_streams(instance: dg.DagsterInstance, fleet: Fleet) -> set[str]:
    """The tables whose last commit came from a stream that still runs. Its next would hide a result of ours."""
    tables = {fleet.key(table): table for table in chain.from_iterable(fleet.pools.values())}
    if not tables:
        return set()
    running = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED], tags={WORKLOAD_TAG: "constant"})
    streams = set(instance.get_run_ids(running))
    entries = (record.asset_entry for record in instance.get_asset_records(list(tables)))
    return {tables[e.asset_key] for e in entries if e.last_materialization and e.last_materialization.run_id in streams}


def _has_long_failed(status: "TableStatus") -> bool:
    return any(status.checked_at - verdict.since > _TIME_FOR_A_STREAM for verdict in status.failing.values())


def build_rollback_sensor(fleet: Fleet, job: dg.JobDefinition) -> dg.SensorDefinition:
    description = "Rolls back the instants whose process has died."
    return _when_due(fleet, "dead_instants", description, 30, job, [job.name], {})


def build_service_sensor(fleet: Fleet, job: dg.JobDefinition) -> dg.SensorDefinition:
    upkeep = fleet.config.upkeep
    description = f"Runs, beside the writers, what a table's health calls for: {', '.join(upkeep.services)}."
    seconds = int(upkeep.every.total_seconds())
    return _when_due(fleet, "due_services", description, seconds, job, upkeep.services, {"services": upkeep.services})


def _when_due(
    fleet: Fleet,
    name: str,
    description: str,
    seconds: int,
    job: dg.JobDefinition,
    services: Collection[str],
    options: dict[str, Collection[str]],
) -> dg.SensorDefinition:
    @dg.sensor(
        name=name,
        description=description,
        job=job,
        minimum_interval_seconds=seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def when_due(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.RunRequest | dg.SkipReason:
        last_end = 0.0
        for last in latest_runs(context.instance, fleet, job.name, limit=1):
            last_end = last.end_time or last.update_timestamp.timestamp()
            if not last.dagster_run.is_finished:
                return dg.SkipReason("The last run has not ended.")
            if last.dagster_run.is_failure and time.time() < last_end + _SECONDS_AFTER_A_FAILURE:
                return dg.SkipReason("The last run failed a moment ago.")
        benefits, settled = {}, []
        with lakewright.open_project() as project:
            for table, status in project.monitor.latest().items():
                # What was seen before the last run ended may have been done by it.
                if table not in fleet.specs or status.checked_at.timestamp() <= last_end:
                    continue
                due: dict[str, float] = {need.service: need.benefit for need in status.due if need.service in services}
                if wanted := past_min_interval(project, table, due):
                    benefits[table] = sum(due[service] for service in wanted)
                elif not due and "reachable" not in status.failing:
                    settled.append(table)
            # No later run would clear the alerts of work that something else has done.
            if settled:
                project.monitor.run_succeeded(job.name, settled, as_a_whole=not benefits)
        tables = sorted(benefits, key=lambda table: -benefits[table])
        if not tables:
            return dg.SkipReason("Nothing is due.")
        config = {"tables": tables, **{option: list(values) for option, values in options.items()}}
        tags = {REASON_TAG: f"the sensor {name} found it due"}
        return dg.RunRequest(run_config={"ops": {job.name: {"config": config}}}, tags=tags)

    return when_due
