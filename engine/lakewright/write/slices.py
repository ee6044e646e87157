"""This module writes one file group's part of a commit: a log file, a rewritten base file, or new base files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import cut, flat, if_within, resized
from lakewright.execution.lazy import lazy
from lakewright.execution.spill import Piece, load_all
from lakewright.execution.splits import pack
from lakewright.format import layout
from lakewright.format.avro_block import encode_avro_block
from lakewright.format.checksum import ChecksumSink
from lakewright.format.commits import FileNotes, WriteStat
from lakewright.format.delete_block import encode_deletes
from lakewright.format.dialects import Dialect
from lakewright.format.file_names import DataFileName, file_id, write_token
from lakewright.format.log_file import BlockType, Header, write_block
from lakewright.format.parquet import ROW_GROUP_BYTES, BlockEncoder, RowWriter, repeated
from lakewright.index.cache import cache_base, cache_log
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
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.storage import Storage
from lakewright.write.base_file import NewRows, OpenBaseFile
from lakewright.write.sort_order import SortOrderTracker
from lakewright.write.stage import ARRIVAL
from lakewright.write.tag import LATE, MOVED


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
    marks: bool = True  # whether each file gets a marker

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
        return [self._log(self._load(pieces), file_slice)]

    def _load(self, pieces: Sequence[Piece]) -> Iterator[pa.Table]:
        """Load changes a row group's worth at a time. Rows that compress well can all belong to one file group."""
        return map(load_all, pack(pieces, lambda piece: piece.nbytes, self.row_group_bytes))

    def _log(self, changes: Iterable[pa.Table], file_slice: FileSlice) -> WriteStat:
        bounds, moves = KeyBounds(self._key), []

        def noting(rows: pa.Table) -> pa.Table:
            bounds.including(rows)
            moves.append(flat(rows[MOVED]).true_count if flat(rows[DELETED]).true_count else 0)
            return self._with_commit_columns(rows)

        written = self._write_log(file_slice, map(noting, changes), FileNotes())
        return replace(written, notes=replace(written.notes, key_ranges=bounds.as_text(), moves=sum(moves)))

    def join_logs(self, file_slice: FileSlice) -> list[WriteStat]:
        """Write one log that stands for all the slice's logs. Leave them if they do not fit in memory."""
        merger = self.reader.projection.merger
        versions = if_within(self.reader.memory_budget // 2, self.reader.log_versions(file_slice))
        if not versions or merger.combines(joined := pa.concat_tables(versions, promote_options="default")):
            return []  # another engine's partial rows, which only the base file completes
        # It records no key ranges, since a logged delete has no key columns to take them from.
        joins = [log.instant for log in file_slice.logs]
        if not all(self._dialect.names_its_writer(log.parsed) for log in file_slice.logs):
            joins = [block.instant for block in committed_blocks(file_slice.logs, self.reader.moment)]
        notes = FileNotes(last_write=file_slice.last_write, joins=tuple(dict.fromkeys(joins)))
        return [self._write_log(file_slice, [merge_by_key(joined, merger)], notes)]

    def rewrite(
        self, pieces: Sequence[Piece], file_slice: FileSlice, new_rows: NewRows | None = None, max_size: int = 0
    ) -> list[WriteStat]:
        """Write the group's next base file: its rows merged with its logs and `pieces`, then new rows to `max_size`."""
        deletes, order = 0, SortOrderTracker(file_slice.base)

        def changes() -> Iterator[pa.Table]:
            nonlocal deletes
            for rows in self._load(pieces):
                deletes += flat(rows[DELETED]).true_count
                yield self._with_commit_columns(rows)

        rows = self.reader.rows_after(file_slice, changes()) if pieces else self.reader.rows(file_slice)
        merged = map(order.check, resized(rows, order.row_group_bytes))
        stat = self._write_base(file_slice.group, merged, new_rows, max_size)
        updates = sum(piece.num_rows for piece in pieces) - deletes
        last_write = "" if pieces or stat.inserts else file_slice.last_write
        notes = replace(stat.notes, last_write=last_write, sorted_by="" if stat.inserts else order.sorted_by)
        return [replace(stat, updates=updates, deletes=deletes, previous=file_slice.instant, notes=notes)]

    def log_late_updates(self, pieces: Sequence[Piece], base: WriteStat) -> list[WriteStat]:
        """Keep the late updates among the changes that a rewrite has merged, in a log on its new base file."""
        late = filter(len, (rows.filter(rows[LATE]) for rows in self._load(pieces)))
        if (first := next(late, None)) is None:
            return []
        file = DataFile(base.partition, str(base.name), base.size, base.name)
        return [self._log(chain([first], late), FileSlice(*file.group, self.instant, file, ()))]

    def create_groups(self, partition: str, new_rows: NewRows, unique: UUID, max_size: int) -> list[WriteStat]:
        stats: list[WriteStat] = []
        while new_rows:
            stats.append(self._write_base(FileGroup(partition, file_id(unique, len(stats))), None, new_rows, max_size))
        return stats

    @contextmanager
    def open_base(self, group: FileGroup, kind: layout.MarkerKind) -> Iterator[OpenBaseFile]:
        """Write a base file. Its keys then go to its key file, or else to the index cache."""
        partition, name = group.partition, DataFileName(group.file_id, self.instant, token=self.token)
        constants = self._constants(partition, str(name))
        with_bloom_filter = self.reader.projection.properties.index_type.upper().endswith("BLOOM")
        keys = self._key_files.writer(layout.join(partition, str(name)), self.instant) if self._key_files else None
        watch = keys.add if keys else None
        with self._create(partition, name, kind) as sink:
            with RowWriter(sink, self.schema, constants, self._key, with_bloom_filter, watch) as writer:
                stamp = partial(self._with_commit_columns, for_parquet=True)
                yield (base := OpenBaseFile(writer, stamp, self.row_group_bytes))
            has_keys = keys is not None and keys.finish(writer.size)
        notes = FileNotes(writer.keys.as_text(), sink.checksum, is_empty=not writer.rows, has_key_file=has_keys)
        base.stat = WriteStat(partition, name, writer.size, writer.rows, base.inserts, notes=notes)
        if keys and keys.unhashed:
            cache_base(self.reader.storage, self._index_projection, base.stat, pa.concat_tables(keys.unhashed))

    def discard(self, bases: Sequence[WriteStat]) -> None:
        """Delete base files of this instant that its commit will not name. To Hudi, a name alone makes one count."""
        key_files, paths = self._key_files, [base.path for base in bases]
        paths += [key_files.path(base.path, self.instant) for base in bases if key_files and base.notes.has_key_file]
        self.reader.storage.delete_all(paths)

    @property
    def storage(self) -> Storage:
        return self.target or self.reader.storage

    @property
    def _key(self) -> tuple[str, ...]:
        projection = self.reader.projection
        return tuple(name for name in projection.properties.contract.key if name in projection.names)

    @lazy
    def _key_files(self) -> KeyFiles | None:
        return KeyFiles.of(self.storage, self.reader.projection)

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

    def _write_log(self, file_slice: FileSlice, changes: Iterable[pa.Table], notes: FileNotes) -> WriteStat:
        # A write may have rewritten the group since its compaction was planned.
        start = max(self.compacting.get(file_slice.group, ""), file_slice.instant)
        name = DataFileName(file_slice.file_id, self.instant, token=self.token)
        name = self._dialect.log_name(name, start, (log.parsed for log in file_slice.logs))
        header = {Header.INSTANT: self.instant, Header.SCHEMA: self.log_schema}
        if notes.joins:
            header[Header.COMPACTED_INSTANTS] = ",".join(notes.joins)
        ordering = self.reader.projection.merger.rule.ordering_of_deletes
        keys_deleted, keys_updated = [], []
        with self._create(file_slice.partition, name, self._dialect.log_marker) as sink:
            sink.begin_tail()
            for some in changes:
                deleted = flat(some[DELETED])
                keys_deleted.append(some.select(list(dict.fromkeys([RECORD_KEY, *ordering, DELETED]))).filter(deleted))
                live = some.filter(pc.invert(deleted)) if deleted.true_count else some
                # A spilled piece is one buffer, so any of its columns would keep all of it in memory.
                keys_updated.append(live.select(self._index_projection.schema.names).take(np.arange(live.num_rows)))
                for rows in cut(live, ROW_GROUP_BYTES):
                    kind, content = self._data_block(rows, file_slice)
                    write_block(sink, kind, header, content)
            deletes, updates = pa.concat_tables(keys_deleted), pa.concat_tables(keys_updated)
            unordered = unordered_deletes(deletes, ordering)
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
        """A new group has no `merged` rows."""
        with self.open_base(group, "CREATE" if merged is None else "MERGE") as base:
            for rows in merged or ():
                base.writer.write(rows)
            while new_rows and base.has_room(max_size):
                base.add_row_group(new_rows, max_size)
        return base.stat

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
        if self.marks:
            self.storage.touch(layout.marker(self.instant, path, kind))
        with self.storage.create(path) as sink:
            yield ChecksumSink(sink)
