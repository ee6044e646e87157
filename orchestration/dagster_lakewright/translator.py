"""How a table appears in Dagster's asset graph."""

import dagster as dg

from lakewright.config.project import TableConfig


class LakewrightTranslator:
    """Describes tables as assets. Override `get_asset_spec` to change keys, groups, owners or tags."""

    def get_asset_spec(self, table: TableConfig) -> dg.AssetSpec:
        """Describe the table. Its check and its initial load follow the key, group and owners given here."""
        contract = table.contract
        facts = {
            "location": dg.MetadataValue.path(table.location),
            "type": contract.type,
            "key": ", ".join(contract.key),
            "ordering": ", ".join(contract.ordering),
            "partition_by": ", ".join(contract.partition_by),
            "merge": contract.merge,
            "sources": ", ".join(table.sources),
        }
        return dg.AssetSpec(
            dg.AssetKey([table.name]),
            description=f"A {contract.type.replace('_', '-')} Hudi table. Materialize it to ingest what is new.",
            group_name="lakewright",
            kinds={"hudi"},
            metadata={name: fact for name, fact in facts.items() if fact},
        )
