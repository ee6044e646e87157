"""A table and its initial load as assets."""

from collections.abc import Iterable, Iterator

import dagster as dg

from dagster_lakewright.checks import CHECK_NAME, check_spec, inspect_timeline
from dagster_lakewright.metadata import commit_metadata
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.project import TableConfig
from lakewright.config.values import identifier
from lakewright.ingest.batches import BatchResult

# Enough to spread the seconds that a run takes to start, and few enough that a failed run has little to repeat.
CHUNKS_PER_RUN = 32


def load_key(table_key: dg.AssetKey) -> dg.AssetKey:
    return dg.AssetKey([*table_key.path, "initial_load"])


def chunk_set_name(table: str) -> str:
    return f"{identifier(table)}_load_chunks"


def build_table_asset(table: TableConfig, spec: dg.AssetSpec) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=f"ingest__{identifier(table.name)}",
        # With `specs=`, Dagster names the output after the table, and refuses one called `class` or `config`.
        outs={"table": dg.AssetOut.from_spec(spec.replace_attributes(deps=[]), dg.Nothing, is_required=False)},
        deps=[*spec.deps, *([load_key(spec.key)] if table.initial_load else [])],
        check_specs=[check_spec(spec.key)],
        can_subset=True,  # so that the check can run alone
    )
    def ingest(context: dg.AssetExecutionContext, lakewright: LakewrightResource) -> Iterator[dg.AssetCheckResult]:
        with lakewright.open_project(context.run.run_id) as project:
            if spec.key in context.selected_asset_keys:
                instants = _record(context, spec.key, project.ingest(table.name, context.log.info))
                context.log.info(f"Committed {', '.join(instants)}" if instants else "The sources hold nothing new")
            if context.selected_asset_check_keys:
                verdict = inspect_timeline(project, table.name)
                yield dg.AssetCheckResult(
                    asset_key=spec.key, check_name=CHECK_NAME, passed=verdict.passed, description=verdict.description
                )

    return ingest


def build_load_asset(table: TableConfig, table_spec: dg.AssetSpec) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        load_key(table_spec.key),
        description="The export that fills the table, a partition per file. A file is loaded only once.",
        group_name=table_spec.group_name,
        owners=table_spec.owners,
        partitions_def=dg.DynamicPartitionsDefinition(name=chunk_set_name(table.name)),
    )

    @dg.multi_asset(
        name=f"load__{identifier(table.name)}",
        specs=[spec],
        backfill_policy=dg.BackfillPolicy.multi_run(CHUNKS_PER_RUN),
    )
    def load(context: dg.AssetExecutionContext, lakewright: LakewrightResource) -> dg.MaterializeResult[None]:
        with lakewright.open_project(context.run.run_id) as project:
            batches = project.load(table.name, context.partition_keys, context.log.info)
            instants = _record(context, table_spec.key, batches)
        return dg.MaterializeResult(metadata={"instants": ", ".join(instants) or "none: loaded before"})

    return load


def _record(context: dg.AssetExecutionContext, table_key: dg.AssetKey, batches: Iterable[BatchResult]) -> list[str]:
    """Run the batches, each a materialization of the table as soon as it commits. Return their instants."""
    instants = []
    for batch in batches:
        # Logged, because a step can yield only one result for an asset.
        context.log_event(dg.AssetMaterialization(table_key, metadata=commit_metadata(batch)))
        instants.append(batch.instant.requested)
    return instants
