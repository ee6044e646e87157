"""Reads base files and log blocks as versions."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Positions
from lakewright.execution.hashing import KeyFinder
from lakewright.format import parquet
from lakewright.format.avro_block import decode_rows
from lakewright.format.delete_block import decode_deletes, join_deletes
from lakewright.format.log_file import BlockType, Header
from lakewright.read.fetching import ParquetSource, opened
from lakewright.read.filters import Filter
from lakewright.read.logs import Block
from lakewright.read.projection import Projection
from lakewright.schema.avro import plain_avro
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.files import DataFile
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, open_range

_SMALL_DELETES_BYTES = 2**15


@dataclass(frozen=True)
class FileReader:
    storage: Storage
    shape: Projection

    def base(self, file: DataFile, skipping: Filter | None = None) -> Generator[pa.Table, None, None]:
        """`skipping` leaves out the row groups in which no row can match it."""
        with error_context(self.storage, file.path), opened(self.storage, file) as source:
            yield from self._parquet(source, file, file.instant, self._row_groups(source, file, skipping))

    def base_holding(self, file: DataFile, keys: KeyFinder) -> Iterator[pa.Table]:
        """Only the row groups that hold one of `keys`, which are found by reading that column first."""
        probe = FileReader(self.storage, self.shape.only([RECORD_KEY]))
        with error_context(self.storage, file.path), opened(self.storage, file) as source:
            groups = probe._groups_with(lambda rows: len(keys.find(rows[RECORD_KEY])[0]), source, file, None)
            yield from self._parquet(source, file, file.instant, groups)

    def base_around(self, file: DataFile, rows: Positions) -> Iterator[pa.Table]:
        """Only the row groups that hold the rows of these numbers."""
        with error_context(self.storage, file.path), opened(self.storage, file) as source:
            ends = np.cumsum([source.file.metadata.row_group(n).num_rows for n in range(source.file.num_row_groups)])
            groups = np.flatnonzero(np.bincount(np.searchsorted(ends, rows, "right"))).tolist()
            yield from self._parquet(source, file, file.instant, groups)

    def row_count(self, base: DataFile) -> int:
        with error_context(self.storage, base.path), opened(self.storage, base) as source:
            return int(source.file.metadata.num_rows)

    def block(self, block: Block) -> Generator[pa.Table, None, None]:
        """The shape must be one for merging."""
        file, frame = block.file, block.frame
        partial = frame.header.get(Header.IS_PARTIAL) == "true"
        with error_context(self.storage, file.path):
            if frame.type == BlockType.PARQUET:
                source = ParquetSource(
                    parquet.open_file(self._content(block), streams=frame.size > parquet.ROW_GROUP_BYTES)
                )
                found = self._parquet(source, file, block.instant, None, partial)
            elif frame.type == BlockType.AVRO:
                schema = frame.header.get(Header.SCHEMA, "")
                available = (field["name"] for field in plain_avro(schema)["fields"])
                columns = self.shape.names_in_file(block.instant, True, available)
                rows = decode_rows(block.load(), schema, columns)
                found = iter([self.shape.versions(rows, file.partition, block.instant, True, partial)])
            elif frame.type == BlockType.DELETE:
                found = iter([self._deletes(block.load())])
            else:
                raise NotImplementedError(f"a log block of type {frame.type.name}")
            for versions in found:
                if versions[RECORD_KEY].null_count:
                    raise ValueError("a log's row has no record key")
                yield versions

    def small_deletes(self, blocks: Sequence[Block]) -> dict[int, pa.Table]:
        """By position, the versions of our own small delete blocks, which take about as long together as one does."""
        contents = {}
        for number, block in enumerate(blocks):
            file, frame = block.file, block.frame
            if frame.type == BlockType.DELETE and frame.size <= _SMALL_DELETES_BYTES and file.notes.checksum:
                with error_context(self.storage, file.path):
                    contents[number] = block.load()
        if len(contents) < 2:
            return {}
        joined, counts = join_deletes(list(contents.values()))
        with error_context(self.storage, blocks[min(contents)].file.path):
            deletes = self._deletes(joined)
        starts = accumulate(counts, initial=0)
        return {number: deletes.slice(next(starts), count) for number, count in zip(contents, counts, strict=True)}

    def _deletes(self, content: pa.Buffer) -> pa.Table:
        ordering = [self.shape.schema.field(name) for name in self.shape.merger.rule.ordering]
        return self.shape.deletes(decode_deletes(content, ordering))

    def _content(self, block: Block) -> pa.NativeFile:
        path, frame = block.file.path, block.frame
        if frame.size > parquet.ROW_GROUP_BYTES:
            return open_range(self.storage, path, frame.size, frame.start)
        return pa.BufferReader(block.load())

    def _parquet(
        self, source: ParquetSource, file: DataFile, instant: str, groups: list[int] | None, partial: bool = False
    ) -> Iterator[pa.Table]:
        with closing(source.groups(self._columns(source, file, instant), groups)) as found:
            for rows in (rows for _, group in found for rows in group):
                yield self.shape.versions(rows, file.partition, instant, file.is_log, partial)

    def _columns(self, source: ParquetSource, file: DataFile, instant: str) -> Sequence[str]:
        available = parquet.column_names(source.file)
        # With none of the wanted columns in the file, any other will count its rows.
        return self.shape.names_in_file(instant, file.is_log, available) or available[:1]

    def _groups_with(
        self, matches: Callable[[pa.Table], int], source: ParquetSource, base: DataFile, among: list[int] | None
    ) -> list[int]:
        with closing(source.groups(self._columns(source, base, base.instant), among)) as found:
            return [
                number
                for number, group in found
                if any(matches(self.shape.versions(rows, base.partition, base.instant, False, False)) for rows in group)
            ]

    def _row_groups(self, source: ParquetSource, file: DataFile, skipping: Filter | None) -> list[int] | None:
        if skipping is None:
            return None
        renamed = self.shape.column_ids.renames(file.instant)
        groups = [n for n in range(source.file.num_row_groups) if skipping.may_match_row_group(source.file, n, renamed)]
        if not skipping.is_look_up:
            return groups
        # Keys are rarely sorted, so statistics say little. Reading them first is cheap, and spares the rest.
        keys = FileReader(self.storage, self.shape.only(skipping.columns))
        return keys._groups_with(lambda rows: skipping.apply(rows).num_rows, source, file, groups)
