"""This sensor checks the tables. The sensors of `due` act on what it finds."""

from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice
from typing import TYPE_CHECKING

import dagster as dg

from dagster_lakewright import checks
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import WORKLOAD_TAG
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import BUDGET, enabled_sensor

if TYPE_CHECKING:
    from lakewright.monitoring.status import TableStatus

_TIME_FOR_A_STREAM = timedelta(minutes=2)
_MOST_RESULTS_PER_TICK = 400  # the daemon stores them one by one


def build_check_sensor(fleet: Fleet) -> dg.SensorDefinition:
    description = "Checks each table, queues its alerts, and shows the results on its asset."

    @enabled_sensor(description=description, minimum_interval_seconds=15 if len(fleet.specs) <= 50 else 60)
    def table_checks(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SensorResult:
        with lakewright.open_project() as project:
            statuses = project.monitor.sweep(BUDGET, [table for table in fleet.specs if table in project.config.tables])
        streamed = _tables_shown_by_streams(context.instance, fleet)
        ours = sorted((s for s in statuses if s.table not in streamed or _has_long_failed(s)), key=lambda s: s.passed)
        # A streamed table gets only its red checks from here, in case its run has failed to show them.
        ours = [replace(status, checks=status.failing) if status.table in streamed else status for status in ours]
        changes = list(islice(checks.outdated_results(context.instance, fleet, ours), _MOST_RESULTS_PER_TICK))
        return dg.SensorResult(asset_events=changes, skip_reason=None if changes else "No check has changed.")

    return table_checks


def _tables_shown_by_streams(instance: dg.DagsterInstance, fleet: Fleet) -> set[str]:
    """Return the tables whose last commit came from a running stream, whose next would hide a result of ours."""
    tables = {fleet.key(table): table for table in chain.from_iterable(fleet.pools.values())}
    if not tables:
        return set()
    running = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED], tags={WORKLOAD_TAG: "constant"})
    streams = set(instance.get_run_ids(running))
    entries = (record.asset_entry for record in instance.get_asset_records(list(tables)))
    return {tables[e.asset_key] for e in entries if e.last_materialization and e.last_materialization.run_id in streams}


def _has_long_failed(status: "TableStatus") -> bool:
    return any(status.checked_at - verdict.since > _TIME_FOR_A_STREAM for verdict in status.failing.values())
