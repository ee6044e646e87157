"""Migration: fills a new table, under a new contract, from one moment of an old one that it never touches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.commit.checkpoints import CheckpointMove, side_file_path
from lakewright.commit.creation import create_table, discard_if_unwritten
from lakewright.config.table import TableContract, TablePolicy, validated
from lakewright.errors import ConfigError, ContractError, DataError
from lakewright.execution.batches import replacing
from lakewright.format import layout
from lakewright.index.tombstones import Tombstones
from lakewright.read.request import Request
from lakewright.read.scan import Scan
from lakewright.schema.cast import cast_column
from lakewright.schema.keys import from_text, is_composite, key_parts, spell_keys
from lakewright.schema.meta import RECORD_KEY, nullable
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.writer import Writer


@dataclass(frozen=True, slots=True)
class MigrationReport:
    """`identical` says that both tables have the same rows. It is None for a dry run, as is `rows_after`."""

    source: str
    destination: str
    changes: tuple[str, ...]
    checkpoints: tuple[str, ...]
    tombstones_carried: int
    tombstones_dropped: int
    rows_before: int
    rows_after: int | None = None
    identical: bool | None = None


def migrated_schema(stored: pa.Schema, new: TableContract, columns: Mapping[str, pa.DataType]) -> pa.Schema:
    if unknown := set(columns) - set(stored.names):
        raise ConfigError(f"The table has no column {min(unknown)!r} to give a type to. Leave it out.")
    schema = pa.schema(field.with_type(columns.get(field.name, field.type)) for field in stored)
    if new.delete_marker and new.delete_marker not in stored.names:
        return schema.append(pa.field(new.delete_marker, pa.bool_()))
    return schema


@dataclass(frozen=True, slots=True)
class Migration:
    """`writer` writes to the new table's folder."""

    old: Snapshot
    new: TableContract
    schema: pa.Schema
    writer: Writer

    def run(self, forget_deletes: bool, dry_run: bool) -> MigrationReport:
        old, committer = self.old, self.writer.committer
        source, destination = old.storage.location, committer.storage.location
        if f"{destination}/".startswith(f"{source}/"):
            raise ConfigError(f"{destination} is, or is inside, the table's own folder. Choose another.")
        carries = _tombstones_fit(old, self.new, self.schema, forget_deletes)
        moves, tombstones = _checkpoint_moves(old), sum(Tombstones(old).files.values())
        before = _fingerprint(self._rows(old))
        report = MigrationReport(
            source,
            destination,
            tuple(old.contract.differences(self.new)),
            tuple(move.source for move in moves),
            tombstones if carries else 0,
            0 if carries else tombstones,
            before[0],
        )
        if dry_run:
            return report
        create_table(committer.storage, self.schema, self.new, validated(TablePolicy, **old.properties.policy))
        try:
            inherited = _respelt_tombstones(old, self.new) if carries else ()
            self.writer.write("bulk_insert", self._rows(old), moves, inherited)
        except BaseException:
            discard_if_unwritten(committer)
            raise
        after = _fingerprint(self._rows(committer.snapshot()))
        return replace(report, rows_after=after[0], identical=after == before)

    def _rows(self, snapshot: Snapshot) -> pa.RecordBatchReader:
        """The rows in the new table's types. Text may become any plain type; a time with no offset is in UTC."""
        request = Request.of(snapshot, self.writer.executor, self.writer.policy.memory_budget)
        schema = nullable(self.schema)
        batches = (
            pa.record_batch([_convert(batch, field) for field in schema], schema=schema)
            for batch in Scan(request.schema, request.rows()).to_reader()
        )
        return pa.RecordBatchReader.from_batches(schema, batches)


def _checkpoint_moves(old: Snapshot) -> list[CheckpointMove]:
    """Every source from nowhere to where it stood, the first with all the side files."""
    storage = old.storage
    names = (entry.name for entry in storage.list(layout.CHECKPOINTS) if not entry.is_folder)
    side_files = {name: storage.get(side_file_path(name)) for name in names}
    checkpoints = old.timeline.carried.checkpoints.items()
    return [
        CheckpointMove(source, None, end, {} if number else side_files)
        for number, (source, end) in enumerate(checkpoints)
    ]


def _tombstones_fit(old: Snapshot, new: TableContract, schema: pa.Schema, forget_deletes: bool) -> bool:
    """Whether the tombstones say enough of their rows for the new contract. If not, that takes the user's word."""
    was = old.contract
    lacking = [
        *(f"the key column {name!r}" for name in sorted(set(was.key) ^ set(new.key))),
        *(f"the ordering column {name!r}" for name in new.compared if name not in was.compared),
        *(f"the type of {n!r}" for n in (*new.key, *new.compared) if schema.field(n).type != old.schema.field(n).type),
        *(["the partition"] if new.key_scope == "partition" and new.partition_by != was.partition_by else []),
        *(["the merge rule"] if not new.compared and new.merge != "first_wins" else []),
    ]
    if lacking and (count := sum(Tombstones(old).files.values())) and not forget_deletes:
        raise ContractError(
            f"{old.storage.location} remembers {count:,} deleted keys, but cannot carry them over a change of "
            f"{lacking[0]}. Without them, a late row can revive a deleted key. If no such row can still arrive, "
            "migrate with forget_deletes (--forget-deletes)."
        )
    return not lacking


def _respelt_tombstones(old: Snapshot, new: TableContract) -> Iterator[pa.Table]:
    was = old.contract
    for _, rows in Tombstones(old).read():
        if (was.key, is_composite(was)) != (new.key, is_composite(new)):
            texts = key_parts(rows[RECORD_KEY], was.key) if is_composite(was) else {was.key[0]: rows[RECORD_KEY]}
            parts = pa.table({name: from_text(text, old.schema.field(name).type) for name, text in texts.items()})
            rows = replacing(rows, {RECORD_KEY: spell_keys(parts, new.key, is_composite(new))})
        yield rows


def _fingerprint(rows: pa.RecordBatchReader) -> tuple[int, int]:
    """The number of rows, and the sum of a hash of each: the same rows in any order give the same."""
    import polars as pl  # Arrow hashes no rows. Slow to import.

    count = total = 0
    for batch in rows:
        count += batch.num_rows
        total += int(pl.DataFrame(batch).hash_rows().to_numpy().sum(dtype=np.uint64))
    return count, total % 2**64


def _convert(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.nulls(batch.num_rows, field.type)
    values = batch[field.name]
    if values.type != pa.string() or field.type == pa.string():
        return cast_column(values, field.type, field.name)
    try:
        if pa.types.is_timestamp(field.type) and field.type.tz:
            values = pc.replace_substring_regex(values, r"^([\d-]+[ T][\d:.]+)$", r"\1Z")
        return values.cast(field.type)
    except pa.ArrowException as error:
        raise DataError(
            f"Column {field.name!r} is text that cannot all become {field.type}: {error}. Correct it."
        ) from error
