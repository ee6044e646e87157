"""An alteration renames, drops or retypes columns, by replacing every file group in one commit.

Hudi's readers match a file's columns by name, so only new files make all of them see the same rows. The rows keep
their commit times, and the old files stay until cleaning, for time travel and restore.
"""

import sys
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Literal
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import stored_origins
from lakewright.cdc.unchanged import UNAVAILABLE, refresh_unavailable
from lakewright.commit.builder import Check, CommitBuilder
from lakewright.commit.checkpoints import DOUBTFUL_NULLS, LAST_RENAME
from lakewright.commit.committer import Committer
from lakewright.commit.conflicts import WriteSet, conflict
from lakewright.commit.transaction import Transaction
from lakewright.config.column_types import type_name
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, ContractError, DataError
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import bucket_of
from lakewright.format.instants import CommitSummary, Instant
from lakewright.interop.writers import OtherWriters
from lakewright.read.projection import Projection
from lakewright.schema.cast import offsets_of
from lakewright.schema.evolve import widen_schema
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.schema.renames import Column, Renames, folded_paths
from lakewright.schema.retype import keeps_values, retyped, why_not_retype
from lakewright.schema.types import storable_schema, storable_type
from lakewright.services.clustering import why_impossible
from lakewright.services.joined_columns import doubtful_nulls
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline
from lakewright.write.base_file import NewRows
from lakewright.write.buckets import new_group_of
from lakewright.write.file_tasks import FileTask, write_files
from lakewright.write.partition import keep_buckets
from lakewright.write.slices import SliceWriter

# A load's or a replay's rows count from here, and are older than their commit.
_BACKFILLED = r"_[12]\d{12}$"


@dataclass(frozen=True)
class ColumnChanges:
    """`types` go by the columns' new names.

    `superseded` has for a renamed column the commit, and the row of its input, from which the new name stood for it.
    A later row has a value under the old name only because that was absent, so even a null under the new one beats it.
    `never_null` has the new names under which no null is known to have been sent. `in_doubt` says what becomes of
    other nulls: they stop the change, or give way to the old value, which may be recorded for a check to report.
    """

    renames: Renames
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    superseded: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    never_null: Set[str] = frozenset()
    in_doubt: Literal["stop", "keep", "record"] = "stop"

    def schema(self, stored: pa.Schema, contract: TableContract) -> pa.Schema:
        """Return the table's columns after the changes, or raise if they cannot be made."""
        schema = self.renames.schema(stored, _joined)
        _require_roles(stored, schema, contract, self.renames)
        names = {fold(name): name for name in schema.names}
        for given, kind in self.types.items():
            if (name := names.get(fold(given))) is None:
                raise ConfigError(f"The table has no column {given!r} to give a type to. Leave it out.")
            if cause := why_not_retype(schema, contract, name, wanted := storable_type(kind, name)):
                raise ContractError(
                    f"Column {name!r} is {type_name(schema.field(name).type)}, and cannot become {type_name(wanted)} "
                    f"in place: {cause}. Keep its type, or build a new table with `lakewright migrate`."
                )
            schema = schema.set(schema.get_field_index(name), schema.field(name).with_type(wanted))
        return schema


def alter_columns(committer: Committer, changes: ColumnChanges) -> Instant | None:
    """Return None if the table is as asked already. Writers wait for the lock, and then start from the new columns."""
    with committer.locked():
        old = committer.snapshot()
        if (schema := changes.schema(old.schema, old.contract)) == old.schema:
            return None
        _require_alterable(old, schema)
        if lost := set(committer.context.policy.sort_by) & set(old.schema.names) - set(schema.names):
            raise ConfigError(f"`sort_by` names {min(lost)!r}, which the table would no longer have. Change it first.")
        doubts = _doubts(old, committer, changes)
        new, slices = old.evolved(schema), old.file_slices
        avro_schema, groups = new.avro_schema, [each.group for each in slices]
        rewrite = _Rewrite(Projection.of(old, ()).stored, changes.renames, changes.superseded)
        with Transaction.request(committer, old, "replacecommit") as transaction:
            tasks = [FileTask(partial(rewrite, each, _new_id(committer, old, each)), [each]) for each in slices]
            stats = write_files(transaction, new, tasks)
            if old.contract.concurrency == "non_blocking":
                stats += write_files(transaction, new, keep_buckets(groups, stats, committer.clock))
            write_set = WriteSet(transaction.instant.requested, old, set(groups), lambda _: True, blocking=True)

            def check_unchanged(now: Timeline) -> None:
                """Another engine may not have waited, and the lock may have expired."""
                for theirs in write_set.concurrent_writes(now):
                    raise conflict(now, theirs, "wrote to it")

            checks: list[Check] = [check_unchanged, partial(write_set.revoke_services, committer)]
            summary = CommitSummary("insert_overwrite_table")
            builder = CommitBuilder(transaction, summary, stats, avro_schema, groups, checks)
            if folded_paths(old.schema) & changes.renames.names.keys():
                mark = {LAST_RENAME: transaction.instant.requested, **doubts}
                builder.contributions.append(lambda extra, _: replace(extra, checkpoints={**extra.checkpoints, **mark}))
            return builder.commit()


