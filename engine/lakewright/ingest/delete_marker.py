"""A table takes another delete marker in place, so that a misspelt or outdated name needs no migration."""

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.commit.properties_file import update_properties
from lakewright.config.project import TableConfig
from lakewright.errors import ContractError
from lakewright.format.properties import DELETE_MARKER
from lakewright.interop.sharing import open_committer
from lakewright.schema.names import by_folded_name, fold
from lakewright.snapshot.snapshot import load_properties
from lakewright.table import Table


def can_change_marker(table: Table, config: TableConfig) -> bool:
    """Tell whether the project file names another marker, which is a boolean column or none yet."""
    old, new = table.contract.delete_marker, config.contract.delete_marker
    if not (old and new) or old == new or not load_properties(table.context.storage).is_ours:
        return False
    stored = by_folded_name({field.name: field for field in table.schema}).get(fold(new), pa.field(new, pa.bool_()))
    return bool((stored.name, stored.type) == (new, pa.bool_()))


def change_marker(table: Table, config: TableConfig) -> None:
    """Delete the rows that the new marker marks, and then record it. A run that is interrupted can be repeated."""
    contract, marker = table.contract, config.contract.delete_marker
    assert marker
    assert contract.delete_marker
    if marker not in table.schema.names:
        table.upsert(table.schema.append(pa.field(marker, pa.bool_())).empty_table())
    elif _has_rows(table, pc.field(marker)):
        # Only a marker that never had a value is surely a slip.
        if _has_rows(table, pc.field(contract.delete_marker).is_valid()):
            raise ContractError(
                f"With `delete_marker: {marker}`, rows of the table at {config.location} would be deleted. Restore "
                f"{contract.delete_marker!r}, or build a new table with `lakewright migrate {config.name}`."
            )
        columns = dict.fromkeys((*contract.key, *contract.ordering, *contract.partition_columns))
        with table.scan(columns=list(columns), where=pc.field(marker)).to_reader() as marked:
            table.delete(marked)
    with open_committer(table.context).locked():
        update_properties(table.context.storage, {DELETE_MARKER: marker})


def _has_rows(table: Table, where: pc.Expression) -> bool:
    with table.scan(columns=table.contract.key, where=where).to_reader() as batches:
        return any(batch.num_rows for batch in batches)
