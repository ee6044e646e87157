"""This module writes one file group's part of a commit: a log file, a rewritten base file, or new base files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Self
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import cut, flat, resized
from lakewright.execution.lazy import lazy
from lakewright.execution.spill import Piece, load_all
from lakewright.format import layout
from lakewright.format.avro_block import encode_avro_block
from lakewright.format.checksum import ChecksumSink
from lakewright.format.commits import FileNotes, WriteStat
from lakewright.format.delete_block import encode_deletes
from lakewright.format.dialects import Dialect
from lakewright.format.file_names import DataFileName, file_id, write_token
from lakewright.format.log_file import BlockType, Header, write_block
from lakewright.format.parquet import ROW_GROUP_BYTES, BlockEncoder, RowWriter, repeated
from lakewright.index.cache import cache_log
from lakewright.index.key_files import KeyFiles
from lakewright.merge.precedence import unordered_deletes
from lakewright.read.logs import committed_blocks
from lakewright.read.projection import Projection
from lakewright.read.slices import SliceReader, merge_by_key
from lakewright.schema.hints import ORIGIN
from lakewright.schema.keys import KeyBounds
from lakewright.schema.meta import (
    COMMIT_SEQNO,
    COMMIT_TIME,
    DELETED,
    FILE_NAME,
    PARTITION_PATH,
    RECORD_KEY,
    with_meta_columns,
)
from lakewright.schema.partitions import stored_columns
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.storage import Storage
from lakewright.write.sort_order import SortOrderTracker
from lakewright.write.stage import ARRIVAL
from lakewright.write.tag import MOVED

# A file this close to its limit is full: the row groups that would still fit are too small to be worth it.
FULL = 0.9


class NewRows:
    """This queue of rows for base files learns how many of them fit in a given space."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        self._tables = (rows for rows in tables if rows.num_rows)
        self._next: pa.Table | None = None
        self.compression = 1.0  # file bytes for each Arrow byte; the worst case until measured

    def __bool__(self) -> bool:
        if self._next is None:
            self._next = next(self._tables, None)
        return self._next is not None

    def take(self, nbytes: float) -> pa.Table:
        """Return about `nbytes` of Arrow data, and at least one row."""
        taken: list[pa.Table] = []
        while (nbytes > 0 or not taken) and self and (rows := self._next) is not None:
            size = rows.nbytes
            fitting = max(1, int(rows.num_rows * nbytes / size))
            taken.append(rows.slice(0, fitting))
            self._next = rows.slice(fitting) if fitting < rows.num_rows else None
            nbytes -= size
        return pa.concat_tables(taken)