def _doubts(old: Snapshot, committer: Committer, changes: ColumnChanges) -> dict[str, str]:
    """Return the checkpoint that records the doubtful nulls, or raise if there are some that stop the change."""
    found = doubtful_nulls(old, committer.context, changes.renames, changes.superseded, changes.never_null)
    if changes.in_doubt == "keep" or not (doubts := " ".join(found)):
        return {}
    if changes.in_doubt == "stop":
        raise DataError(
            f"The columns of {old.storage.location} were not altered. {doubts} Where that null was written on purpose, "
            "upsert a null under the old name too. To keep the old values in the other rows, give `keep_old=True`."
        )
    earlier = old.timeline.extra_metadata.checkpoints.get(DOUBTFUL_NULLS, "")
    return {DOUBTFUL_NULLS: f"{earlier} {doubts}".strip()}


def _require_roles(stored: pa.Schema, schema: pa.Schema, contract: TableContract, renames: Renames) -> None:
    roles: dict[str | None, str] = {
        **dict.fromkeys(contract.strategies, "has a strategy"),
        **dict.fromkeys([HUDI_DELETE_MARKER, contract.delete_marker], "marks deletes"),
        **dict.fromkeys(
            contract.conventions.delete_when[:1] if contract.conventions.delete_when else (), "marks deletes"
        ),
        **dict.fromkeys(contract.partition_columns, "names the partitions"),
        **dict.fromkeys(contract.ordering, "orders the rows"),
        **dict.fromkeys(contract.key, "is in the key"),
    }
    for name in (name for name in stored.names if name in roles):
        if name not in schema.names or fold(name) in renames.names:
            new = renames.names.get(fold(name))
            remedy = f"To store a source's {new!r} in it, say `renamed: {{{new}: {name}}}` instead."
            raise ContractError(
                f"Column {name!r} {roles[name]}, so the table keeps it under that name. "
                + (remedy if new else "Take it off `dropped`.")
            )
        joined = [old for old in stored.names if old != name and renames.new_path(fold(old)) == fold(name)]
        if joined and name != contract.delete_marker:
            raise ContractError(
                f"Column {name!r} {roles[name]}, so the values of {joined[0]!r} cannot join it. Drop {joined[0]!r} "
                "first, and rename it after that."
            )


def _require_alterable(old: Snapshot, schema: pa.Schema) -> None:
    old.properties.require_rows_writable()
    storable_schema(schema)
    old.dialect.check_roles(schema, old.contract)
    old.dialect.check_new_columns(schema, old.schema)
    cause = None if old.contract.buckets else why_impossible(old)
    if cause or OtherWriters(old.timeline).flink_upserts:
        raise ContractError(
            f"The columns of {old.storage.location} cannot be altered in place. {cause or 'Flink upserts it.'} "
            "Build a new table with `lakewright migrate`, and alter that."
        )


def _new_id(committer: Committer, snapshot: Snapshot, file_slice: FileSlice) -> UUID:
    bucket = bucket_of(file_slice.file_id) if snapshot.contract.buckets else None
    return committer.clock.new_id() if bucket is None else new_group_of(bucket, committer.clock.new_id())


