"""This module merges a file slice: its logs among themselves first, as Hudi does, then into the streaming base file."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask, flat, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import Piece, SpillStore
from lakewright.merge.read_merger import ABSENT, ReadMerger
from lakewright.read.fetching import footer_range, log_ranges
from lakewright.read.files import FileReader
from lakewright.read.filters import Filter
from lakewright.read.logs import Block, after_log_compaction, before_log_compaction, committed_blocks
from lakewright.read.projection import Projection
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage import Storage
from lakewright.storage.prefetch import prefetch

_LEAST_CHUNK_ROWS = 4096
_WIDE_ROW_BYTES = 1024
_Tables = Iterator[pa.Table]


@dataclass(frozen=True)
class SliceReader:
    """This reads some columns of a table's slices at a moment. Logs beyond `memory_budget` are merged in shards."""

    moment: Moment
    projection: Projection
    memory_budget: int
    where: Filter | None = None
    # Hudi 1.2.1 stamps the rows of a compacted block with the log compaction's time, so they would look changed.
    reads_original_blocks: bool = False
    # A rewritten file should keep its order, for its statistics. A read need not, and saves a copy.
    keep_order: bool = False

    @classmethod
    def of(cls, snapshot: Snapshot, columns: Iterable[str], memory_budget: int) -> Self:
        return cls(snapshot.moment, Projection.of(snapshot, columns), memory_budget)

    def on(self, timeline: Timeline) -> Self:
        """Return the same reader over another handle on its timeline, such as a view that is small enough to send."""
        projection = replace(self.projection, column_ids=self.projection.column_ids.on(timeline))
        return replace(self, moment=Moment(timeline), projection=projection)

    def only(self, columns: Iterable[str]) -> Self:
        return replace(self, projection=self.projection.only(columns))

    def matching(self, expression: pc.Expression) -> Self:
        where = Filter.of(expression, self.projection)
        return replace(self.only([*self.projection.names, *where.schema.names]), where=where)

    @property
    def storage(self) -> Storage:
        return self.moment.timeline.storage

    @property
    def file_reader(self) -> FileReader:
        """This reads the columns that were asked for, and those that a merge needs."""
        return FileReader(self.storage, self.projection.for_merging)

    def prune(self, slices: Iterable[FileSlice]) -> Iterator[FileSlice]:
        """Yield the slices without the partitions and files that cannot hold a matching key. Nothing is opened."""
        if (where := self.where) is None:
            yield from slices
            return
        may_match_partition = cache(where.may_match_partition)
        for each in slices:
            if may_match_partition(each.partition):
                base = each.base if each.base and where.may_match_file(each.base) else None
                logs = tuple(filter(where.may_match_file, each.logs))
                if base or logs:
                    yield replace(each, base=base, logs=logs)

    def rows(self, file_slice: FileSlice, changes: pa.Table | None = None) -> Generator[pa.Table, None, None]:
        """Yield the slice's live rows, which may have extra columns. If given, `changes` stand in for its logs."""
        if changes is not None:
            columns = [*self.file_reader.projection.schema.names, *_absence_columns(changes)]
            rows = self._merge_changes(changes.select(columns), file_slice.base)
        elif file_slice.logs:
            rows = self._merge_logs(self.log_versions(file_slice), file_slice.base)
        elif file_slice.base:
            rows = FileReader(self.storage, self.projection).base(file_slice.base, self.where)
        else:
            return
        with prefetch(self.storage, footer_range(file_slice.base)):  # It is fetched while the logs are.
            for batch in rows:
                if (matching := self.where.apply(batch) if self.where else batch).num_rows:
                    yield matching

    def rows_after(self, file_slice: FileSlice, changes: Iterable[pa.Table]) -> _Tables:
        """Yield the rows that the slice would have with one more log, of these changes."""
        later = (rows.select(self.file_reader.projection.schema.names) for rows in changes)
        with prefetch(self.storage, footer_range(file_slice.base)):
            logged = self.log_versions(file_slice) if file_slice.logs else ()
            yield from self._merge_logs(chain(logged, later), file_slice.base)

    def log_versions(self, file_slice: FileSlice) -> _Tables:
        """Yield what the slice's logs hold, in order of arrival."""
        with (
            prefetch(self.storage, log_ranges(self._logs_of(file_slice))),
            closing(self.file_reader.blocks(self.log_blocks(file_slice))) as decoded,
        ):
            yield from (versions for _, versions in decoded)

    def log_blocks(self, file_slice: FileSlice) -> list[Block]:
        select_blocks = before_log_compaction if self.reads_original_blocks else after_log_compaction
        return select_blocks(committed_blocks(self._logs_of(file_slice), self.moment))

    def _logs_of(self, file_slice: FileSlice) -> Sequence[DataFile]:
        return file_slice.logs if self.reads_original_blocks else file_slice.logs_to_merge

    def _merge_logs(self, log_versions: _Tables, base: DataFile | None) -> _Tables:
        """Merge the logs in memory, unless they turn out to be larger than half the budget.

        Sharding costs mostly by the row, so wide rows get far less: several slices are merged at once.
        """
        in_memory, size, count = [], 0, 0
        for versions in log_versions:
            in_memory.append(versions)
            size, count = size + versions.get_total_buffer_size(), count + versions.num_rows
            is_wide = size > count * _WIDE_ROW_BYTES
            if size > self.memory_budget // (8 if is_wide else 2):
                with SpillStore(0) as spill:
                    pieces = spill.put_all(in_memory)
                    in_memory.clear()
                    pieces += (piece for later in log_versions for piece in spill.put_all([later]))
                    del versions
                    yield from self._merge_in_shards(pieces, base, spill, self.memory_budget // (16 if is_wide else 4))
                return
        rows = self._merge_changes(self.concatenate(in_memory), base)
        del in_memory
        yield from rows

    def _merge_changes(self, changes: pa.Table, base: DataFile | None) -> _Tables:
        merger, pruning = self.projection.merger, self.where
        # A base row that does not match may still beat a log's row that does, or complete it.
        if pruning and (merger.combines(changes) or len(pruning.apply(changes.filter(pc.invert(changes[DELETED]))))):
            pruning = pruning.by_record_key if _absence_columns(changes) else pruning.by_key
        return merge_into_base(changes, self.file_reader.base(base, pruning) if base else (), merger, self.keep_order)

    def _merge_in_shards(
        self, logs: list[Piece], base: DataFile | None, spill: SpillStore, shard_bytes: int
    ) -> _Tables:
        """Spill the logs and the base file by the hash of the key, then merge one shard at a time."""
        count = shards_for(sum(piece.nbytes for piece in logs), shard_bytes)
        chunk_bytes = min(shard_bytes, self.memory_budget // 8)

        def by_key(tables: Iterable[pa.Table]) -> dict[int, list[Piece]]:
            chunks = resized(tables, chunk_bytes)
            return gather(spread(rows, hash_text(rows[RECORD_KEY]), count, spill) for rows in chunks)

        changes = by_key(piece.load() for piece in logs)
        stored = by_key(self.file_reader.base(base, self.where.by_record_key if self.where else None) if base else ())
        for shard in range(count):
            rows = resized((piece.load() for piece in stored[shard]), chunk_bytes)
            versions = self.concatenate([piece.load() for piece in changes[shard]])
            yield from merge_into_base(versions, rows, self.projection.merger, keep_order=False)

    def concatenate(self, tables: list[pa.Table]) -> pa.Table:
        return pa.concat_tables(tables or [self.file_reader.projection.schema.empty_table()], promote_options="default")


def _absence_columns(versions: pa.Table) -> list[str]:
    return [name for name in versions.column_names if name.startswith(ABSENT)]


def merge_by_key(versions: pa.Table, merger: ReadMerger) -> pa.Table:
    """Return one version for each key, deletes included, in the order in which the keys first appear."""
    keys = pc.dictionary_encode(flat(versions[RECORD_KEY]))
    return merger.merge(versions, keys.indices.to_numpy(), len(keys.dictionary))


def merge_into_base(versions: pa.Table, base: Iterable[pa.Table], merger: ReadMerger, keep_order: bool) -> _Tables:
    """Yield the base rows as the versions change them, then the new keys. With `keep_order`, no old row moves."""
    if merger.combines(versions):
        return _merge_by_column(merge_by_key(versions, merger).combine_chunks(), base, merger, keep_order)
    if keep_order or versions.num_rows < _LEAST_CHUNK_ROWS * versions[RECORD_KEY].num_chunks:
        versions = versions.combine_chunks()
    return _merge_by_winner(versions, base, merger, keep_order)


def _merge_by_winner(versions: pa.Table, base: Iterable[pa.Table], merger: ReadMerger, keep_order: bool) -> _Tables:
    """Merge where a winning version is taken whole: only the ordering is compared, and the rest is copied once."""
    keys, compared = pc.dictionary_encode(flat(versions[RECORD_KEY])), [*merger.rule.ordering, DELETED]
    changes = versions.select(compared).combine_chunks()
    latest = merger.winners(changes, keys.indices.to_numpy(), len(keys.dictionary))
    finder, live = KeyFinder(keys.dictionary), ~as_mask(changes[DELETED])
    unmatched, winning = np.ones(len(latest), np.bool_), []
    for batch in base:
        base_rows, matched = finder.find(batch[RECORD_KEY])
        if not len(base_rows):
            yield batch
            continue
        unmatched[matched], change_rows = False, latest[matched]
        pairs = pa.concat_tables([batch.select(compared).take(base_rows), changes.take(change_rows)])
        won = merger.winners(pairs, np.tile(np.arange(len(base_rows)), 2), len(base_rows)) >= len(base_rows)
        base_rows, change_rows = base_rows[won], change_rows[won]
        is_live = live[change_rows]
        if keep_order:
            yield _replace_rows(batch, base_rows, is_live, versions.take(change_rows[is_live]))
        else:
            winning.append(change_rows[is_live])
            yield drop_rows(batch, base_rows)
    new = latest[unmatched & live[latest]]
    if keep_order:
        yield versions.take(new)
        return
    times_wanted = np.bincount(np.concatenate([*winning, new]), minlength=versions.num_rows)
    if times_wanted.max(initial=0) > 1:  # Another engine's base file may hold a key twice.
        yield versions.take(np.repeat(np.arange(len(times_wanted)), times_wanted))
    else:
        yield versions.filter(times_wanted > 0)


def _merge_by_column(changes: pa.Table, base: Iterable[pa.Table], merger: ReadMerger, keep_order: bool) -> _Tables:
    """Merge where a row takes values from several versions. `changes` has one version for each key."""
    finder, unmatched = KeyFinder(flat(changes[RECORD_KEY])), np.ones(changes.num_rows, np.bool_)
    for batch in base:
        base_rows, change_rows = finder.find(batch[RECORD_KEY])
        if not len(base_rows):
            yield batch
            continue
        unmatched[change_rows] = False
        pairs = pa.concat_tables([batch.take(base_rows), changes.take(change_rows)], promote_options="default")
        merged = merger.merge(pairs, np.tile(np.arange(len(base_rows)), 2), len(base_rows))
        is_live = ~as_mask(merged[DELETED])
        replacements = merged.filter(is_live).select(batch.column_names)
        if keep_order:
            yield _replace_rows(batch, base_rows, is_live, replacements)
        else:
            yield pa.concat_tables([drop_rows(batch, base_rows), replacements])
    yield changes.filter(unmatched & ~as_mask(changes[DELETED]))


def drop_rows(batch: pa.Table, base_rows: Positions) -> pa.Table:
    is_kept = np.ones(batch.num_rows, np.bool_)
    is_kept[base_rows] = False
    return pc.take(batch, np.flatnonzero(is_kept), boundscheck=False)


def _replace_rows(batch: pa.Table, base_rows: Positions, is_live: Mask, replacements: pa.Table) -> pa.Table:
    """Put the replacements in the places of the base rows that stay live, and drop the other `base_rows`."""
    order = np.arange(batch.num_rows)
    order[base_rows] = -1
    order[base_rows[is_live]] = batch.num_rows + np.arange(replacements.num_rows)
    return pc.take(pa.concat_tables([batch, replacements]), order[order >= 0], boundscheck=False)
