"""This module decides which schema a table has after a write, within what Hudi's readers can follow."""

from collections.abc import Sequence

import pyarrow as pa

from lakewright.format.log_file import BlockType
from lakewright.schema.evolve import widen_schema
from lakewright.snapshot.snapshot import Snapshot


def schema_after_write(snapshot: Snapshot, given: Sequence[pa.Field]) -> pa.Schema:
    """Return the table's schema with the given columns added or widened."""
    contract, stored, adopted = snapshot.contract, snapshot.schema, snapshot.properties.adopted
    if adopted and adopted.write_refusal:
        return stored  # only partitions are dropped, and the contract may name what is no column
    # Some columns cannot widen. Keys and paths are text, in which a number with more digits is another one.
    in_text = (*contract.key, *contract.partition_columns)
    fixed = [name for name in in_text if not pa.types.is_integer(stored.field(name).type)]
    # Hudi cannot read an Avro log block's decimal as a wider one.
    by_text = contract.type == "merge_on_read" and any(stored.field(n).type == pa.string() for n in contract.compared)
    if snapshot.dialect.data_block_type(by_text) == BlockType.AVRO:
        fixed += [field.name for field in stored if pa.types.is_decimal(field.type)]
    schema = widen_schema(stored, given, fixed)
    widens_ordering = any(schema.field(name).type != stored.field(name).type for name in contract.ordering)
    # Spark cannot compare a logged delete's ordering value with a wider one. After a compaction there is none.
    if widens_ordering and any(log.notes.deletes for each in snapshot.file_slices for log in each.logs):
        schema = widen_schema(stored, given, [*fixed, *contract.ordering])
    snapshot.dialect.check_roles(schema, contract)
    snapshot.dialect.check_new_columns(schema, stored)
    return schema
