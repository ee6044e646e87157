"""This sensor offers the chunks of each initial load as partitions to backfill."""

import time
from collections.abc import Collection, Iterator
from datetime import timedelta

import dagster as dg

from dagster_lakewright.assets import chunk_set_name
from dagster_lakewright.failures import safe_message
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import BUDGET, enabled_sensor


def build_chunk_sensor(fleet: Fleet, tables: Collection[str], budget: timedelta = BUDGET) -> dg.SensorDefinition:
    description = "Offers each chunk of an initial load as a partition to backfill."

    @enabled_sensor(description=description, minimum_interval_seconds=30 if len(tables) <= 50 else 120)
    def load_chunks(context: dg.SensorEvaluationContext, lakewright: LakewrightResource) -> dg.SkipReason:
        with lakewright.open_project() as project:
            for table in _tables_within_budget(context, tables, budget):
                try:
                    chunks = project.load_chunks(table)
                except Exception as error:
                    context.log.warning(f"The chunks of table {table!r} cannot be listed. {safe_message(error)}")
                else:
                    register_chunks(context.instance, chunk_set_name(fleet, table), chunks)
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


def _tables_within_budget(
    context: dg.SensorEvaluationContext, tables: Collection[str], budget: timedelta
) -> Iterator[str]:
    """Yield tables until the time is up, starting after the one that the last tick ended with."""
    last, deadline = context.cursor or "", time.monotonic() + budget.total_seconds()
    for table in sorted(tables, key=lambda name: (name <= last, name)):
        yield table
        context.update_cursor(table)
        if time.monotonic() >= deadline:
            return
