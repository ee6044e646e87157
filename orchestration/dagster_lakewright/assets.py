"""A table and its initial load as assets."""

from collections.abc import Callable, Iterable, Iterator

import dagster as dg

from dagster_lakewright.checks import CHECK_NAME, check_spec, inspect_timeline
from dagster_lakewright.metadata import commit_metadata
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.values import identifier
from lakewright.ingest.batches import BatchResult

# Enough to spread the seconds that a run takes to start, and few enough that a failed run has little to repeat.
CHUNKS_PER_RUN = 32
BACKFILL_TAG = "dagster/backfill"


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
                batches = _marking_chunks(context, spec.key, project.ingest(table.name, context.log.info))
                instants = _record(spec.key, batches, context.log_event)
                context.log.info(f"Committed {', '.join(instants)}" if instants else "The sources hold nothing new")
                if not instants and _is_backfilling(context, spec.key):
                    # A backfill counts an asset as failed unless it is materialized.
                    context.log_event(dg.AssetMaterialization(spec.key, description="Up to date: no commit."))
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
        # A backfill would take its own run's commits for the table's turn, and never ingest the table's sources.
        apart = _is_backfilling(context, table_spec.key)
        report = context.instance.report_runless_asset_event if apart else context.log_event
        with lakewright.open_project(context.run.run_id) as project:
            batches = project.load(table.name, context.partition_keys, context.log.info)
            instants = _record(table_spec.key, batches, report)
        return dg.MaterializeResult(metadata={"instants": ", ".join(instants) or "none: loaded before"})

    return load


def _record(
    table_key: dg.AssetKey, batches: Iterable[BatchResult], report: Callable[[dg.AssetMaterialization], None]
) -> list[str]:
    """Run the batches, and report each as it commits: a step could yield only one. Return their instants."""
    instants = []
    for batch in batches:
        report(dg.AssetMaterialization(table_key, metadata=commit_metadata(batch)))
        instants.append(batch.instant.requested)
    return instants


def _marking_chunks(
    context: dg.AssetExecutionContext, table_key: dg.AssetKey, batches: Iterable[BatchResult]
) -> Iterator[BatchResult]:
    """A table's first ingest takes what is left of its initial load. Show those chunks as loaded."""
    for batch in batches:
        if batch.source == INITIAL_LOAD:
            for chunk in batch.files:
                metadata = {"instants": batch.instant.requested}
                context.log_event(dg.AssetMaterialization(load_key(table_key), partition=chunk, metadata=metadata))
        yield batch


def _is_backfilling(context: dg.AssetExecutionContext, key: dg.AssetKey) -> bool:
    """Whether this run is part of a backfill that includes the asset, as one from "Materialize all" does."""
    backfill_id = context.run.tags.get(BACKFILL_TAG)
    backfill = context.instance.get_backfill(backfill_id) if backfill_id else None
    return backfill is not None and key in (backfill.asset_selection or ())
