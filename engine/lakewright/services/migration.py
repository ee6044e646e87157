"""A migration fills a new table, under a new contract, from one moment of an old one that it never touches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.truncate import source_checkpoints
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.commit.creation import unfinished_copy
from lakewright.commit.properties_file import update_properties
from lakewright.config.merge_rules import default_merge_rule, merge_rule_spec
from lakewright.config.table import TableContract, TablePolicy, validated
from lakewright.errors import ConfigError, ContractError, DataError
from lakewright.execution.batches import flat, replacing
from lakewright.execution.hashing import hash_text
from lakewright.execution.shards import gather, spread
from lakewright.execution.spill import SpillStore, load_all
from lakewright.format.interop_state import STREAMER
from lakewright.format.properties import PROJECT_POLICY
from lakewright.index.tombstones import Tombstones
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.interop.external_deletes import with_external_deletes
from lakewright.merge.custom import MergeRule
from lakewright.merge.precedence import precedence_under
from lakewright.merge.registry import record_merger
from lakewright.read.request import ReadRequest
from lakewright.read.scan import Scan
from lakewright.schema.cast import convert
from lakewright.schema.keys import format_keys, from_text, identities, is_composite, key_parts
from lakewright.schema.meta import BINLOG_COLUMNS, BINLOG_SEQUENCE, DELETED, PARTITION_PATH, RECORD_KEY, nullable
from lakewright.schema.partitions import path_column
from lakewright.side_files.registry import SIDE_FILE_KINDS
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.writer import Writer

_TOMBSTONES_AT_ONCE = 1_000_000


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


def migrated_settings(old: TableContract, rule: MergeRule | None, given: Mapping[str, object]) -> dict[str, object]:
    """Apply the given settings to the old ones, and drop those that only followed from one which now changes."""
    kept = {**old.model_dump(), "merge": rule or old.merge}
    if old.merge == default_merge_rule(old.ordering):
        kept["merge"] = None
    if not merge_rule_spec(str(given.get("merge", old.merge))).takes_strategies:
        kept["strategies"] = None
    if given.get("buckets"):
        kept["key_scope"] = None
    return {**kept, **given}


def migrated_schema(stored: pa.Schema, new: TableContract, columns: Mapping[str, pa.DataType]) -> pa.Schema:
    if unknown := set(columns) - set(stored.names):
        raise ConfigError(f"The table has no column {min(unknown)!r} to give a type to. Leave it out.")
    schema = pa.schema(field.with_type(columns.get(field.name, field.type)) for field in stored)
    for name in set(new.compared) & set(columns):
        if schema.field(name).type == pa.string() != stored.field(name).type:
            raise ConfigError(f"The ordering column {name!r} cannot become text, where 9 beats 10. Keep its type.")
    if new.delete_marker and new.delete_marker not in stored.names:
        return schema.append(pa.field(new.delete_marker, pa.bool_()))
    return schema


class Migration:
    """`writer` writes to the new table's folder."""

    def __init__(self, old: Snapshot, new: TableContract, schema: pa.Schema, writer: Writer) -> None:
        self.old, self.new, self.schema, self.writer = old, new, schema, writer
        self._context, self._tombstones = writer.committer.context, Tombstones(old)

    def run(self, forget_deletes: bool, dry_run: bool) -> MigrationReport:
        budget = self._context.policy.memory_budget
        with SpillStore(budget // 4) as spill:
            self._tombstones = with_external_deletes(self._tombstones, self._context.executor, spill, budget)
            return self._run(forget_deletes, dry_run)

    def _run(self, forget_deletes: bool, dry_run: bool) -> MigrationReport:
        old, committer = self.old, self.writer.committer
        source, destination = old.storage.location, committer.storage.location
        if f"{destination}/".startswith(f"{source}/"):
            raise ConfigError(f"{destination} is, or is inside, the table's own folder. Choose another.")
        if old.properties.merging.by_binlog and self.new.compared == (BINLOG_SEQUENCE,):
            raise ConfigError(
                f"The new table would compare {BINLOG_SEQUENCE} as text, where position 95 beats 410. Order it by "
                f"{' and '.join(BINLOG_COLUMNS)}, in version 9."
            )
        carries = self._carries_tombstones(forget_deletes)
        theirs = streamer_checkpoint(old.timeline)
        checkpoints = {**old.timeline.extra_metadata.checkpoints, **({STREAMER: theirs} if theirs else {})}
        moves = [CheckpointMove(name, None, end) for name, end in checkpoints.items()]
        tombstones, before = self._tombstones.count, _fingerprint(self._rows(old))
        changes, sources = tuple(old.contract.differences(self.new)), tuple(source_checkpoints(checkpoints))
        carried = tombstones if carries else 0
        report = MigrationReport(source, destination, changes, sources, carried, tombstones - carried, before[0])
        if dry_run:
            return report
        with unfinished_copy(committer, self.schema, self.new, validated(TablePolicy, **old.properties.initial_policy)):
            with committer.locked():
                update_properties(committer.storage, {PROJECT_POLICY: old.properties.values.get(PROJECT_POLICY)})
            self._fill(moves, self._highest_tombstones(tombstones) if carries else ())
            after = _fingerprint(self._rows(committer.snapshot()))
        return replace(report, rows_after=after[0], identical=after == before)

    def _fill(self, moves: list[CheckpointMove], tombstones: Iterable[pa.Table]) -> None:
        """Copy the side files, then commit the rows, checkpoints and tombstones together."""
        old_storage, rows = self.old.storage, self._rows(self.old)
        for path in (path for kind in SIDE_FILE_KINDS if kind.copied_by_migration for path in kind.paths(old_storage)):
            self._context.storage.put_if_absent(path, old_storage.get(path))
        with self.writer.stage("bulk_insert", rows.schema) as staged:
            staged.append(pa.Table.from_batches([batch]) for batch in rows)
            spilled = list(map(staged.spill.put, tombstones))
            self.writer.commit(replace(staged.request(), moves=moves, inherited_tombstones=spilled))

    def _carries_tombstones(self, forget_deletes: bool) -> bool:
        """Tell whether the tombstones suit the new contract. If not, dropping them takes `forget_deletes`."""
        old, problem = self.old, next(_changes_that_void_tombstones(self.old, self.new, self.schema), None)
        if not record_merger(old.contract).deletes_keep_rows_out:
            return False  # They keep no row out, and must not begin to.
        if problem is None:
            try:
                for _ in self._converted_tombstones():
                    pass
                return True
            except DataError as error:
                problem = f"type ({str(error).rstrip('.')})"
        if (count := self._tombstones.count) and not forget_deletes:
            raise ContractError(
                f"{old.storage.location} remembers {count:,} deleted keys, but cannot carry them over a change of "
                f"{problem}. Without them, a late row can revive a deleted key. If no such row can still arrive, "
                "migrate with forget_deletes (--forget-deletes)."
            )
        return False

    def _converted_tombstones(self) -> Iterator[pa.Table]:
        for rows in _rekeyed_tombstones(self._tombstones, self.new):
            yield replacing(rows, {n: convert(flat(rows[n]), self.schema.field(n).type, n) for n in self.new.compared})

    def _highest_tombstones(self, count: int) -> Iterator[pa.Table]:
        """Yield one for each key. Where it was deleted in several partitions, the last need not be the highest."""
        shard_count, precedence = count // _TOMBSTONES_AT_ONCE + 1, precedence_under(self.new)
        with SpillStore(self._context.policy.memory_budget // 4) as spill:
            tables = (rows for rows in self._converted_tombstones() if rows.num_rows)
            shards = gather(spread(rows, hash_text(rows[RECORD_KEY]), shard_count, spill) for rows in tables)
            for rows in map(load_all, shards.values()):
                keys = pc.dictionary_encode(flat(identities(rows, self.new)))
                versions = rows.append_column(DELETED, pa.repeat(False, rows.num_rows))  # so that a null is lowest
                yield rows.take(precedence.winners(versions, keys.indices.to_numpy(), len(keys.dictionary)))

    def _rows(self, snapshot: Snapshot) -> pa.RecordBatchReader:
        """Read a table's rows in the new table's types."""
        request, schema = ReadRequest.of(snapshot, self._context), nullable(self.schema)
        stored = Scan(request.schema, request.rows()).to_reader()
        batches = (pa.record_batch([_convert(batch, field) for field in schema], schema=schema) for batch in stored)
        return pa.RecordBatchReader.from_batches(schema, batches)


def _changes_that_void_tombstones(old: Snapshot, new: TableContract, schema: pa.Schema) -> Iterator[str]:
    """Name each change after which the tombstones no longer say enough about their rows."""
    was, by_partition = old.contract, new.key_scope == "partition"
    yield from (f"the key column {name!r}" for name in sorted(set(was.key) ^ set(new.key)))
    yield from (f"the ordering column {name!r}" for name in new.compared if name not in was.compared)
    for name in (*new.key, *(new.partition_columns if by_partition else ())):
        before, after = old.schema.field(name).type, schema.field(name).type
        if before != after and not (pa.types.is_integer(before) and pa.types.is_integer(after)):
            yield f"the type of {name!r}"
    spelling, partitioning = was.conventions, old.properties.partitioning
    # An adopted table's folders must give their values back, to be spelt as ours.
    has_plain_folders = not old.properties.adopted or (
        not (spelling.time_folders or spelling.slashed_dates or spelling.folder_times != new.conventions.folder_times)
        and (partitioning.hive_style or partitioning.escaped or len(partitioning.columns) < 2)
    )
    if by_partition and (new.partition_by != was.partition_by or not has_plain_folders):
        yield "the partition"
    if spelling.key_times != new.conventions.key_times:
        yield "the spelling of times in keys"
    if by_partition and new.partition_by and was.key_scope == "table":
        yield "the key scope"  # A tombstone that held for the whole table would hold for a single partition.
    if not record_merger(new).deletes_keep_rows_out:
        yield "the merge rule"


def _rekeyed_tombstones(tombstones: Tombstones, new: TableContract) -> Iterator[pa.Table]:
    old, was = tombstones.snapshot, tombstones.snapshot.contract
    for _, rows in tombstones.read():
        if (was.key, is_composite(was)) != (new.key, is_composite(new)):
            texts = key_parts(rows[RECORD_KEY], was.key) if is_composite(was) else {was.key[0]: rows[RECORD_KEY]}
            parts = pa.table({name: from_text(text, old.schema.field(name).type) for name, text in texts.items()})
            rows = replacing(rows, {RECORD_KEY: format_keys(parts, new.key, is_composite(new))})
        if old.properties.adopted and new.key_scope == "partition":
            paths = pc.dictionary_encode(flat(rows[PARTITION_PATH]))
            values = list(map(old.properties.partitioning.values, paths.dictionary.to_pylist()))
            texts = {name: pa.array([each.get(name) for each in values], pa.string()) for name in was.partition_by}
            if texts:
                respelt = path_column(pa.table(texts), was.partition_by, new.conventions)
                rows = replacing(rows, {PARTITION_PATH: respelt.take(paths.indices)})
        yield rows


def _fingerprint(rows: pa.RecordBatchReader) -> tuple[int, int]:
    """Count the rows, and sum a hash of each, so that the same rows in any order give the same result."""
    import polars as pl  # Arrow hashes no rows. Slow to import.

    count = total = 0
    for batch in rows:
        count += batch.num_rows
        total += int(pl.DataFrame(batch).hash_rows().to_numpy().sum(dtype=np.uint64))
    return count, total % 2**64


def _convert(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    is_stored = field.name in batch.schema.names
    return convert(batch[field.name], field.type, field.name) if is_stored else pa.nulls(len(batch), field.type)