@dataclass(frozen=True)
class _Rewrite:
    """This task writes one file slice as a new group. `stored` are the columns that its files were written in."""

    stored: pa.Schema
    renames: Renames
    superseded: Mapping[str, tuple[str, int]]

    def __call__(self, file_slice: FileSlice, unique: UUID, writer: SliceWriter) -> list[WriteStat]:
        new = writer.reader.projection
        names = [name for name in self.stored.names if name in new.names or not name.startswith("_hoodie_")]
        reader = replace(writer.reader, projection=replace(new, stored=self.stored).only(names))
        batches = (batch for rows in reader.rows(file_slice) for batch in rows.select(names).to_batches())
        tables = (self._altered(batch, [new.stored.field(name) for name in new.names]) for batch in batches)
        stats = writer.create_groups(file_slice.partition, NewRows(tables), unique, sys.maxsize)
        return [replace(stat, notes=replace(stat.notes, last_write=file_slice.last_write)) for stat in stats]

    def _altered(self, given: pa.RecordBatch, fields: Sequence[pa.Field]) -> pa.Table:
        try:
            rows = self.renames.apply(given, lambda same: _joined([self._current(given, each) for each in same]))
            columns = {each.name: retyped(rows[each.name], each.type, each.name) for each in fields}
        except DataError as error:
            raise error.prefixed("The table's columns were not altered. ") from None
        if UNAVAILABLE in columns and self.renames:
            columns[UNAVAILABLE] = self._renamed_flags(columns[UNAVAILABLE], folded_paths(fields))
            return refresh_unavailable(pa.table(columns))
        return pa.table(columns)

    def _current(self, rows: pa.RecordBatch, column: Column) -> Column:
        """Blank a renamed column's values in the rows that were written after the new name took its place."""
        if column.path not in self.superseded:
            return column
        commit, first_row = self.superseded[column.path]
        ends = pc.struct_field(pc.extract_regex(rows[COMMIT_SEQNO], r"_(?P<count>\d{1,19})$"), "count")
        counts = pc.subtract(ends.cast(pa.uint64()).cast(pa.int64(), safe=False), stored_origins(pa.table(rows)))
        is_within = pc.and_(pc.equal(rows[COMMIT_TIME], commit), pc.greater_equal(counts, first_row))
        is_later = pc.or_(pc.greater(rows[COMMIT_TIME], commit), is_within.fill_null(False))
        is_later = pc.and_not(is_later, pc.match_substring_regex(rows[COMMIT_SEQNO], _BACKFILLED)).fill_null(False)
        return column._replace(values=pc.if_else(is_later, pa.scalar(None, column.values.type), column.values))

    def _renamed_flags(self, flags: pa.Array, paths: set[str]) -> pa.Array:
        """The flags name the columns whose values a row still lacks, and must follow those names."""
        names = pc.dictionary_encode(flags.flatten())
        renamed = [self.renames.names.get(fold(name), name) for name in names.dictionary.to_pylist()]
        kept = pa.array([name if fold(name) in paths else None for name in renamed], pa.string()).take(names.indices)
        before = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(kept.is_valid().cast(pa.int32()))])
        offsets = before.take(offsets_of(flags))
        return pa.ListArray.from_arrays(offsets, kept.drop_null(), flags.type, mask=pc.equal(offsets[1:], offsets[:-1]))


def _joined(same: Sequence[Column]) -> Column:
    """Make one column of those that get one name. The value under the newest name counts, which was added last."""
    if len(same) == 1:
        return same[0]
    name = same[-1].field.name
    fields = [pa.field(name, each.field.type) for each in same]
    kinds = [widen_schema(pa.schema([each]), fields).types[0] for each in reversed(fields)]
    kind = next((kind for kind in kinds if all(keeps_values(each.type, kind) for each in fields)), None)
    if kind is None:
        types = " and ".join(dict.fromkeys(type_name(each.type) for each in fields))
        raise ContractError(f"The columns that become {name!r} are {types}. Make one of them text first, or drop one.")
    newest_first = sorted(same, key=lambda each: each.path.rpartition(".")[2] == fold(name))[::-1]
    values = (retyped(each.values, kind, name) for each in newest_first)
    return Column(
        same[-1].path, pa.field(name, kind), reduce(lambda new, old: pc.if_else(new.is_valid(), new, old), values)
    )
