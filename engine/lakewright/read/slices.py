"""Merges a file slice: its logs among themselves first, as Hudi does, then into the streaming base file."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import resized
from lakewright.execution.hashing import hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spool import Piece, Spool
from lakewright.merge.filling import ABSENT
from lakewright.read.base_merge import merge_into_base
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
from lakewright.storage.prefetch import prefetch, with_prefetch


@dataclass(frozen=True)
class SliceReader:
    """Reads some columns of a table's slices at a moment. Logs beyond `memory_budget` are merged in shards."""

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
            rows = self._merge_logs(file_slice)
        elif file_slice.base:
            rows = FileReader(self.storage, self.projection).base(file_slice.base, self.where)
        else:
            return
        with prefetch(self.storage, footer_range(file_slice.base)):  # It is fetched while the logs are.
            for batch in rows:
                if (matching := self.where.apply(batch) if self.where else batch).num_rows:
                    yield matching

    def log_versions(self, file_slice: FileSlice) -> Iterator[pa.Table]:
        """Yield what the slice's logs hold, in order of arrival."""
        logs = file_slice.logs if self.reads_original_blocks else file_slice.logs_to_merge
        select_blocks = before_log_compaction if self.reads_original_blocks else after_log_compaction
        with prefetch(self.storage, log_ranges(logs)):
            blocks = select_blocks(committed_blocks(logs, self.moment))
            deletes = self.file_reader.small_deletes(blocks)
            with closing(with_prefetch(self.storage, blocks, Block.ranges)) as fetched:
                for number, block in enumerate(fetched):
                    yield from [deletes[number]] if number in deletes else self.file_reader.block(block)

    def _merge_logs(self, file_slice: FileSlice) -> Iterator[pa.Table]:
        """Merge the logs in memory, unless they turn out to be larger than half the budget."""
        limit, log_versions = self.memory_budget // 2, self.log_versions(file_slice)
        in_memory, size = [], 0
        for versions in log_versions:
            in_memory.append(versions)
            if (size := size + versions.get_total_buffer_size()) > limit:
                with Spool(0) as spool:
                    pieces = spool.put_all(in_memory)
                    in_memory.clear()
                    pieces += (piece for later in log_versions for piece in spool.put_all([later]))
                    yield from self._merge_in_shards(pieces, file_slice.base, spool)
                return
        rows = self._merge_changes(self.concatenate(in_memory), file_slice.base)
        del in_memory
        yield from rows

    def _merge_changes(self, changes: pa.Table, base: DataFile | None) -> Iterator[pa.Table]:
        merger, pruning = self.projection.merger, self.where
        # A base row that does not match may still beat a log's row that does, or complete it.
        if pruning and (merger.combines(changes) or len(pruning.apply(changes.filter(pc.invert(changes[DELETED]))))):
            pruning = pruning.by_record_key if _absence_columns(changes) else pruning.by_key
        return merge_into_base(changes, self.file_reader.base(base, pruning) if base else (), merger, self.keep_order)

    def _merge_in_shards(self, logs: list[Piece], base: DataFile | None, spool: Spool) -> Iterator[pa.Table]:
        """Spill the logs and the base file by the hash of the key, then merge one shard at a time."""
        count = shards_for(sum(piece.nbytes for piece in logs), self.memory_budget // 4)

        def by_key(tables: Iterable[pa.Table]) -> dict[int, list[Piece]]:
            chunks = resized(tables, self.memory_budget // 8)
            return gather(spread(rows, hash_text(rows[RECORD_KEY]), count, spool) for rows in chunks)

        changes = by_key(piece.load() for piece in logs)
        stored = by_key(self.file_reader.base(base, self.where.by_record_key if self.where else None) if base else ())
        for shard in range(count):
            rows = resized((piece.load() for piece in stored[shard]), self.memory_budget // 8)
            versions = self.concatenate([piece.load() for piece in changes[shard]])
            yield from merge_into_base(versions, rows, self.projection.merger, keep_order=False)

    def concatenate(self, tables: list[pa.Table]) -> pa.Table:
        return pa.concat_tables(tables or [self.file_reader.projection.schema.empty_table()], promote_options="default")


def _absence_columns(versions: pa.Table) -> list[str]:
    return [name for name in versions.column_names if name.startswith(ABSENT)]
