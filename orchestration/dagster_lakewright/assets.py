"""Tables, their sources and their initial loads as assets.

All tables share one op, and all loads another: an op for each would take 1,000 tables many seconds to load, in every
run. They are put together by hand because Dagster's decorators name inputs and outputs after the assets, and refuse a
table called `class`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import dagster as dg

from dagster_lakewright import ingestion
from dagster_lakewright.fleet import OPTIONAL_OUT, Fleet, LakewrightTranslator
from dagster_lakewright.instance import BACKFILL_TAG
from dagster_lakewright.reporting import alerting, errors_as_failures, materialization
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.values import identifier
from lakewright.errors import DataError, InputError

# Enough to spread the seconds that a run takes to start, and few enough that a failed run has little to repeat.
CHUNKS_PER_RUN = 32


def chunk_set_name(fleet: Fleet, table: str) -> str:
    return f"{'__'.join(map(identifier, fleet.key(table).path))}_load_chunks"


def build_assets(fleet: Fleet, translator: LakewrightTranslator) -> Iterator[dg.AssetsDefinition]:
    sources: dict[dg.AssetKey, dg.AssetSpec] = {}
    tables = []
    for name, table in fleet.config.tables.items():
        spec = fleet.specs[name]
        own = {each.key: each for each in (translator.get_source_spec(s, spec) for s in table.sources.values())}
        sources |= own
        upstream = [*own, *([fleet.load_key(name)] if table.initial_load else [])]
        tables.append(spec.merge_attributes(deps=upstream))
    yield _tables(fleet, tables, sources.keys())
    if fleet.loaded:
        yield _loads(fleet)
    if sources:
        yield dg.AssetsDefinition(specs=list(sources.values()))


def _tables(fleet: Fleet, specs: Sequence[dg.AssetSpec], sources: Iterable[dg.AssetKey]) -> dg.AssetsDefinition:
    # An input only makes a step wait for another, and a source has no step.
    keys = {*sources, *(spec.key for spec in specs)}
    outside = dict.fromkeys(dep.asset_key for spec in specs for dep in spec.deps if dep.asset_key not in keys)
    upstream = _named("upstream", outside)
    outputs = _named("table", (spec.key for spec in specs))
    ins, out = dict.fromkeys(upstream, dg.In(dg.Nothing)), dict.fromkeys(outputs, OPTIONAL_OUT)

    @dg.op(name=fleet.op_name("materialize"), ins=ins, out=out)
    def materialize(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> Iterator[Any]:
        selected = context.selected_asset_keys
        tables = [name for name, spec in fleet.specs.items() if spec.key in selected]
        unused = {key: name for name, key in outputs.items()}
        with errors_as_failures():
            project = lakewright.project_of_run(context.run_id)
            # Without a materialization, Dagster would skip what is downstream of a table, and fail a backfill of it.
            for event in ingestion.drain(context, fleet, project, tables, show_idle=True, patience=None):
                # An output can be given only once, so a table's later commits are plain events.
                output = unused.pop(event.asset_key, None)
                yield dg.Output(None, output, metadata=event.metadata) if output else event

    return dg.AssetsDefinition(
        node_def=materialize, specs=specs, keys_by_input_name=upstream, keys_by_output_name=outputs, can_subset=True
    )


def _loads(fleet: Fleet) -> dg.AssetsDefinition:
    specs = {
        table: dg.AssetSpec(
            fleet.load_key(table),
            description="The initial load, a partition for each chunk. A chunk is loaded only once.",
            group_name=fleet.specs[table].group_name,
            owners=fleet.specs[table].owners,
            partitions_def=dg.DynamicPartitionsDefinition(name=chunk_set_name(fleet, table)),
        )
        for table in fleet.loaded
    }
    outputs = _named("load", (spec.key for spec in specs.values()))

    @dg.op(name=fleet.op_name("load"), out=dict.fromkeys(outputs, OPTIONAL_OUT))
    def load(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> Iterator[dg.MaterializeResult[None]]:
        # A run has one set of partitions, so it loads one table.
        (table,) = (table for table, spec in specs.items() if spec.key in context.selected_asset_keys)
        backfill_id = context.run.tags.get(BACKFILL_TAG)
        backfill = context.instance.get_backfill(backfill_id) if backfill_id else None
        # A backfill of the table too ("Materialize all") would take these commits for its turn, and never ingest.
        apart = backfill is not None and fleet.key(table) in (backfill.asset_selection or ())
        report = context.instance.report_runless_asset_event if apart else context.log_event
        instants: list[str] = []

        def take(chunks: Sequence[str]) -> None:
            for batch in project.load(table, chunks, context.log.info):
                report(materialization(fleet.key(table), batch, project))
                instants.append(batch.instant.requested)

        project = lakewright.project_of_run(context.run_id)
        with alerting(context, project, table):
            try:
                take(context.partition_keys)
            except InputError:
                if len(context.partition_keys) == 1:
                    raise
                _one_by_one(context, specs[table].key, take)
        metadata = {"instants": ", ".join(instants) or "none: loaded before"}
        yield dg.MaterializeResult(asset_key=specs[table].key, metadata=metadata)

    policy = dg.BackfillPolicy.multi_run(CHUNKS_PER_RUN)
    return dg.AssetsDefinition(
        node_def=load, specs=list(specs.values()), keys_by_output_name=outputs, can_subset=True, backfill_policy=policy
    )


def _one_by_one(context: dg.OpExecutionContext, key: dg.AssetKey, take: Callable[[Sequence[str]], None]) -> None:
    """Load the good chunks of a run that has a bad one, so that only the bad ones show as failed, and are rerun."""
    errors = []
    for chunk in context.partition_keys:
        try:
            take([chunk])
        except InputError as error:
            errors.append(str(error))
        else:
            context.log_event(dg.AssetMaterialization(key, partition=chunk))
    if errors:
        raise DataError(*dict.fromkeys(errors))


def _named(prefix: str, keys: Iterable[dg.AssetKey]) -> dict[str, dg.AssetKey]:
    return {f"{prefix}_{number}": key for number, key in enumerate(keys)}
