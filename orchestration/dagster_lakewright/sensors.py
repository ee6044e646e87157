"""The sensors: one per concern, each sweeping the tables within a time budget."""

import time
from collections.abc import Collection, Iterator, Mapping

import dagster as dg

from dagster_lakewright.assets import chunk_set_name
from dagster_lakewright.checks import CHECK_NAME, Verdict, inspect_timeline
from dagster_lakewright.resource import LakewrightResource
from lakewright.errors import LakewrightError

STUCK_SENSOR = "stuck_instants"
CHUNK_SENSOR = "load_chunks"

_INTERVAL_SECONDS = 30
_BUDGET_SECONDS = 20.0  # Dagster gives up on a tick at 60 seconds, and loses its cursor


def build_stuck_sensor(
    table_keys: Mapping[str, dg.AssetKey], budget_seconds: float = _BUDGET_SECONDS
) -> dg.SensorDefinition:
    @dg.sensor(
        name=STUCK_SENSOR,
        description=f"Turns a table's {CHECK_NAME} check red while an instant is stuck, and green again after.",
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def stuck_instants(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SensorResult:
        changes = []
        with lakewright.open_project() as project:
            for table in _sweep(context, table_keys, budget_seconds):
                verdict = inspect_timeline(project, table)
                if verdict != _verdict_on_show(context.instance, table_keys[table]):
                    changes.append(_evaluation(table_keys[table], verdict))
        return dg.SensorResult(asset_events=changes, skip_reason=None if changes else "No check has changed.")

    return stuck_instants


def build_chunk_sensor(tables: Collection[str], budget_seconds: float = _BUDGET_SECONDS) -> dg.SensorDefinition:
    @dg.sensor(
        name=CHUNK_SENSOR,
        description="Offers each file of an initial load as a partition to backfill.",
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def load_chunks(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SkipReason:
        with lakewright.open_project() as project:
            for table in _sweep(context, tables, budget_seconds):
                try:
                    register_chunks(context.instance, table, project.load_chunks(table))
                except (LakewrightError, OSError) as error:
                    context.log.warning(f"The files of table {table!r} cannot be listed. {error}")
        return dg.SkipReason("This sensor keeps partitions up to date, and starts no run.")

    return load_chunks


def register_chunks(instance: dg.DagsterInstance, table: str, chunks: list[str]) -> list[str]:
    """Make the table's partitions equal its chunks. Return them in Dagster's order, which ranges follow."""
    name = chunk_set_name(table)
    known = set(instance.get_dynamic_partitions(name))
    # A file that is gone would fail every backfill that covers it. Its history stays, should it come back.
    for gone in known.difference(chunks):
        instance.delete_dynamic_partition(name, gone)
    if new := [chunk for chunk in chunks if chunk not in known]:
        instance.add_dynamic_partitions(name, new)
    return list(instance.get_dynamic_partitions(name))


def _sweep(context: dg.SensorEvaluationContext, tables: Collection[str], budget_seconds: float) -> Iterator[str]:
    """Yield tables until the time is up, starting after the one that the last tick ended with."""
    last, deadline = context.cursor or "", time.monotonic() + budget_seconds
    for table in sorted(tables, key=lambda name: (name <= last, name)):
        yield table
        context.update_cursor(table)
        if time.monotonic() >= deadline:
            return


def _verdict_on_show(instance: dg.DagsterInstance, table_key: dg.AssetKey) -> Verdict | None:
    """Ask the instance, not a cursor: runs set the check too, and the UI hides one older than the last commit."""
    record = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(table_key, CHECK_NAME))
    if not (record and record.event and isinstance(record.evaluation, dg.AssetCheckEvaluation)):
        return None
    commit = instance.get_latest_materialization_event(table_key)
    if commit and commit.timestamp > record.event.timestamp:
        return None
    return Verdict(record.evaluation.passed, record.evaluation.description or "")


def _evaluation(table_key: dg.AssetKey, verdict: Verdict) -> dg.AssetCheckEvaluation:
    return dg.AssetCheckEvaluation(
        asset_key=table_key, check_name=CHECK_NAME, passed=verdict.passed, description=verdict.description
    )
