"""This module alters a table's columns as its settings say, or as its input needs."""

from contextlib import suppress

import pyarrow as pa

from lakewright.config.project import TableConfig
from lakewright.errors import DataError
from lakewright.format.instants import Instant
from lakewright.ingest.carried import listed_renames
from lakewright.ingest.source_columns import SourceColumns, never_null, returned_columns
from lakewright.ingest.typing.evolution import clashes, with_declared
from lakewright.ingest.typing.spellings import Spellings
from lakewright.interop.sharing import open_committer
from lakewright.merge.registry import record_merger
from lakewright.schema.evolve import widen_schema
from lakewright.schema.renames import Renames
from lakewright.schema.retype import can_retype
from lakewright.services.alteration import ColumnChanges, alter_columns
from lakewright.snapshot.snapshot import Snapshot
from lakewright.table import Table

_WIDEST_DECIMAL = pa.decimal128(38, 18)


def wanted_changes(config: TableConfig, snapshot: Snapshot) -> ColumnChanges:
    """Return what `renamed`, `dropped` and `columns` ask of the table."""
    listed, contract = listed_renames(config, Spellings.of(snapshot)), snapshot.contract
    renames = Renames(listed.names, listed.dropped - returned_columns(snapshot, config))
    renamed = ColumnChanges(renames).schema(snapshot.schema, contract)
    superseded, is_partial = {}, record_merger(contract).takes_partial_rows
    # Another source may have written a row with neither name, and a partial update's null says nothing.
    if len(config.sources) == 1 and not is_partial:
        superseded = SourceColumns.read(snapshot, *config.sources).superseded(snapshot, renames)
    # The other declared types are wider or narrower, or are refused when the table is opened.
    types = {name: kind for name, kind in clashes(config, renamed).items() if can_retype(renamed, contract, name, kind)}
    sure = never_null(snapshot, config, renames) if renames.names else frozenset()
    return ColumnChanges(renames, types, superseded, sure, "keep" if is_partial else "record")


def altered_schema(config: TableConfig, table: Table) -> pa.Schema:
    """Return the columns that the table has once it follows its settings."""
    snapshot = Snapshot.load(table.context.storage)
    return with_declared(config, wanted_changes(config, snapshot).schema(snapshot.schema, snapshot.contract))


def due_changes(config: TableConfig, table: Table) -> ColumnChanges | None:
    """Return the changes that the table has yet to follow. It is read only if it has such settings."""
    fates, has_declared = (
        config.fates,
        any(not name.startswith(("_lakewright_", "_hoodie_")) for name in config.columns),
    )
    if not (fates.renamed or fates.dropped or has_declared):
        return None
    changes = wanted_changes(config, snapshot := Snapshot.load(table.context.storage))
    return changes if changes.schema(snapshot.schema, snapshot.contract) != snapshot.schema else None


def follow_settings(config: TableConfig, table: Table) -> Instant | None:
    changes = due_changes(config, table)
    return alter_columns(open_committer(table.context), changes) if changes else None


def retype_for(table: Table, stored: pa.Schema, needed: pa.Schema) -> bool:
    """Rewrite the table if its input needs a type that it cannot widen to, and tell whether it does."""
    widened = widen_schema(stored, needed) if needed != stored else stored
    kinds = {each.name: each.type for each in needed if each.name in stored.names}
    if not (types := {name: kind for name, kind in kinds.items() if widened.field(name).type != kind}):
        return False
    integers = [name for name in types if pa.types.is_integer(stored.field(name).type) and types[name] == pa.float64()]
    if integers:
        with suppress(DataError):  # a float does not hold every integer
            table.alter_columns(types=types)
            return True
    table.alter_columns(types=types | dict.fromkeys(integers, _WIDEST_DECIMAL))
    return True
