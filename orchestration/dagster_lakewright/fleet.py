"""These classes decide how a project, its tables and their sources appear in Dagster."""

import hashlib
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal

import dagster as dg

from dagster_lakewright.instance import JOB_TAG, PROJECT_TAG, WORKLOAD_TAG
from lakewright.config.column_types import type_name
from lakewright.config.location import identity
from lakewright.config.project import INITIAL_LOAD, ProjectConfig, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.config.values import identifier
from lakewright.execution.grouping import group_by

Work = Literal["burst", "constant", "maintenance", "load"]

OPTIONAL_OUT = dg.Out(dg.Nothing, is_required=False)


class LakewrightTranslator:
    """A translator describes tables as assets. Override `get_asset_spec` to change keys, groups, owners or tags."""

    def get_asset_spec(self, table: TableConfig) -> dg.AssetSpec:
        """Describe the table. Its checks, sources and initial load follow the key, group and owners given here."""
        contract = table.contract
        # Each commit reports all the columns. Until the first, these are the ones that are known.
        declared = [dg.TableColumn(name, type_name(kind)) for name, kind in table.columns.items()]
        facts = {
            "location": dg.MetadataValue.path(table.location),
            "type": contract.type,
            "key": ", ".join(contract.key),
            "ordering": ", ".join(contract.ordering),
            "partition_by": ", ".join(contract.partition_by),
            "merge": contract.merge,
            "workload": f"constant, in pool {table.pool}" if table.workload == "constant" else table.workload,
            "dagster/column_schema": dg.TableSchema(declared) if declared else None,
        }
        return dg.AssetSpec(
            dg.AssetKey([table.name]),
            description=f"A {contract.type.replace('_', '-')} Hudi table. Materialize it to ingest what is new.",
            group_name="lakewright",
            kinds={"hudi"},
            metadata={name: fact for name, fact in facts.items() if fact},
        )

    def get_source_spec(self, source: SourceConfig, table: dg.AssetSpec) -> dg.AssetSpec:
        """Describe a source of that table. Sources that are given the same key become one asset."""
        return dg.AssetSpec(
            dg.AssetKey([*table.key.path, source.name]),
            group_name=table.group_name,
            owners=table.owners,
            kinds={"kafka" if source.kafka else "file"},
            metadata={"topic": source.kafka.topic} if source.kafka else {"files": ", ".join(source.files)},
        )


class Fleet:
    """A fleet is a project under its Dagster names. Every asset, job and sensor is built from it."""

    def __init__(self, config: ProjectConfig, translator: LakewrightTranslator) -> None:
        self.config, tables = config, config.tables
        self.specs = {name: translator.get_asset_spec(table) for name, table in tables.items()}
        self.loaded = [name for name, table in tables.items() if table.initial_load]
        streams = (name for name, table in tables.items() if table.workload == "constant" and table.sources)
        self.pools = dict(group_by(streams, lambda name: tables[name].pool))
        # The id tells this project's runs from those of another on the same instance.
        self.id = hashlib.sha256(identity(config.root).encode(errors="surrogateescape")).hexdigest()[:8]

    def key(self, table: str) -> dg.AssetKey:
        return self.specs[table].key

    def load_key(self, table: str) -> dg.AssetKey:
        return dg.AssetKey([*self.key(table).path, INITIAL_LOAD])

    @cached_property
    def asset_keys(self) -> set[dg.AssetKey]:
        return {key for table in self.specs for key in (self.key(table), self.load_key(table))}

    def op_name(self, purpose: str) -> str:
        """Ops share one namespace with the user's, and with the jobs."""
        return f"lakewright__{identifier(purpose)}"

    def one_at_a_time(self, job: str) -> dict[str, str]:
        """Return the tag under which a job's runs queue behind one another."""
        return {JOB_TAG: f"{job}@{self.id}"}

    def job(
        self, name: str, steps: Callable[[], object], summary: str, work: Work, tags: Mapping[str, str]
    ) -> dg.JobDefinition:
        ours = {PROJECT_TAG: self.id, WORKLOAD_TAG: work, **tags}
        # A deployment sizes the pod of each kind of work, in the JSON that Dagster's Kubernetes launcher reads.
        if pod := os.environ.get(f"LAKEWRIGHT_POD_{work.upper()}"):
            ours["dagster-k8s/config"] = pod

        def graph() -> None:
            steps()

        # A process per step costs seconds for each table, cannot hold a pause, and lives on when its run is killed.
        return dg.job(name=name, description=summary, tags=ours, executor_def=dg.in_process_executor)(graph)
