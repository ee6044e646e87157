"""Which bytes a read will need, so that a remote store is asked for them ahead, and in few requests."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.execution.threads import Executor
from lakewright.format import parquet
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.storage import Storage
from lakewright.storage.chunks import ChunkFetcher, Chunks
from lakewright.storage.committed import open_range, reading_from
from lakewright.storage.prefetch import ByteRange, Lookahead, prefetch

_In = TypeVar("_In")
_Out = TypeVar("_Out")

# Logs are read twice, to check them and to decode them. Up to this much of a slice's is fetched only once.
HELD_LOG_BYTES = 16 * 2**20

_SMALL_FILE_BYTES = 256 * 2**10
_ARROWS_FOOTER_BYTES = 64 * 2**10  # what it reads before it knows the footer's size


def whole_logs(logs: Sequence[DataFile]) -> list[ByteRange]:
    """As many as are held at once."""
    totals = accumulate(log.size for log in logs)
    return [
        ByteRange(log.path, 0, log.size) for log, total in zip(logs, totals, strict=True) if total <= HELD_LOG_BYTES
    ]


def footer(base: DataFile | None) -> list[ByteRange]:
    """All of a small file. Only our own commits say how long a footer is."""
    if base is None:
        return []
    size = max(base.notes.checksum.size, _ARROWS_FOOTER_BYTES) if base.notes.checksum else _SMALL_FILE_BYTES
    start = 0 if base.size <= max(size, _SMALL_FILE_BYTES) else base.size - size
    return [ByteRange(base.path, start, base.size - start)]


def opening(file_slice: FileSlice) -> list[ByteRange]:
    """What a read of a slice needs first."""
    return [*footer(file_slice.base), *whole_logs(file_slice.logs_to_merge)]


def interleaved(
    executor: Executor,
    storage: Storage,
    slices: Sequence[_In],
    read: Callable[[_In], Generator[_Out, None, None]],
    needs: Callable[[_In], Sequence[ByteRange]],
) -> Generator[_Out, None, None]:
    """As `executor.interleave`, fetching what the next ones need first while these are read."""

    def read_in_turn(number: int) -> Generator[_Out, None, None]:
        with ahead.reading(number):
            yield from read(slices[number])

    with closing(Lookahead(storage, slices, needs)) as ahead:
        yield from executor.interleave(map(read_in_turn, range(len(slices))))


@dataclass(frozen=True)
class ParquetSource:
    file: pq.ParquetFile
    fetcher: ChunkFetcher | None = None

    def groups(
        self, columns: Sequence[str], numbers: Sequence[int] | None
    ) -> Generator[tuple[int, Iterator[pa.Table]], None, None]:
        """Some row groups or all, each with its rows, which need not be read to their end."""
        numbers = range(self.file.num_row_groups) if numbers is None else numbers
        groups = ((number, parquet.read_rows(self.file, columns, [number])) for number in numbers)
        if self.fetcher is None:
            yield from groups
            return
        with self.fetcher.expecting(_chunks(self.file, columns, numbers)):
            for group in groups:
                yield group
                self.fetcher.next_group()


@contextmanager
def opened(storage: Storage, base: DataFile) -> Iterator[ParquetSource]:
    with prefetch(storage, footer(base)):
        read = base.checked_bytes(storage)
        if base.size <= _SMALL_FILE_BYTES:
            yield ParquetSource(parquet.open_file(pa.BufferReader(read(0, base.size)), streams=False))
        elif storage.has_round_trips:
            fetcher = ChunkFetcher(storage, base.path, base.size)
            yield ParquetSource(parquet.open_file(reading_from(fetcher.read, base.size)), fetcher)
        else:
            # Our own row groups are small.
            yield ParquetSource(parquet.open_file(open_range(storage, base.path, base.size), not base.notes.checksum))


def _chunks(file: pq.ParquetFile, columns: Sequence[str], numbers: Iterable[int]) -> Iterator[Chunks]:
    wanted = set(columns)
    leaves = [number for number, path in enumerate(file.reader.column_paths) if path[0] in wanted]
    for group in map(file.metadata.row_group, numbers):
        chunks = (group.column(leaf) for leaf in leaves if leaf < group.num_columns)
        # Some writers give a dictionary that is not there the offset 0.
        yield [
            (
                min(each.dictionary_page_offset or each.data_page_offset, each.data_page_offset),
                each.total_compressed_size,
            )
            for each in chunks
        ]
