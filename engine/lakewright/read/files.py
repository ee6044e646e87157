"""This module reads base files and log blocks as versions."""

from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Positions, take_from
from lakewright.execution.hashing import KeyFinder
from lakewright.format import parquet
from lakewright.format.avro_block import decode_rows
from lakewright.format.delete_block import decode_deletes, join_deletes
from lakewright.format.log_file import BlockType, Header
from lakewright.read.fetching import ParquetSource, RowGroups, open_base_file
from lakewright.read.filters import Filter
from lakewright.read.logs import Block
from lakewright.read.projection import Projection
from lakewright.schema.avro import plain_avro
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.files import DataFile
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, open_range
from lakewright.storage.prefetch import with_prefetch

_SMALL_DELETES_BYTES = 2**15


@dataclass(frozen=True)
class FileReader:
    """This reads one projection of a table's files. An error names the file."""

    storage: Storage
    projection: Projection

    def base(self, file: DataFile, pruning: Filter | None = None) -> Generator[pa.Table, None, None]:
        """Read a base file, without the row groups in which no row can match `pruning`."""
        with open_base_file(self.storage, file) as source:
            groups = self._unpruned_row_groups(source, file, pruning) if pruning else None
            yield from self._versions(source, file, file.instant, groups)

    def base_with_keys(self, file: DataFile, keys: KeyFinder) -> Iterator[pa.Table]:
        """Read only the row groups that hold one of `keys`, which are found by reading that column first."""
        key_column = self.projection.only([RECORD_KEY])
        with open_base_file(self.storage, file) as source:
            groups = _row_groups_where(source, key_column, file, lambda rows: keys.find(rows[RECORD_KEY])[0], None)
            yield from self._versions(source, file, file.instant, groups)

    def base_rows(self, file: DataFile, rows: Positions) -> Iterator[pa.Table]:
        """Yield the rows with these numbers, which ascend. Only the row groups that hold them are read."""
        with open_base_file(self.storage, file) as source:
            sizes = np.array([source.file.metadata.row_group(n).num_rows for n in range(source.file.num_row_groups)])
            groups = np.searchsorted(np.cumsum(sizes), rows, "right")
            is_read = np.bincount(groups, minlength=len(sizes)) > 0
            tables = self._versions(source, file, file.instant, np.flatnonzero(is_read).tolist())
            yield from take_from(tables, rows - np.cumsum(sizes * ~is_read)[groups])

    def row_count(self, base: DataFile) -> int:
        with open_base_file(self.storage, base) as source:
            return int(source.file.metadata.num_rows)

    def block(self, block: Block) -> Generator[pa.Table, None, None]:
        """Read a log block. The projection must have the columns that a merge needs."""
        file, frame = block.file, block.frame
        is_partial = frame.header.get(Header.IS_PARTIAL) == "true"
        with error_context(self.storage, file.path):
            if frame.type == BlockType.PARQUET:
                found = self._versions(self._open_block(block), file, block.instant, None, is_partial)
            elif frame.type == BlockType.AVRO:
                schema = frame.header.get(Header.SCHEMA, "")
                available = (field["name"] for field in plain_avro(schema)["fields"])
                columns = self.projection.names_in_file(block.instant, True, available)
                rows = decode_rows(block.load(), schema, columns)
                found = iter([self.projection.versions(rows, file.partition, block.instant, True, is_partial)])
            elif frame.type == BlockType.DELETE:
                found = iter([self._decode_deletes(block.load())])
            else:
                raise NotImplementedError(f"a log block of type {frame.type.name}")
            for versions in found:
                if versions[RECORD_KEY].null_count:
                    raise ValueError("a log's row has no record key")
                yield versions

    def blocks(self, blocks: Sequence[Block]) -> Generator[tuple[int, pa.Table], None, None]:
        """Read log blocks in order. Versions come with the position of their block."""
        deletes = self._small_deletes(blocks)
        with closing(with_prefetch(self.storage, blocks, Block.ranges)) as fetched:
            for number, block in enumerate(fetched):
                yield from ((number, rows) for rows in ([deletes[number]] if number in deletes else self.block(block)))

    def _small_deletes(self, blocks: Sequence[Block]) -> dict[int, pa.Table]:
        """Decode our own small delete blocks together, which is about as fast as one, and return them by position."""
        contents = {}
        for number, block in enumerate(blocks):
            file, frame = block.file, block.frame
            if frame.type == BlockType.DELETE and frame.size <= _SMALL_DELETES_BYTES and file.is_ours:
                with error_context(self.storage, file.path):
                    contents[number] = block.load()
        if len(contents) < 2:
            return {}
        joined, counts = join_deletes(list(contents.values()))
        with error_context(self.storage, blocks[min(contents)].file.path):
            deletes = self._decode_deletes(joined)
        starts = accumulate(counts, initial=0)
        return {number: deletes.slice(next(starts), count) for number, count in zip(contents, counts, strict=True)}

    def _decode_deletes(self, content: pa.Buffer) -> pa.Table:
        ordering = [self.projection.schema.field(name) for name in self.projection.merger.rule.ordering]
        return self.projection.deletes(decode_deletes(content, ordering))

    def _open_block(self, block: Block) -> ParquetSource:
        if block.frame.size <= parquet.ROW_GROUP_BYTES:
            return ParquetSource(parquet.open_file(pa.BufferReader(block.load()), streams=False))
        content = open_range(self.storage, block.file.path, block.frame.size, block.frame.start)
        return ParquetSource(parquet.open_file(content))

    def _versions(
        self, source: ParquetSource, file: DataFile, instant: str, groups: list[int] | None, is_partial: bool = False
    ) -> Iterator[pa.Table]:
        with closing(_row_groups(source, self.projection, file, instant, groups)) as found:
            for rows in (rows for _, group in found for rows in group):
                yield self.projection.versions(rows, file.partition, instant, file.is_log, is_partial)

    def _unpruned_row_groups(self, source: ParquetSource, file: DataFile, pruning: Filter) -> list[int]:
        renamed = self.projection.column_ids.renames(file.instant)
        groups = [n for n in range(source.file.num_row_groups) if pruning.may_match_row_group(source.file, n, renamed)]
        if not pruning.is_key_lookup:
            return groups
        # Keys are rarely sorted, so statistics say little. Reading them first is cheap, and spares the rest.
        return _row_groups_where(source, self.projection.only(pruning.schema.names), file, pruning.apply, groups)


def _row_groups(
    source: ParquetSource, projection: Projection, file: DataFile, instant: str, numbers: list[int] | None
) -> RowGroups:
    available = parquet.column_names(source.file)
    # With none of the wanted columns in the file, any other will count its rows.
    return source.groups(projection.names_in_file(instant, file.is_log, available) or available[:1], numbers)


def _row_groups_where(
    source: ParquetSource, keys: Projection, base: DataFile, find: Callable[[pa.Table], Sized], among: list[int] | None
) -> list[int]:
    """Return the numbers of the row groups in which `find` finds anything."""
    as_versions = partial(keys.versions, partition=base.partition, instant=base.instant, in_log=False)
    with closing(_row_groups(source, keys, base, base.instant, among)) as found:
        return [number for number, group in found if any(len(find(as_versions(rows))) for rows in group)]
