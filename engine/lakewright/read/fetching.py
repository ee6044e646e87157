"""This says which bytes a read will need, so that a remote store is asked for them early, and in few requests."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.execution.threads import Executor
from lakewright.format import parquet
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.storage import Storage
from lakewright.storage.committed import RangeFile, error_context, open_range
from lakewright.storage.prefetch import ByteRange, ChunkFetcher, Chunks, Lookahead, RangesOf, prefetch

_In = TypeVar("_In")
_Out = TypeVar("_Out")
RowGroups = Generator[tuple[int, Iterator[pa.Table]], None, None]  # Each row group comes with its number.

# Logs are read twice, to check them and to decode them. Up to this much of a slice's is fetched only once.
PREFETCHED_LOG_BYTES = 16 * 2**20

_SMALL_FILE_BYTES = 256 * 2**10
_ARROWS_FOOTER_BYTES = 64 * 2**10  # Arrow reads this much before it knows the footer's size.


def log_ranges(logs: Sequence[DataFile]) -> list[ByteRange]:
    """Return the first logs whole, as many as may be prefetched at once."""
    totals = zip(logs, accumulate(log.size for log in logs), strict=True)
    return [ByteRange(log.path, 0, log.size) for log, total in totals if total <= PREFETCHED_LOG_BYTES]


def footer_range(base: DataFile | None) -> list[ByteRange]:
    """Return a base file's footer, or all of a small file. Only our own commits say how long a footer is."""
    if base is None:
        return []
    size = max(base.notes.checksum.size, _ARROWS_FOOTER_BYTES) if base.notes.checksum else _SMALL_FILE_BYTES
    start = 0 if base.size <= max(size, _SMALL_FILE_BYTES) else base.size - size
    return [ByteRange(base.path, start, base.size - start)]


def first_ranges(*slices: FileSlice) -> list[ByteRange]:
    """Return the ranges that a read of the slices needs first."""
    return [part for each in slices for part in (*footer_range(each.base), *log_ranges(each.logs_to_merge))]


def interleaved(
    executor: Executor,
    storage: Storage,
    slices: Sequence[_In],
    read: Callable[[_In], Generator[_Out, None, None]],
    ranges_of: RangesOf[_In],
) -> Generator[_Out, None, None]:
    """Read the slices side by side, and meanwhile prefetch the ranges of the next ones."""

    def read_prefetched(number: int) -> Generator[_Out, None, None]:
        with lookahead.reading(number):
            yield from read(slices[number])

    with closing(Lookahead(storage, slices, ranges_of)) as lookahead:
        yield from executor.interleave(map(read_prefetched, range(len(slices))))


class ParquetSource(NamedTuple):
    """This holds an open Parquet file, and the fetcher of its column chunks if it is on a remote store."""

    file: pq.ParquetFile
    fetcher: ChunkFetcher | None = None
    is_ours: bool = True

    def groups(self, columns: Sequence[str], numbers: Sequence[int] | None) -> RowGroups:
        """Yield the numbered row groups, or all. Their rows need not be read to their end."""
        numbers = range(self.file.num_row_groups) if numbers is None else numbers
        groups = ((number, parquet.read_rows(self.file, columns, [number], self.is_ours)) for number in numbers)
        if self.fetcher is None:
            yield from groups
            return
        with closing(self.fetcher.fetch_groups(_column_chunks(self.file, columns, numbers))) as turns:
            yield from (group for _, group in zip(turns, groups, strict=True))


@contextmanager
def open_base_file(storage: Storage, base: DataFile) -> Iterator[ParquetSource]:
    with error_context(storage, base.path), prefetch(storage, footer_range(base)):
        read = base.checked_bytes(storage)
        fetcher = None
        if base.size <= _SMALL_FILE_BYTES:
            file = parquet.open_file(pa.BufferReader(read(0, base.size)), streams=False)
        elif storage.has_round_trips:
            fetcher = ChunkFetcher(storage, base.path, base.size)
            file = parquet.open_file(pa.PythonFile(RangeFile(fetcher.read, base.size), "r"))
        else:
            # Our own row groups are small.
            file = parquet.open_file(open_range(storage, base.path, base.size), not base.is_ours)
        yield ParquetSource(file, fetcher, base.is_ours)


def _column_chunks(file: pq.ParquetFile, columns: Sequence[str], numbers: Iterable[int]) -> Iterator[Chunks]:
    """Yield, for each row group, where the wanted columns lie in the file."""
    wanted = set(columns)
    leaves = [number for number, path in enumerate(file.reader.column_paths) if path[0] in wanted]
    for group in map(file.metadata.row_group, numbers):
        chunks = (group.column(leaf) for leaf in leaves if leaf < group.num_columns)
        yield [(_chunk_start(chunk), chunk.total_compressed_size) for chunk in chunks]


def _chunk_start(chunk: pq.ColumnChunkMetaData) -> int:
    """Some writers give a dictionary that is not there the offset 0."""
    return int(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
