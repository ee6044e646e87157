"""The translator decides how a table and its sources appear in Dagster's asset graph."""

import dagster as dg

from lakewright.config.column_types import type_name
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig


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