@dataclass(frozen=True)
class SliceWriter:
    """A slice writer writes the data files of one instant."""

    reader: SliceReader
    instant: str
    schema: pa.Schema
    log_schema: str
    token: str
    compacting: Mapping[FileGroup, str]  # in version 6, the times of the slices that pending compactions will begin
    row_group_bytes: int = ROW_GROUP_BYTES
    target: Storage | None = None  # where files go, if not straight to the reader's storage

    @classmethod
    def of(cls, snapshot: Snapshot, instant: str, memory_budget: int, attempt: int = 0) -> Self:
        # The two meta columns that name a file are filled anew for each file.
        columns, timeline = [COMMIT_TIME, COMMIT_SEQNO, RECORD_KEY, *snapshot.schema.names], snapshot.timeline
        reader = replace(SliceReader.of(snapshot, columns, memory_budget), keep_order=True)
        schema = with_meta_columns(stored_columns(snapshot.schema, snapshot.contract))
        plans = timeline.compactions_tied_to_logs
        compacting = {group: plan.requested for plan in plans for group in timeline.planned_groups(plan)}
        return cls(reader, instant, schema, snapshot.as_avro(schema), write_token(attempt), compacting)

    def append_log(self, pieces: Sequence[Piece], file_slice: FileSlice) -> list[WriteStat]:
        changes = self._with_commit_columns(load_all(pieces))
        moves = flat(changes[MOVED]).true_count if flat(changes[DELETED]).true_count else 0
        notes = FileNotes(KeyBounds(self._key).including(changes).as_text(), moves=moves)
        return [self._write_log(file_slice, changes, notes)]

    def join_logs(self, file_slice: FileSlice) -> list[WriteStat]:
        """Write one log that stands for all the slice's logs. They must fit in memory."""
        merger, versions = self.reader.projection.merger, list(self.reader.log_versions(file_slice))
        if not versions or merger.combines(joined := pa.concat_tables(versions, promote_options="default")):
            return []  # another engine's partial rows, which only the base file completes
        # It records no key ranges, since a logged delete has no key columns to take them from.
        joins = [log.instant for log in file_slice.logs]
        if not all(self._dialect.names_its_writer(log.parsed) for log in file_slice.logs):
            joins = [block.instant for block in committed_blocks(file_slice.logs, self.reader.moment)]
        notes = FileNotes(last_write=file_slice.last_write, joins=tuple(dict.fromkeys(joins)))
        return [self._write_log(file_slice, merge_by_key(joined, merger), notes)]

    def rewrite(
        self, pieces: Sequence[Piece], file_slice: FileSlice, new_rows: NewRows | None = None, max_size: int = 0
    ) -> list[WriteStat]:
        """Write the group's next base file: its rows merged with its logs and `pieces`, then new rows to `max_size`."""
        changes = self._with_commit_columns(load_all(pieces)) if pieces else None
        deletes = 0 if changes is None else flat(changes[DELETED]).true_count
        order, updates = SortOrderTracker(file_slice.base), sum(piece.num_rows for piece in pieces) - deletes
        merged = map(order.check, resized(self.reader.rows(file_slice, changes), order.row_group_bytes))
        stat = self._write_base(file_slice.group, merged, new_rows, max_size)
        last_write = "" if pieces or stat.inserts else file_slice.last_write
        notes = replace(stat.notes, last_write=last_write, sorted_by="" if stat.inserts else order.sorted_by)
        return [replace(stat, updates=updates, deletes=deletes, previous=file_slice.instant, notes=notes)]

    def create_groups(self, partition: str, new_rows: NewRows, unique: UUID, max_size: int) -> list[WriteStat]:
        stats: list[WriteStat] = []
        while new_rows:
            stats.append(self._write_base(FileGroup(partition, file_id(unique, len(stats))), None, new_rows, max_size))
        return stats

    @property
    def storage(self) -> Storage:
        return self.target or self.reader.storage

    @property
    def _key(self) -> tuple[str, ...]:
        projection = self.reader.projection
        return tuple(name for name in projection.properties.contract.key if name in projection.names)

    @lazy
    def _blocks(self) -> BlockEncoder:
        return BlockEncoder()

    @lazy
    def _index_projection(self) -> Projection:
        projection: Projection = self.reader.projection.only([RECORD_KEY]).for_merging
        return projection

    @lazy
    def _orders_by_text(self) -> bool:
        projection = self.reader.projection.for_merging
        return any(projection.schema.field(name).type == pa.string() for name in projection.merger.rule.ordering)

    @property
    def _dialect(self) -> Dialect:
        return self.reader.moment.timeline.dialect

    def _data_block(self, rows: pa.Table, file_slice: FileSlice) -> tuple[BlockType, pa.Buffer]:
        constants = self._constants(file_slice.partition, file_slice.file_id)
        if self._dialect.data_block_type(self._orders_by_text) == BlockType.AVRO:
            columns = {
                name: pa.repeat(pa.scalar(constants[name], pa.string()), len(rows)) if name in constants else rows[name]
                for name in self.schema.names
            }
            return BlockType.AVRO, encode_avro_block(pa.table(columns), self.log_schema)
        return BlockType.PARQUET, self._blocks.encode(rows, self.schema, constants)

    def _write_log(self, file_slice: FileSlice, changes: pa.Table, notes: FileNotes) -> WriteStat:
        # A write may have rewritten the group since its compaction was planned.
        start = max(self.compacting.get(file_slice.group, ""), file_slice.instant)
        name = DataFileName(file_slice.file_id, self.instant, token=self.token)
        name = self._dialect.log_name(name, start, (log.parsed for log in file_slice.logs))
        header = {Header.INSTANT: self.instant, Header.SCHEMA: self.log_schema}
        if notes.joins:
            header[Header.COMPACTED_INSTANTS] = ",".join(notes.joins)
        ordering = self.reader.projection.merger.rule.ordering_of_deletes
        deleted = flat(changes[DELETED])
        deletes = changes.select(list(dict.fromkeys([RECORD_KEY, *ordering, DELETED]))).filter(deleted)
        updates = changes.filter(pc.invert(deleted)) if deletes.num_rows else changes
        unordered = unordered_deletes(deletes, ordering)
        with self._create(file_slice.partition, name, self._dialect.log_marker) as sink:
            sink.begin_tail()
            for rows in cut(updates, ROW_GROUP_BYTES):
                kind, content = self._data_block(rows, file_slice)
                write_block(sink, kind, header, content)
            for chosen, columns in ((~unordered, ordering), (unordered, ())):
                for rows in cut(deletes.filter(chosen), ROW_GROUP_BYTES) if chosen.any() else ():
                    write_block(sink, BlockType.DELETE, header, encode_deletes(rows, file_slice.partition, columns))
            size = sink.tell()
        base = file_slice.base.name if file_slice.base and start == file_slice.instant else None
        counts = {"rows": updates.num_rows, "updates": updates.num_rows, "deletes": deletes.num_rows}
        notes = replace(notes, checksum=sink.checksum, deletes=deletes.num_rows)
        written = WriteStat(file_slice.partition, name, size, **counts, previous=start, base_file=base, notes=notes)
        if not notes.joins:
            cache_log(self.reader.storage, self._index_projection, written, updates, deletes)
        return written

    def _constants(self, partition: str, file_name: str) -> dict[str, str | None]:
        properties = self.reader.projection.properties
        folders = properties.partitioning.values(partition)
        derived = {name: folders[name] for name in properties.contract.derived_columns}
        return {PARTITION_PATH: partition, FILE_NAME: file_name, **derived}

    def _write_base(
        self, group: FileGroup, merged: Iterable[pa.Table] | None, new_rows: NewRows | None, max_size: int
    ) -> WriteStat:
        """Write a base file, and beside it its key file. A new group has no `merged` rows."""
        partition, name = group.partition, DataFileName(group.file_id, self.instant, token=self.token)
        projection, constants = self.reader.projection, self._constants(partition, str(name))
        with_bloom_filter = projection.properties.index_type.upper().endswith("BLOOM")
        key_files = KeyFiles.of(self.storage, projection)
        with (
            self._create(partition, name, "CREATE" if merged is None else "MERGE") as sink,
            key_files.writer(layout.join(partition, str(name)), self.instant) if key_files else nullcontext() as keys,
        ):
            watch = keys.add if keys else None
            with RowWriter(sink, self.schema, constants, self._key, with_bloom_filter, watch) as writer:
                for rows in merged or ():
                    writer.write(rows)
                inserts = self._fill(writer, new_rows, max_size) if new_rows else 0
                sink.begin_tail()
            has_keys = keys is not None and keys.finish(writer.size)
        notes = FileNotes(writer.keys.as_text(), sink.checksum, is_empty=not writer.rows, has_key_file=has_keys)
        return WriteStat(partition, name, writer.size, writer.rows, inserts, notes=notes)

    def _fill(self, writer: RowWriter, new_rows: NewRows, max_size: int) -> int:
        before = writer.rows
        while new_rows and (not writer.rows or writer.next_size < FULL * max_size):
            # A limit so small that the footer alone would fill it must not leave a row to a file.
            room = max(max_size - writer.next_size, 0 if writer.rows else max_size / 2)
            # The next rows may compress far worse than the last, so no step is large beside the file.
            rows = new_rows.take(min(self.row_group_bytes, max_size / 2, FULL * room / new_rows.compression))
            start = writer.next_size
            # Rows that a service moves keep their commit's time.
            is_moved = COMMIT_TIME in rows.column_names
            writer.write(rows if is_moved else self._with_commit_columns(rows, for_parquet=True))
            new_rows.compression = (writer.next_size - start) / rows.nbytes
        return writer.rows - before

    def _with_commit_columns(self, rows: pa.Table, for_parquet: bool = False) -> pa.Table:
        """Give new rows their commit time and sequence number."""
        counts = pc.add(rows[ARRIVAL], rows[ORIGIN]) if ORIGIN in rows.column_names else rows[ARRIVAL]
        numbers = pc.binary_replace_slice(counts.cast(pa.string()), 0, 0, f"{self.instant}_0_")
        times = repeated(self.instant, rows.num_rows) if for_parquet else pa.repeat(self.instant, rows.num_rows)
        return rows.append_column(COMMIT_TIME, times).append_column(COMMIT_SEQNO, numbers)

    @contextmanager
    def _create(self, partition: str, name: DataFileName, kind: layout.MarkerKind) -> Iterator[ChecksumSink]:
        path = layout.join(partition, str(name))
        # The marker comes first, since Spark's rollback finds a dead writer's files by their markers.
        self.storage.touch(layout.marker(self.instant, path, kind))
        with self.storage.create(path) as sink:
            yield ChecksumSink(sink)
