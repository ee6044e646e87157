"""This module decides which schema a table has after a write, within what Hudi's readers can follow."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from lakewright.errors import WriteConflictError
from lakewright.format.log_file import BlockType
from lakewright.schema.absent import absent_paths
from lakewright.schema.evolve import widen_schema
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.staged_input import WriteRequest


def fitted(snapshot: Snapshot, request: WriteRequest) -> tuple[Snapshot, WriteRequest]:
    """Fit a table and a write's rows to each other. The table may have other columns than when they were staged."""
    schema, chunks = schema_after_write(snapshot, request.given), request.chunks
    is_misread = request.read_for is not None and not _grows_into(request.read_for, snapshot.schema)
    if is_misread or (schema != request.schema and _has_other_types(request, schema)):
        raise WriteConflictError(
            f"During this write, {snapshot.storage.location} was restored or had its columns altered. None of this "
            "write is visible; run it again."
        )
    if schema != request.schema:
        chunks = [chunk.evolved(schema) for chunk in chunks]
    if request.given and not request.replaces:  # an overwrite's rows stand, whatever is stored
        paths = absent_paths(schema, request.given, snapshot.contract)
        if paths or any(chunk.absent for chunk in chunks):  # rows are merged across chunks, so all get the hint
            chunks = [chunk.lacking(paths) for chunk in chunks]
    return snapshot.evolved(schema), replace(request, chunks=chunks)


def _grows_into(earlier: pa.Schema, later: pa.Schema) -> bool:
    return bool(earlier == later or widen_schema(earlier, later) == widen_schema(later, ()))


def _has_other_types(request: WriteRequest, schema: pa.Schema) -> bool:
    """Tell whether a given column was staged in a type that is neither wider nor narrower than the table's."""
    given = {field.name.lower() for field in request.given}
    for field in (field for field in request.schema if field.name.lower() in given and field.name in schema.names):
        staged, stored = (pa.schema({field.name: kind}) for kind in (field.type, schema.field(field.name).type))
        if not (_grows_into(staged, stored) or _grows_into(stored, staged)):
            return True
    return False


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
